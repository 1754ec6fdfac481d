"""Runs attnc beside its peers, and writes results.json, results.md and results.png."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import report
from timing import Outcome, check, race

COMMAND = Path(__file__).resolve().parents[2] / "build" / "bin" / "attnc"
SUITE_NAMES = [
    "prefill",
    "shapes",
    "drawn",
    "bf16",
    "i16",
    "i8",
    "training",
    "bf16_training",
    "decode",
    "serving",
    "layer",
    "bf16_layer",
    "pretrained",
    "module",
    "heads",
    "flex",
    "options",
    "scaling",
    "avx2",
    "i16_avx2",
    "model",
    "onnx",
    "i16_onnx",
    "overhead",
]
CEILING_SAMPLES = 10

# PyTorch's own code and both libraries that it may call, and attnc.
HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATTNC_TARGET": "avx2",
}


def info(*flags: str) -> dict[str, str]:
    printed = subprocess.check_output([COMMAND, "info", *flags], text=True)
    return dict(line.split(": ", 1) for line in printed.splitlines())


def work(suite: str, threads: int, rounds: int, seed: int) -> None:
    """In a process of its own, since peers read their threads and instruction sets as they load."""
    import torch  # noqa: PLC0415

    from shapes import drawn  # noqa: PLC0415
    from suites import SUITES  # noqa: PLC0415

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    outcomes = []
    peak = bandwidth = 0.0
    for number, match in enumerate(drawn(seed) if suite == "drawn" else SUITES[suite]()):
        # A busy host can halve one measurement of a ceiling, so the suite keeps the highest.
        if number < CEILING_SAMPLES:
            facts = info("--ceilings", "--threads", str(threads))
        key = "peak GFLOP/s" if match.arithmetic == "f32" else f"peak Gop/s in {match.arithmetic}"
        if key not in facts:
            print(f"{suite} is left out, since this CPU lacks {match.arithmetic}.", file=sys.stderr)
            return
        peak = max(peak, float(facts[key]))
        bandwidth = max(bandwidth, float(facts["streaming GB/s"]))
        errors = check(match)
        seconds = race(match, rounds)
        outcomes.append(
            Outcome(
                suite,
                match.name,
                threads,
                match.flop,
                match.bytes,
                peak,
                bandwidth,
                seconds,
                errors,
            )
        )
        print(f"{suite}, {threads}: {report.row(outcomes[-1])}", file=sys.stderr)
    for outcome in outcomes:
        outcome.peak_gflops, outcome.streaming_gb_per_s = peak, bandwidth
        print(json.dumps(dataclasses.asdict(outcome)))


def measure(suite: str, threads: int, rounds: int, seed: int) -> list[Outcome]:
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        **(HELD_TO_AVX2 if suite.endswith("avx2") else {}),
    }
    flags = ["--worker", "--threads", str(threads), "--rounds", str(rounds), "--suites", suite]
    printed = subprocess.check_output(
        [sys.executable, __file__, *flags, f"--seed={seed}"], env=environment, text=True
    )
    return [Outcome(**json.loads(line)) for line in printed.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITE_NAMES, default=SUITE_NAMES)
    parser.add_argument("--threads", nargs="+", type=int, help="by default 1, and all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0, help="of the shapes of the suite 'drawn'")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments.suites[0], arguments.threads[0], arguments.rounds, arguments.seed)
        return

    facts = info()
    counts = arguments.threads or sorted({1, int(facts["threads"])})
    outcomes = [
        o
        for suite in arguments.suites
        for n in counts
        for o in measure(suite, n, arguments.rounds, arguments.seed)
    ]
    packages = ["torch", "onnxruntime", "openvino", "transformers"]
    results = {
        "machine": facts["CPU"],
        "versions": {
            "attnc": facts["attnc"],
            **{name: importlib.metadata.version(name) for name in packages},
        },
        "outcomes": [dataclasses.asdict(outcome) for outcome in outcomes],
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("results.json", json.dumps(results)),
        ("results.md", report.tables(outcomes)),
    ):
        draft = arguments.output / f".{name}"
        draft.write_text(text + "\n")
        draft.replace(arguments.output / name)
    report.chart(outcomes, arguments.output / "results.png")
    print(report.tables(outcomes))


if __name__ == "__main__":
    main()
