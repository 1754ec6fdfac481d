"""One part of the check: the C++ cases that match a filter.

After an illegal address, every later call of a process fails. So the cases that follow a failure,
a crash or a hang run in a new process.
"""

import argparse
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from files import binary

PROGRAM = str(binary("attnc_gpu_cases"))
BANNER = re.compile(r"Running main|Note: Google Test|\[[-=]+\]|\[  PASSED  \]|$")

# Most of a case's time goes on its reference, so several processes share the GPU.
PROCESSES = min(4, os.cpu_count() or 1)


def names_of(pattern: str) -> Iterator[str]:
    listing = [PROGRAM, "--gtest_list_tests", f"--gtest_filter={pattern}"]
    text = subprocess.run(listing, stdout=subprocess.PIPE, text=True, check=True).stdout
    for suite, cases in re.findall(r"^(\S+\.)\n((?:  .*\n)+)", text, re.MULTILINE):
        yield from (suite + line.split()[0] for line in cases.splitlines())


def say(line: str) -> None:
    sys.stdout.write(line.rstrip("\n") + "\n")
    sys.stdout.flush()


def run_until_failure(command: list[str], patience: float) -> tuple[list[str], bool]:
    """Returns the cases that were started, and whether the process passed."""
    started: list[str] = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:
        assert child.stdout
        while True:
            watchdog = threading.Timer(patience, child.kill)
            watchdog.start()
            line = child.stdout.readline()
            watchdog.cancel()
            if not line:
                return started, child.wait() == 0
            if not BANNER.match(line):
                say(line)
            if line.startswith("[ RUN      ]"):
                started.append(line.split()[-1])
            if line.startswith("[  FAILED  ]"):
                child.kill()
                return started, False


def failures_among(names: list[str], wrapper: list[str], patience: float) -> list[str]:
    failures: list[str] = []
    while names:
        command = [*wrapper, PROGRAM, "--gtest_filter=" + ":".join(names)]
        started, passed = run_until_failure(command, patience)
        if not started:
            return [*failures, f"{len(names)} cases that did not start"]
        if not passed:
            failures.append(started[-1])
            say(f"FAILED: the process stopped with {started[-1]}")
        names = [name for name in names if name not in started]
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", help="as GoogleTest takes it")
    parser.add_argument("--patience", type=float, default=60, help="seconds until a hang")
    parser.add_argument(
        "wrapper", nargs=argparse.REMAINDER, help="a program to run the cases under"
    )
    arguments = parser.parse_args()
    names = list(names_of(arguments.filter))
    with ThreadPoolExecutor(PROCESSES) as pool:
        found = pool.map(
            lambda n: failures_among(names[n::PROCESSES], arguments.wrapper, arguments.patience),
            range(PROCESSES),
        )
        failures = [name for each in found for name in each]
    say(f"Of {len(names)} cases, these failed: {', '.join(failures) or 'none'}")
    return 1 if failures or not names else 0


if __name__ == "__main__":
    sys.exit(main())
