"""Fills the folder of tools/gpu-check from a finished build."""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from files import ARCHIVE, HERE

BUILD = HERE.parents[1] / "build"
DIMS = (64, 128)
TARGETS = ("sm_80", "sm_90", "sm_90a")
KNOBS = ("rows", "warps", "keys", "stages")
GROUP_KNOBS = ("groups", "keys", "stages", "overlap", "turns")

# A library for each line: its schedules of prefill, of decode, and on warp groups.
CANDIDATES = [
    ((128, 8, 64, 2), (16, 1, 32, 2), (2, 176, 2, 1, 1)),
    ((128, 8, 64, 3), (16, 1, 32, 4), (2, 160, 2, 1, 1)),
    ((128, 8, 128, 2), (16, 1, 64, 2), (2, 128, 3, 1, 1)),
    ((128, 4, 64, 2), (16, 1, 64, 3), (2, 128, 2, 1, 0)),
    ((128, 4, 64, 3), (16, 1, 64, 4), (2, 128, 2, 0, 0)),
    ((128, 4, 32, 3), (16, 1, 16, 4), (2, 96, 3, 1, 1)),
    ((64, 4, 64, 2), (16, 1, 128, 2), (3, 128, 2, 0, 0)),
    ((64, 4, 128, 2), (16, 1, 32, 3), (3, 80, 2, 1, 1)),
    ((256, 8, 64, 2), (16, 1, 16, 3), (3, 64, 3, 1, 1)),
]


def entries_of(
    prefill: tuple[int, ...], decode: tuple[int, ...], groups: tuple[int, ...]
) -> list[dict[str, Any]]:
    """The lines of a tuning file, which the check completes for those that win."""
    kernels = [({"target": "sm_90a", "kernel": "prefill"}, zip(GROUP_KNOBS, groups, strict=True))]
    for target in TARGETS[:2]:
        kernels += [
            ({"target": target, "kernel": "prefill"}, zip(KNOBS, prefill, strict=True)),
            (
                {"target": target, "kernel": "decode", "dtype": "f16"},
                zip(KNOBS, decode, strict=True),
            ),
        ]
    common = {"format": 1, "machine": "", "spec": "candidate", "spec_hash": "plain"}
    lines = [common | kernel | {"schedule": dict(knobs)} for kernel, knobs in kernels]
    return [line | {"head_dim": dim} for line in lines for dim in DIMS]


def generate(entries: list[dict[str, Any]], library: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tuning = Path(scratch) / "tuning.jsonl"
        tuning.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        flags = ["--name", "candidate", "--dtype", "f16", "--head-dim", ",".join(map(str, DIMS))]
        flags += ["--target", ",".join(TARGETS), "--tuning", str(tuning), "--shared"]
        subprocess.run([BUILD / "bin" / "attnc", "generate", *flags, "-o", scratch], check=True)
        shutil.copy(Path(scratch) / "libcandidate.so", library)


def gather(build: Path, count: int | None, into: Path) -> None:
    ignored = shutil.ignore_patterns("bin", "__pycache__")
    shutil.copytree(build / "python" / "attnc", into / "attnc", ignore=ignored)
    for binary in (build / "bin" / "attnc_gpu_cases", build / "lib" / "libattnc_timed.so"):
        subprocess.run(["strip", binary, "-o", into / binary.name], check=True)
    candidates = {
        f"candidate{n}.so": entries_of(*each) for n, each in enumerate(CANDIDATES[:count])
    }
    for name, entries in candidates.items():
        generate(entries, into / name)
    (into / "candidates.json").write_text(json.dumps(candidates))


def fail(reason: str) -> NoReturn:
    sys.exit(f"pack.py: error: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="of the Python beside the GPU, such as 3.12")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--build", type=Path, default=BUILD, help="where the binaries are")
    parser.add_argument("--candidates", type=int, help="take only the first so many")
    parser.add_argument("--limit", type=float, default=56, metavar="MIB")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    module = f"_native.cpython-{arguments.version.replace('.', '')}-*.so"
    if not any((arguments.build / "python" / "attnc").glob(module)):
        fail(f"{arguments.build} was not built for Python {arguments.version}")
    if folder.exists() and any(folder.iterdir()) and not (folder / ARCHIVE.name).exists():
        fail(f"{folder} would be replaced, but it holds something else; name a new folder")
    with tempfile.TemporaryDirectory() as scratch:
        binaries, packed = Path(scratch, "binaries"), Path(scratch, "packed")
        gather(arguments.build, arguments.candidates, binaries)
        shutil.copytree(
            HERE, packed, ignore=shutil.ignore_patterns("pack.py", "*.cpp", "__pycache__")
        )
        # With gzip, the stock kernels' three copies would hardly fit the limit.
        with tarfile.open(packed / ARCHIVE.name, "w:xz", preset=1) as archive:
            archive.add(binaries, ".")
        size = sum(file.stat().st_size for file in packed.iterdir()) / 2**20
        if size > arguments.limit:
            fail(f"it takes {size:.1f} MiB, and the limit is {arguments.limit:g}")
        if folder.exists():
            shutil.rmtree(folder)
        shutil.copytree(packed, folder)
    print(f"Packed {size:.0f} MiB. Beside the GPU, run: python3 {folder.name}/check.py")


if __name__ == "__main__":
    main()
