"""Races llama.cpp with attnc's back end against llama.cpp alone. tools/llama builds both."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("LLAMA_PROGRAMS", ROOT / "build" / "llama" / "build" / "bin"))
MODEL = ROOT / "build" / "llama" / "SmolLM2-135M-Instruct-q8_0.gguf"
BACK_END = ROOT / "build" / "lib" / "libggml-attnc.so"
ACTIVE = "is running attention on"
THREADS = len(os.sched_getaffinity(0))


def environment(with_attnc: bool) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    return others | ({"GGML_BACKEND_PATH": str(BACK_END)} if with_attnc else {})


def run(program: str, *arguments: object, with_attnc: bool, **variables: str) -> tuple[str, str]:
    """Returns the program's two outputs. It fails unless attnc ran exactly when it was asked to."""
    command = [str(word) for word in (PROGRAMS / program, *arguments)]
    done = subprocess.run(
        command,
        env=environment(with_attnc) | variables,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode != 0 or (ACTIVE in done.stderr) != with_attnc:
        raise SystemExit(
            f"{done.stdout[-2000:]}{done.stderr[-2000:]}"
            f"{program} failed, or did not use attnc as it should"
        )
    return done.stdout, done.stderr


def speeds(options: argparse.Namespace, depth: int, fused: str, *, with_attnc: bool) -> list[float]:
    """Tokens a second, of a prompt and of generation."""
    flags = {
        "m": options.model,
        "t": options.threads,
        "fa": fused,
        "d": depth,
        "p": 512,
        "n": 64,
        "r": 2,
    }
    flags |= {"ctk": options.cache, "ctv": options.cache, "o": "json"}
    words = [word for name, value in flags.items() for word in (f"-{name}", value)]
    return [
        test["avg_ts"] for test in json.loads(run("llama-bench", *words, with_attnc=with_attnc)[0])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument(
        "--depths", type=int, nargs="+", default=[0, 4096], help="tokens of context"
    )
    parser.add_argument("--cache", default="f16", choices=["f32", "f16", "bf16", "q8_0", "q4_0"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--threads", type=int, default=THREADS)
    options = parser.parse_args()
    # llama.cpp reads quantised values only in fused attention.
    peers = ["on"] if options.cache.startswith("q") else ["off", "on"]
    arithmetic = os.environ.get("ATTNC_ARITHMETIC") or "f32"
    tolerance = os.environ.get("ATTNC_TOLERANCE") or "0"
    print(
        f"\nTokens a second, on {options.threads} thread(s), "
        f"with a {options.cache} cache, {arithmetic} arithmetic and a tolerance of {tolerance}\n"
    )
    print("| | Context |", *(f"`-fa {each}` |" for each in peers), "attnc | Speedup |")
    print("|---|--:|" + "--:|" * (len(peers) + 2), flush=True)
    for depth in options.depths:
        rounds = [
            [
                *(speeds(options, depth, each, with_attnc=False) for each in peers),
                speeds(options, depth, "on", with_attnc=True),
            ]
            for _ in range(options.rounds)
        ]
        for test, name in enumerate(("A prompt of 512", "Generation")):
            *theirs, ours = ([each[n][test] for each in rounds] for n in range(len(peers) + 1))
            fastest = max(theirs, key=statistics.median)
            speedup = statistics.median(a / b for a, b in zip(ours, fastest, strict=True))
            cells = (f"{statistics.median(each):.3g} |" for each in (*theirs, ours))
            print(f"| {name} | {depth:,} |", *cells, f"{speedup:.2f} |", flush=True)


if __name__ == "__main__":
    main()
