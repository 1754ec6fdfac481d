"""Checks attnc's CUDA kernels on this machine's first GPU, tunes them, and times them.

Writes results.json and tuning.jsonl. The exit status is 1 if any answer is wrong.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from kernels import HERE, PEERS, Problem, Shape, enter_gpu, unpacked

Record = dict[str, Any]

# Between them: both paths, ragged batches, pages, split keys and the layer.
SANITIZED = "Caches.Ragged*/cuda:Caches.Ragged*/cuda_f16:OnGpu.*/cuda_bf16:Layers.*/cuda"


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


def run_cases(label: str, wrapper: list[str], pattern: str, seconds: int, log: Path) -> str:
    command = [*wrapper, unpacked("attnc_gpu_cases"), f"--gtest_filter={pattern}"]
    with log.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.poll() is None:  # With the sanitizer's own child, which would hold the GPU.
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
    text = log.read_text(errors="replace")
    passed = text.count("[       OK ]")
    verdict = "passed" if status == 0 and passed > 0 else "FAILED"
    if status is None and wrapper and not re.search(r"FAILED|={9} (?!COMPUTE-SANITIZER)", text):
        verdict = "out of time"
    print(f"{label}: {verdict}, {passed} cases OK; see {log}", flush=True)
    return verdict


def check_cases(pattern: str, sanitized: str, output: Path) -> dict[str, str]:
    verdicts = {"cases": run_cases("cases", [], pattern, 180, output / "cases.log")}
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if (sanitizer := shutil.which("compute-sanitizer", path=path)) is None:
        print("compute-sanitizer: not installed")
        return verdicts
    for tool in ("memcheck", "racecheck"):
        # The runtime tries a cubin before PTX, so a failed driver call is no fault.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        verdicts[tool] = run_cases(tool, [sanitizer, *flags], sanitized, 45, output / f"{tool}.log")
    return verdicts


def measure(shape: Shape, device: str, candidates: list[str], errors: list[str]) -> Record:
    problem = Problem(shape, device)
    row: Record = {"shape": str(shape), "kernel": shape.kernel, "dim": shape.dim}
    row |= {"flop": shape.flop, "attnc": {}} | {name: problem.peer_seconds(name) for name in PEERS}
    for candidate in (None, *candidates):
        try:
            row["attnc"][candidate or "default"] = problem.seconds(problem.attnc(candidate))
        except RuntimeError as error:
            errors.append(f"{candidate or 'default'} on {shape}: {error}")
    return row


def choose(rows: list[Record]) -> tuple[str, float]:
    """The fastest library over these rows, and its gain. The default stays unless that is 2%."""
    gains = {
        name: statistics.geometric_mean(r["attnc"]["default"] / r["attnc"][name] for r in rows)
        for name in set.intersection(*(set(r["attnc"]) for r in rows))
    }
    best = max(gains, key=gains.__getitem__)
    return (best, gains[best]) if gains[best] >= 1.02 else ("default", 1)


def tune(rows: list[Record], candidates: dict[str, list[Record]], gpu: str, target: str) -> str:
    """Marks each row's best library, and returns the text of a tuning file."""
    lines = []
    for kernel, dim in sorted({(r["kernel"], r["dim"]) for r in rows}):
        own = [r for r in rows if (r["kernel"], r["dim"]) == (kernel, dim)]
        best, gain = choose(own)
        for row in own:
            row["best"] = best
        lines += [
            json.dumps(entry | {"machine": gpu, "measured": {"gain": round(gain, 3)}}) + "\n"
            for entry in candidates.get(best, [])
            if (entry["target"], entry["kernel"], entry["head_dim"]) == (target, kernel, dim)
        ]
    return "".join(lines)


def print_table(rows: list[Record]) -> None:
    titles = ["default ms", "tuned ms", *(f"{name} ms" for name in PEERS), "TFLOP/s", "x flash"]
    print("".join(f"{title:>11}" for title in titles), " shape")
    for row in rows:
        best = row["attnc"][row["best"]]
        times = [row["attnc"]["default"], best, *(row[name] for name in PEERS)]
        cells = [t and t * 1e3 for t in times]
        cells += [row["flop"] / best / 1e12, row["flash"] and row["flash"] / best]
        print("".join(f"{x:11.3f}" if x else f"{'-':>11}" for x in cells), "", row["shape"])


def write(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".part")
    draft.write_text(text)
    draft.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="where to write")
    parser.add_argument(
        "--rehearse", action="store_true", help="few cases and tiny CPU tensors, for the emulator"
    )
    arguments = parser.parse_args()
    output, rehearsal = arguments.output, arguments.rehearse
    output.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", UserWarning)  # PyTorch's reasons for refusing a back end
    try:
        gpu, capability = enter_gpu()
    except RuntimeError as error:
        sys.exit(f"check.py: error: {error}")
    print(f"GPU: {gpu}, capability {capability}", flush=True)

    patterns = ["OnTensorCores.*"] * 2 if rehearsal else ["*/cuda*", SANITIZED]
    verdicts = check_cases(patterns[0], patterns[1], output)
    candidates = json.loads((HERE / "candidates.json").read_text())
    errors: list[str] = []
    rows = []
    for shape in (*shapes_for(64, rehearsal), *shapes_for(128, rehearsal)):
        try:
            rows.append(measure(shape, "cpu" if rehearsal else "cuda", list(candidates), errors))
        except (RuntimeError, AssertionError) as error:  # After a fault, all of CUDA's calls fail.
            errors.append(f"{shape}: {error}")
    rows = [row for row in rows if "default" in row["attnc"]]
    target = "sm_90" if capability >= 90 else "sm_80"
    write(output / "tuning.jsonl", tune(rows, candidates, gpu, target))
    results = {"gpu": gpu, "verdicts": verdicts, "errors": errors, "seconds": rows}
    write(output / "results.json", json.dumps(results, indent=1))
    print_table(rows)
    for each in errors:
        print("FAILED:", each)
    return int(bool(errors) or "FAILED" in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
