"""One part of the check: checks and times one target and head dimension beside PyTorch."""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from files import binary
from kernels import Problem, Shape, enter_gpu, peer_seconds, seconds


def shapes_for(dim: int, rehearsal: bool) -> list[Shape]:
    if rehearsal:
        return [Shape(1, 1, 1, 70, 70, dim, causal=True), Shape(1, 2, 1, 1, 520, dim)]
    # As the FlashAttention papers measure: 16k tokens in all, and a model width of 2048.
    heads = 2048 // dim
    prefill = [
        Shape(16384 // n, heads, heads, n, n, dim, causal)
        for n in (4096, 16384)
        for causal in (False, True)
    ]
    return [*prefill, Shape(32, 32, 8, 1, 8192, dim), Shape(1, 32, 8, 1, 131072, dim)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="the file to append to")
    parser.add_argument("target")
    parser.add_argument("dim", type=int)
    parser.add_argument("--only", choices=("prefill", "decode"))
    parser.add_argument("--without", action="append", default=[], help="a candidate that failed")
    parser.add_argument("--tune", action="store_true", help="time the other schedules too")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    # These are PyTorch's reasons for refusing a back end.
    warnings.simplefilter("ignore", UserWarning)
    enter_gpu()
    listed = json.loads(binary("candidates.json").read_text()) if arguments.tune else []
    candidates = [name for name in listed if name not in arguments.without]
    only = "prefill" if arguments.target == "sm_90a" else arguments.only
    for shape in shapes_for(arguments.dim, arguments.rehearse):
        if only not in {None, shape.kernel}:
            continue
        print(f"Timing {shape}", flush=True)
        problem = Problem(shape, "cpu" if arguments.rehearse else "cuda")
        times = {"default": seconds(problem.attnc(arguments.target))}
        for candidate in candidates:
            try:
                times[candidate] = seconds(problem.attnc(arguments.target, candidate))
            except RuntimeError as error:
                # If that was an illegal address, only a new process can use the GPU again.
                print(f"FAILED: {candidate}: {error}", flush=True)
                os.execv(sys.executable, [sys.executable, *sys.argv, "--without", candidate])
        row: dict[str, Any] = {
            "shape": str(shape),
            "target": arguments.target,
            "kernel": shape.kernel,
            "dim": shape.dim,
            "flop": shape.flop,
            "attnc": times,
        }
        with arguments.rows.open("a") as file:
            file.write(json.dumps(row | peer_seconds(problem.peer)) + "\n")
    return 1 if arguments.without else 0


if __name__ == "__main__":
    sys.exit(main())
