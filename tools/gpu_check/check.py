"""Checks attnc's CUDA kernels on this machine's first GPU, tunes them, and times them.

Each part runs in its own process, the most important first, and results.json and tuning.jsonl are
written again after each. The exit status is 1 if a part failed, and 2 if one did not finish.
"""

import argparse
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from files import BINARIES, HERE, unpack, write
from winners import print_table, tune

# Between them: every kernel, ragged batches, pages, split keys, gradients and the layer.
SANITIZED = (
    "Caches.Ragged*/cuda:Caches.Ragged*/cuda*_f16:OnGpu.*/cuda*_bf16:Layers.*/cuda:"
    "GpuLayers.Sixteen*/cuda_f16:GpuBackward.AMask*/cuda_f16"
)

# A wrong barrier hangs. If this small part does, the rest of sm_90a would waste the budget.
SMOKE = "smoke-sm_90a"


class Part(NamedTuple):
    name: str
    seconds: float
    command: list[str | Path]
    target: str = ""


def first_gpu() -> tuple[str, int]:
    """Returns the GPU's name and capability."""
    runtime = ctypes.CDLL(str(BINARIES / "libattnc_timed.so"))
    runtime.attnc_last_error.restype = ctypes.c_char_p
    name, capability = ctypes.create_string_buffer(256), ctypes.c_int()
    if runtime.timed_enter_gpu(name, ctypes.c_size_t(len(name)), ctypes.byref(capability)) != 0:
        sys.exit(f"check.py: error: {runtime.attnc_last_error().decode()}")
    return name.value.decode(), capability.value


def parts_for(capability: int, rows: Path, rehearsal: bool) -> Iterator[Part]:
    def cases(tests: str, *variants: str) -> list[str | Path]:
        pattern = ":".join(f"{tests}/{variant}" for variant in variants)
        return [BINARIES / "attnc_gpu_cases", f"--gtest_filter={pattern}-TooSlow*"]

    def script(name: str, *arguments: str | Path) -> list[str | Path]:
        return [sys.executable, HERE / name, *arguments, *["--rehearse"] * rehearsal]

    plain = "sm_90" if capability >= 90 else "sm_80"
    targets = ["sm_90a", plain] if capability == 90 else [plain]
    shared = "EdgeCase.BroadcastStrides" if rehearsal else "*"
    yield Part("cases", 150, cases(shared, "cuda", "cuda_f16", "cuda_bf16"))
    if capability == 90:
        yield Part(SMOKE, 20, cases("WithDriver.Tma*", "cuda_90a_f16"))
        yield Part("cases-sm_90a", 90, cases(shared, "cuda_90a*"), "sm_90a")
    yield Part("headline", 60, script("race.py", rows, targets[0], "128"), targets[0])
    yield Part("models", 60, script("models.py", rows, plain), plain)
    for target in targets:
        variant = "cuda_90a_f16" if target == "sm_90a" else "cuda_f16"
        yield Part(f"driver-{target}", 45, cases("WithDriver.*", variant), target)
        yield Part(f"python-{target}", 45, script("binding.py"), target)
    grid = "EdgeCase.BroadcastStrides/cuda_bf16" if rehearsal else "TooSlowToEmulate.*/cuda*"
    yield Part("large-grid", 60, [BINARIES / "attnc_gpu_cases", f"--gtest_filter={grid}"])
    for target in targets:
        for dim in ("128", "64"):
            yield Part(
                f"tune-{target}-{dim}", 90, script("race.py", rows, target, dim, "--tune"), target
            )
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if sanitizer := shutil.which("compute-sanitizer", path=path):
        sanitized = "OnGpu.ABadSlope*/cuda" if rehearsal else SANITIZED
        for tool in ("memcheck", "racecheck"):
            # The runtime tries a cubin before PTX, so a failed driver call is no fault.
            flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            yield Part(
                tool,
                60,
                [sanitizer, *flags, BINARIES / "attnc_gpu_cases", f"--gtest_filter={sanitized}"],
            )


def run(part: Part, seconds: float, log: Path) -> str:
    environment = os.environ | {"ATTNC_CUDA_TARGET": part.target}
    with log.open("w") as output:
        child = subprocess.Popen(
            part.command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if child.poll() is None:  # The sanitizer's own child would hold the GPU.
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
    text = log.read_text(errors="replace")
    if "Device not supported" in text:  # The sanitizer says so in some containers.
        return "not run"
    if (
        status is None
        and part.name != SMOKE
        and not re.search(r"FAILED|={9} (?!COMPUTE-SANITIZER)", text)
    ):
        return "out of time"
    return "passed" if status == 0 and "[  PASSED  ] 0 tests" not in text else "FAILED"


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="where to write")
    parser.add_argument(
        "--budget", type=float, default=540, metavar="SECONDS", help="by default 540"
    )
    parser.add_argument(
        "--parts", nargs="+", metavar="NAME", help="run only these, with no limit but the budget"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="few cases and tiny CPU tensors, for the emulator"
    )
    arguments = parser.parse_args()
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    unpack()
    gpu, capability = first_gpu()
    print(f"GPU: {gpu}, capability {capability}", flush=True)

    timings = output / "seconds.jsonl"
    parts = {part.name: part for part in parts_for(capability, timings, arguments.rehearse)}
    verdicts = dict.fromkeys(arguments.parts or parts, "not run")
    if unknown := verdicts.keys() - parts.keys():
        parser.error(f"there is no part {min(unknown)} here; the parts are {', '.join(parts)}")
    timings.write_text("")
    candidates = json.loads((BINARIES / "candidates.json").read_text())
    for name in verdicts:
        is_hopeless = parts[name].target == "sm_90a" and verdicts.get(SMOKE) == "FAILED"
        if (left := start + arguments.budget - time.monotonic()) > 0 and not is_hopeless:
            verdicts[name] = run(
                parts[name],
                left if arguments.parts else min(left, parts[name].seconds),
                output / f"{name}.log",
            )
        print(f"{name}: {verdicts[name]}", flush=True)
        # A shape's later row has the other schedules too.
        rows = list(
            {
                (row["target"], row["shape"]): row
                for row in map(json.loads, timings.read_text().splitlines())
            }.values()
        )
        write(output / "tuning.jsonl", tune(rows, candidates, gpu))
        write(
            output / "results.json",
            json.dumps({"gpu": gpu, "verdicts": verdicts, "seconds": rows}, indent=1),
        )
    print_table(rows)
    return 1 if "FAILED" in verdicts.values() else 0 if set(verdicts.values()) == {"passed"} else 2


if __name__ == "__main__":
    sys.exit(main())
