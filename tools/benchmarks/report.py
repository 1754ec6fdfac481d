"""Outcomes as Markdown tables and as a chart."""

import itertools
import statistics
from pathlib import Path

import matplotlib.figure

from timing import OURS, OURS_IN_F32, Outcome

CHARTED = {
    "prefill": "GFLOP/s",
    "bf16": "GFLOP/s",
    "i8": "Gop/s",
    "training": "GFLOP/s",
    "decode": "GB/s",
    "layer": "GFLOP/s",
}


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _shares(o: Outcome) -> str:
    """The ceilings are the best of many runs, so they are compared with attnc's best round."""
    best, shares = min(o.seconds[OURS]), []
    if o.bytes:
        shares.append(f"{o.bytes / best / 1e9 / o.streaming_gb_per_s:.0%} of bandwidth")
    if o.flop:
        shares.append(f"{o.flop / best / 1e9 / o.peak_gflops:.0%} of peak")
    return ", ".join(shares)


def row(o: Outcome) -> str:
    peer = o.fastest_peer()
    times = [f"{o.median(who) * 1e3:.3g}" for who in (OURS, peer)]
    cells = [o.name, times[0], _shares(o), peer, times[1], f"{o.speedup(peer):.2f}"]
    if OURS_IN_F32 in o.seconds:
        cells += [f"{o.speedup(OURS_IN_F32):.2f}", *(f"{o.errors[x]:.1e}" for x in (OURS, peer))]
    return f"| {' | '.join(cells)} |"


def _geometric_means(outcomes: list[Outcome]) -> str:
    """Over each peer's fastest form on each shape."""
    means = {"the fastest peer": [o.speedup(o.fastest_peer()) for o in outcomes]}
    if OURS_IN_F32 in outcomes[0].seconds:
        means[OURS_IN_F32] = [o.speedup(OURS_IN_F32) for o in outcomes]
    for peer in ("PyTorch", "oneDNN", "ONNX Runtime", "OpenVINO"):
        forms = [[o.speedup(name) for name in o.seconds if name.startswith(peer)] for o in outcomes]
        if all(forms) and any(not name.startswith((OURS, peer)) for name in outcomes[0].seconds):
            means[peer] = [min(speedups) for speedups in forms]
    return "; ".join(f"{statistics.geometric_mean(x):.2f}x {peer}" for peer, x in means.items())


def tables(outcomes: list[Outcome]) -> str:
    lines = []
    for (suite, threads), group in itertools.groupby(outcomes, lambda o: (o.suite, o.threads)):
        rows = list(group)
        lines += [f"### {suite}, {_threads(threads)}", ""]
        narrow = OURS_IN_F32 in rows[0].seconds
        lines += [
            "| | attnc, ms | Best round reaches | Against | ms | Speedup |"
            + " Over attnc in f32 | Error | The peer's |" * narrow,
            "|---|--:|---|---|--:|--:|" + "--:|--:|--:|" * narrow,
        ]
        lines += [*map(row, rows), ""]
        if rows[0].flop:
            worst = min(o.speedup(o.fastest_peer()) for o in rows)
            lines += [f"Geometric mean: {_geometric_means(rows)}. Worst: {worst:.2f}x.", ""]
    return "\n".join(lines)


def chart(outcomes: list[Outcome], path: Path) -> None:
    suites = [suite for suite in CHARTED if any(o.suite == suite for o in outcomes)]
    counts = sorted({o.threads for o in outcomes})
    if not suites:
        return
    figure = matplotlib.figure.Figure((3.9 * len(suites), 3.6 * len(counts)), layout="constrained")
    grid = figure.subplots(len(counts), len(suites), squeeze=False)
    for axes, (threads, suite) in zip(grid.flat, itertools.product(counts, suites), strict=True):
        rows = [o for o in outcomes if (o.suite, o.threads) == (suite, threads)]
        memory = CHARTED[suite] == "GB/s"
        rates = [(o.bytes if memory else o.flop) / o.median() / 1e9 for o in rows]
        theirs = [rate / o.speedup(o.fastest_peer()) for rate, o in zip(rates, rows, strict=True)]
        places = range(len(rows))
        axes.barh([y - 0.2 for y in places], rates, 0.4, color="#1f6feb", label=OURS)
        bars = axes.barh(
            [y + 0.2 for y in places], theirs, 0.4, color="#b6bcc4", label="fastest peer"
        )
        axes.bar_label(bars, [o.fastest_peer().split(" (")[0] for o in rows], padding=2, fontsize=7)
        ceiling = statistics.median(o.streaming_gb_per_s if memory else o.peak_gflops for o in rows)
        axes.axvline(ceiling, color="#cf222e", linestyle="--", label="measured ceiling")
        axes.set_yticks(places, [o.name for o in rows], fontsize=8)
        axes.invert_yaxis()
        axes.set_title(f"{suite}, {_threads(threads)} ({CHARTED[suite]})", fontsize=10)
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)
