"""Checks attnc's CUDA kernels on this machine's first GPU, tunes them, and times them.

Each part runs in its own process, the most important first. After each, results.json, tuning.jsonl
and logs.tar.gz are written again. The exit status is 1 if a part failed, and 2 if one did not
finish.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from files import HERE, archive_of, binary, unpack, write
from winners import Record, print_table, tune

# Between them: every kernel, ragged batches, pages, split keys, gradients and the layer.
SANITIZED = (
    "Caches.Ragged*/cuda:Caches.Ragged*/cuda*_f16:OnGpu.*/cuda*_bf16:Layers.*/cuda:"
    "GpuLayers.Sixteen*/cuda_f16:GpuBackward.AMask*/cuda_f16"
)

# A wrong barrier hangs. If this small part does, the rest of sm_90a would waste the budget.
SMOKE = "smoke-sm_90a"

Command = list[str | Path]


class Part(NamedTuple):
    name: str
    share: float
    """The parts divide the time that is left in proportion to their shares."""
    command: Command
    target: str = ""


def first_gpu() -> tuple[str, int]:
    """Returns the GPU's name and capability."""
    runtime = ctypes.CDLL(str(binary("libattnc_timed.so")))
    runtime.attnc_last_error.restype = ctypes.c_char_p
    name, capability = ctypes.create_string_buffer(256), ctypes.c_int()
    if runtime.timed_enter_gpu(name, ctypes.c_size_t(len(name)), ctypes.byref(capability)) != 0:
        sys.exit(f"check.py: error: {runtime.attnc_last_error().decode()}")
    return name.value.decode(), capability.value


def parts_for(capability: int, rows: Path, rehearsal: bool) -> Iterator[Part]:
    def matching(pattern: str, *wrapper: str) -> Command:
        return [sys.executable, HERE / "cases.py", pattern, *wrapper]

    def cases(tests: str, *variants: str) -> Command:
        return matching(":".join(f"{tests}/{variant}" for variant in variants) + "-TooSlow*")

    def script(name: str, *arguments: str | Path) -> Command:
        return [sys.executable, HERE / name, *arguments, *["--rehearse"] * rehearsal]

    def race(target: str, dim: int, *flags: str) -> Command:
        return script("race.py", rows, target, str(dim), *flags)

    plain = "sm_90" if capability >= 90 else "sm_80"
    targets = ["sm_90a", plain] if capability == 90 else [plain]
    shared = "EdgeCase.BroadcastStrides" if rehearsal else "*"
    # The first part also waits for PyTorch to come from a cold disk.
    yield Part("prefill", 90, race(plain, 128, "--only", "prefill"), plain)
    yield Part("decode", 20, race(plain, 128, "--only", "decode"), plain)
    if capability == 90:
        yield Part(SMOKE, 15, cases("WithDriver.Tma*", "cuda_90a_f16"))
        yield Part("prefill-sm_90a", 20, race("sm_90a", 128), "sm_90a")
    yield Part("cases", 100, cases(shared, "cuda", "cuda_f16", "cuda_bf16"))
    if capability == 90:
        yield Part("cases-sm_90a", 50, cases(shared, "cuda_90a*"), "sm_90a")
    yield Part("models", 35, script("models.py", rows, plain), plain)
    for target in targets:
        variant = "cuda_90a_f16" if target == "sm_90a" else "cuda_f16"
        yield Part(f"driver-{target}", 10, cases("WithDriver.*", variant), target)
        yield Part(f"python-{target}", 15, script("binding.py"), target)
    grid = "EdgeCase.BroadcastStrides/cuda_bf16" if rehearsal else "TooSlowToEmulate.*/cuda*"
    yield Part("large-grid", 15, matching(grid))
    for dim in (128, 64):
        for target in targets:
            yield Part(f"tune-{target}-{dim}", 30, race(target, dim, "--tune"), target)
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if sanitizer := shutil.which("compute-sanitizer", path=path):
        sanitized = "OnGpu.ABadSlope*/cuda" if rehearsal else SANITIZED
        for tool in ("memcheck", "racecheck"):
            # The runtime tries a cubin before PTX, so a failed driver call is no fault.
            flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            yield Part(tool, 15, matching(sanitized, sanitizer, *flags))


def run(part: Part, seconds: float, log: Path) -> str:
    environment = os.environ | {"ATTNC_CUDA_TARGET": part.target, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        child = subprocess.Popen(
            part.command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its own children would hold the GPU.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    text = log.read_text(errors="replace")
    if "Device not supported" in text:  # The sanitizer says so in some containers.
        return "not run"
    has_failure = re.search(r"FAILED|={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )", text)
    if status is None and part.name != SMOKE and not has_failure:
        return "out of time"
    return "passed" if status == 0 else "FAILED"


def end_of(log: Path) -> str:
    """Returns a log's last lines, without those of the cases that passed."""
    text = log.read_text(errors="replace")
    passed = set(re.findall(r"^\[ +(?:OK|SKIPPED) \] (\S+)", text, re.MULTILINE))
    lines = [x for x in text.splitlines() if not x.startswith("[") or passed.isdisjoint(x.split())]
    return "\n".join(f"    {line[:160]}" for line in lines[-12:])


class Results:
    """What is known so far. `scratch` holds the parts' logs and timings."""

    def __init__(self, scratch: Path, gpu: str) -> None:
        self._scratch, self._gpu = scratch, gpu
        self.timings = scratch / "seconds.jsonl"
        self.timings.touch()
        self.verdicts: dict[str, str] = {}
        self.took: dict[str, float] = {}

    def log_of(self, part: Part) -> Path:
        return self._scratch / f"{part.name}.log"

    def save(self, output: Path) -> list[Record]:
        """Writes the three files, and returns the timings."""
        # A shape's later row has the other schedules too.
        every = map(json.loads, self.timings.read_text().splitlines())
        rows = list({(row["target"], row["shape"]): row for row in every}.values())
        candidates = json.loads(binary("candidates.json").read_text())
        write(output / "tuning.jsonl", tune(rows, candidates, self._gpu).encode())
        results = {"gpu": self._gpu, "verdicts": self.verdicts, "took": self.took, "seconds": rows}
        write(output / "results.json", json.dumps(results, indent=1).encode())
        write(output / "logs.tar.gz", archive_of(sorted(self._scratch.glob("*.log"))))
        return rows


def run_all(parts: list[Part], deadline: float, results: Results, output: Path) -> None:
    results.verdicts = {part.name: "not run" for part in parts}
    for n, part in enumerate(parts):
        results.save(output)
        start = time.monotonic()
        limit = (deadline - start) * part.share / sum(each.share for each in parts[n:])
        is_hopeless = part.target == "sm_90a" and results.verdicts.get(SMOKE) == "FAILED"
        if limit > 0 and not is_hopeless:
            results.verdicts[part.name] = run(part, limit, results.log_of(part))
            results.took[part.name] = round(time.monotonic() - start, 1)
        verdict = results.verdicts[part.name]
        print(f"{part.name}: {verdict}", flush=True)
        if verdict in {"FAILED", "out of time"}:
            print(end_of(results.log_of(part)), flush=True)


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="where to write")
    parser.add_argument(
        "--budget", type=float, default=540, metavar="SECONDS", help="by default 540"
    )
    parser.add_argument("--parts", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument(
        "--rehearse", action="store_true", help="few cases and tiny CPU tensors, for the emulator"
    )
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="attnc-check-") as scratch:
        unpack(Path(scratch, "binaries"))
        gpu, capability = first_gpu()
        print(f"GPU: {gpu}, capability {capability}", flush=True)
        results = Results(Path(scratch), gpu)
        parts = {p.name: p for p in parts_for(capability, results.timings, arguments.rehearse)}
        names = dict.fromkeys(arguments.parts or parts)
        if unknown := names.keys() - parts.keys():
            parser.error(f"there is no part {min(unknown)} here; the parts are {', '.join(parts)}")
        run_all([parts[n] for n in names], start + arguments.budget, results, arguments.output)
        print_table(results.save(arguments.output))
    verdicts = set(results.verdicts.values())
    return 1 if "FAILED" in verdicts else 0 if verdicts == {"passed"} else 2


if __name__ == "__main__":
    sys.exit(main())
