"""Fills the folder of tools/gpu-check from a finished build."""

import argparse
import gzip
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
DIMS = (64, 128)
TARGETS = ("sm_80", "sm_90")
KNOBS = ("rows", "warps", "keys", "stages")

# A library for each line: its prefill schedule, and its decode schedule.
CANDIDATES = [
    ((128, 8, 64, 2), (16, 1, 32, 2)),
    ((128, 8, 64, 3), (16, 1, 32, 4)),
    ((128, 8, 128, 2), (16, 1, 64, 2)),
    ((128, 4, 64, 2), (16, 1, 64, 3)),
    ((128, 4, 64, 3), (16, 1, 64, 4)),
    ((128, 4, 32, 3), (16, 1, 16, 4)),
    ((64, 4, 64, 2), (16, 1, 128, 2)),
    ((64, 4, 128, 2), (16, 1, 32, 3)),
    ((256, 8, 64, 2), (16, 1, 16, 3)),
]


def entries_of(prefill: tuple[int, ...], decode: tuple[int, ...]) -> list[dict[str, Any]]:
    """The lines of a tuning file, which check.py completes for those that win."""
    kernels = [({"kernel": "prefill"}, prefill), ({"kernel": "decode", "dtype": "f16"}, decode)]
    return [
        {"format": 1, "machine": "", "spec": "candidate", "spec_hash": "plain", "target": target}
        | kernel
        | {"head_dim": dim, "schedule": dict(zip(KNOBS, schedule, strict=True))}
        for target in TARGETS
        for dim in DIMS
        for kernel, schedule in kernels
    ]


def generate(entries: list[dict[str, Any]], library: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tuning = Path(scratch) / "tuning.jsonl"
        tuning.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        flags = ["--name", "candidate", "--dtype", "f16", "--head-dim", ",".join(map(str, DIMS))]
        flags += ["--target", ",".join(TARGETS), "--tuning", str(tuning), "--shared"]
        subprocess.run([BUILD / "bin" / "attnc", "generate", *flags, "-o", scratch], check=True)
        shutil.copy(Path(scratch) / "libcandidate.so", library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--candidates", type=int, help="take only the first so many")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    for script in ("check.py", "kernels.py"):
        shutil.copy(HERE / script, folder)
    for binary in (BUILD / "bin" / "attnc_gpu_cases", BUILD / "lib" / "libattnc_timed.so"):
        # Each holds the whole stock library, and the folder must be small enough to carry.
        stripped = folder / binary.name
        subprocess.run(["strip", binary, "-o", stripped], check=True)
        (folder / f"{binary.name}.gz").write_bytes(gzip.compress(stripped.read_bytes(), 1))
        stripped.unlink()

    candidates = {}
    for number, schedules in enumerate(CANDIDATES[: arguments.candidates]):
        name = f"candidate{number}.so"
        candidates[name] = entries_of(*schedules)
        generate(candidates[name], folder / name)
    (folder / "candidates.json").write_text(json.dumps(candidates))
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Packed {size / 1e6:.0f} MB. On the GPU's machine, run: python3 {folder.name}/check.py")


if __name__ == "__main__":
    main()
