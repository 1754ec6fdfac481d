"""Generating a spec's kernels on demand, and keeping them on disk."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from . import _command, _native
from ._kernels import Kernels


def _cache_root() -> Path:
    if chosen := os.environ.get("ATTNC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnc"


def _key(inputs: list[Path], target: str) -> str:
    generator = _command.PROGRAM.stat()
    facts = [_native.version, generator.st_size, generator.st_mtime_ns, target]
    contents = [path.read_bytes() for path in inputs]
    return hashlib.sha256(repr((facts, contents)).encode()).hexdigest()[:32]


def _generate(arguments: list[str | Path]) -> None:
    done = subprocess.run(
        [_command.PROGRAM, "generate", "--shared", *arguments],
        env=_command.environment(),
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
    spec: str | os.PathLike[str],
    *,
    tuning: str | os.PathLike[str] | None = None,
    cuda: bool = False,
) -> Kernels:
    """The kernels of a spec file, generated for this CPU, and with `cuda` for GPUs too.

    They are cached under $ATTNC_CACHE_DIR, or else ~/.cache/attnc, which processes may share.
    Linking them needs `cc`. An error in the spec raises ValueError, with its line and column.
    """
    inputs = [Path(path).absolute() for path in (spec, tuning) if path is not None]
    target = _native.running_target() + (",sm_80,sm_90" if cuda else "")
    key = _key(inputs, target)
    entry = _cache_root().absolute() / key
    if (library := _intact_library(entry)) is None:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (library := _intact_library(entry)) is None:
                library = _fill(entry, inputs, target)
    symbol = library.stem.removeprefix("lib") + "_library"
    return Kernels(_native.Library.load(str(library), symbol))


def _fill(entry: Path, inputs: list[Path], target: str) -> Path:
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch) / "draft"
        tuning: list[str | Path] = ["--tuning", inputs[1]] if len(inputs) > 1 else []
        _generate([inputs[0], "--target", target, "-o", draft, *tuning])
        if _key(inputs, target) != entry.name:
            raise RuntimeError(f"{inputs[0]} changed while it was being compiled; try again")
        (library,) = draft.glob("lib*.so")
        (draft / hashlib.sha256(library.read_bytes()).hexdigest()).touch()
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    return entry / library.name
