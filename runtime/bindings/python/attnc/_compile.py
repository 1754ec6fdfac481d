"""Generating a spec's kernels on demand, and keeping them on disk."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _command, _native
from ._kernels import Kernels
from ._library import Library


@dataclass(frozen=True)
class _Source:
    """Everything that decides what compiled kernels compute, wherever they are generated."""

    contents: tuple[bytes, ...]
    """The spec, and then the tuning file if there is one."""
    cuda: bool


class _CompiledKernels(Kernels):
    """They never change, so a copy is the same object. A pickle holds their source."""

    def __init__(self, library: _native.Library, source: _Source) -> None:
        digest = hashlib.sha256(repr(source).encode()).hexdigest()[:32]
        super().__init__(Library(library, f"{library.name}-{digest}"))
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._source,)


# A cache fits only layers of its own library, so a process loads one library for each source.
_loaded: dict[_Source, Kernels] = {}


def _restore(source: _Source) -> Kernels:
    if source in _loaded:
        return _loaded[source]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("spec.toml", "tuning.jsonl")]
        for path, contents in zip(paths, source.contents, strict=False):
            path.write_bytes(contents)
        return compile(paths[0], tuning=paths[1] if paths[1].exists() else None, cuda=source.cuda)


def _cache_root() -> Path:
    if chosen := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnc"


def _contents(inputs: list[Path]) -> tuple[bytes, ...]:
    return tuple(path.read_bytes() for path in inputs)


def _key(contents: tuple[bytes, ...], target: str) -> str:
    generator = _command.PROGRAM.stat()
    facts = [_native.version, generator.st_size, generator.st_mtime_ns, target]
    return hashlib.sha256(repr((facts, contents)).encode()).hexdigest()[:32]


def _generate(arguments: list[str | Path]) -> None:
    done = subprocess.run(
        [_command.PROGRAM, "generate", "--shared", *arguments],
        env=_command.environment() | {"ATTNC_CACHE_DIR": str(_cache_root())},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0:
        in_a_file = done.returncode == 1 and "attnc: error:" not in done.stderr
        raise (ValueError if in_a_file else RuntimeError)(done.stderr.strip())
    for warning in done.stderr.splitlines():
        warnings.warn(warning, stacklevel=4)


def _intact_library(entry: Path) -> Path | None:
    """Loading a truncated library could crash, so each is checked against its recorded hash."""
    for library in entry.glob("lib*.so"):
        if (entry / hashlib.sha256(library.read_bytes()).hexdigest()).exists():
            return library
    return None


def compile(  # noqa: A001
    spec: str | os.PathLike[str] | None = None,
    *,
    text: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    cuda: bool = False,
) -> Kernels:
    """The kernels of a spec's file or `text`, generated for this CPU, and with `cuda` for GPUs too.

    They are cached under $ATTNC_CACHE_DIR, or else ~/.cache/attnc, which processes may share.
    Linking them needs `cc`. An error in the spec raises ValueError, with its line and column.
    """
    if (spec is None) == (text is None):
        raise TypeError("compile takes either the path of a spec, or its text as text=")
    if text is not None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "spec.toml")
            file.write_text(text, encoding="utf-8")
            try:
                return compile(file, tuning=tuning, cuda=cuda)
            except ValueError as error:
                raise ValueError(str(error).replace(str(file), "<text>")) from None
    inputs = [Path(path).absolute() for path in (spec, tuning) if path is not None]
    target = _native.running_target() + (",sm_80,sm_90" if cuda else "")
    if cuda and os.environ.get("ATTNC_CUDA_TARGET") == "sm_90a":
        target += ",sm_90a"
    source = _Source(_contents(inputs), bool(cuda))
    entry = _cache_root().absolute() / _key(source.contents, target)
    if (library := _intact_library(entry)) is None:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                library = _intact_library(entry) or _fill(entry, inputs, target)
            finally:
                # Closing the file would not be enough if another thread has forked meanwhile.
                fcntl.flock(lock, fcntl.LOCK_UN)
    if source not in _loaded:
        symbol = library.stem.removeprefix("lib") + "_library"
        kernels = _CompiledKernels(_native.Library.load(str(library), symbol), source)
        _loaded.setdefault(source, kernels)
    return _loaded[source]


def _fill(entry: Path, inputs: list[Path], target: str) -> Path:
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch) / "draft"
        tuning: list[str | Path] = ["--tuning", inputs[1]] if len(inputs) > 1 else []
        _generate([inputs[0], "--target", target, "-o", draft, *tuning])
        if _key(_contents(inputs), target) != entry.name:
            raise RuntimeError(f"{inputs[0]} changed while it was being compiled; try again")
        (library,) = draft.glob("lib*.so")
        (draft / hashlib.sha256(library.read_bytes()).hexdigest()).touch()
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    return entry / library.name
