"""The method: check each contender, then time them in turn, round after round."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "attnc"
OURS_IN_F32 = "attnc in f32"
"""It runs beside a narrow arithmetic, and is not counted as a peer."""

Run = Callable[[], Any]


def is_peer(name: str) -> bool:
    return name not in {OURS, OURS_IN_F32}


@dataclass
class Contender:
    run: Run
    result: Callable[[Any], Any] = lambda value: value
    """Puts what `run` returns into the layout of the expected result. It is not timed."""


@dataclass
class Match:
    """attnc against others on one problem."""

    name: str
    contenders: dict[str, Contender]
    expected: Any = None
    """None where the contenders do different work, which the tests check instead."""
    tolerance: float = 1e-5
    flop: float = 0
    bytes: float = 0
    arithmetic: str = "f32"
    """The one that attnc runs, whose peak it is held against."""


Matches = Iterator[Match]


@dataclass
class Outcome:
    suite: str
    name: str
    threads: int
    flop: float
    bytes: float
    peak_gflops: float
    streaming_gb_per_s: float
    seconds: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """Relative L2, against f64."""

    def median(self, contender: str = OURS) -> float:
        return statistics.median(self.seconds[contender])

    def speedup(self, peer: str) -> float:
        """The median of the ratios within a round, which cancels slow drift."""
        pairs = zip(self.seconds[peer], self.seconds[OURS], strict=False)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def fastest_peer(self) -> str:
        return min(filter(is_peer, self.seconds), key=self.speedup)


def rotating(calls: list[Run]) -> Run:
    """Each call in turn, starting with the first."""
    turns = itertools.cycle(calls)
    return lambda: next(turns)()  # noqa: PLW0108 (the turn must be taken at each call)


def as_f64(x: Any) -> Any:
    return x.double().numpy() if hasattr(x, "double") else np.asarray(x, np.float64)


def check(match: Match) -> dict[str, float]:
    """Returns each contender's error, or raises if one is wrong."""
    errors = {}
    for name, contender in match.contenders.items():
        actual = contender.result(contender.run())
        if match.expected is None:
            continue
        expected = as_f64(match.expected)
        error = np.linalg.norm(as_f64(actual) - expected) / np.linalg.norm(expected)
        # A peer may be less exact than attnc promises to be, but it must compute the same thing.
        if not error <= match.tolerance * (1 if name == OURS else 10):
            raise RuntimeError(f"{name} is off by {error:.2g} on {match.name}")
        errors[name] = float(error)
    return errors


def _wait_until_idle() -> None:
    """Each library's threads spin for a while after its last call, some for much longer."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("a contender's threads are still running after 2 seconds")


def _sample(run: Run, warm_up: bool) -> float:
    _wait_until_idle()
    if warm_up:
        run()
    start = time.perf_counter()
    for calls in itertools.count(1):
        run()
        if (elapsed := time.perf_counter() - start) > 0.03:
            return elapsed / calls
    raise AssertionError


def race(match: Match, rounds: int) -> dict[str, list[float]]:
    """After three rounds, a peer whose best is 1.5 times another's is timed no further."""
    seconds: dict[str, list[float]] = {name: [] for name in match.contenders}
    running = list(match.contenders)
    for done in range(1, rounds + 1):
        for name in running:
            warm_up = min(seconds[name], default=0) < 0.05
            seconds[name].append(_sample(match.contenders[name].run, warm_up))
        if done == 3:
            best = min(min(seconds[name]) for name in running if is_peer(name))
            running = [n for n in running if not is_peer(n) or min(seconds[n]) < 1.5 * best]
    return seconds
