"""From timings to a tuning file and a table."""

import json
import statistics
from typing import Any

Record = dict[str, Any]
PEERS = ("flash", "cudnn")


def choose(rows: list[Record]) -> tuple[str, float]:
    """The fastest library over these rows, and its gain. The default stays unless that is 2%."""
    gains = {
        name: statistics.geometric_mean(r["attnc"]["default"] / r["attnc"][name] for r in rows)
        for name in set.intersection(*(set(r["attnc"]) for r in rows))
    }
    best = max(gains, key=gains.__getitem__)
    return (best, gains[best]) if gains[best] >= 1.02 else ("default", 1)


def tune(rows: list[Record], candidates: dict[str, list[Record]], gpu: str) -> str:
    """Marks each row's best library, and returns the text of a tuning file."""
    lines = []
    for target, kernel, dim in sorted({(r["target"], r["kernel"], r["dim"]) for r in rows}):
        own = [r for r in rows if (r["target"], r["kernel"], r["dim"]) == (target, kernel, dim)]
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
    titles = [
        "default ms",
        "tuned ms",
        *(f"{name} ms" for name in PEERS),
        "TFLOP/s",
        "x flash",
        "x cudnn",
    ]
    print("".join(f"{title:>11}" for title in titles), " shape")
    for row in rows:
        best = row["attnc"][row["best"]]
        times = [row["attnc"]["default"], best, *(row[name] for name in PEERS)]
        cells = [t and t * 1e3 for t in times]
        cells += [row["flop"] / best / 1e12, *(row[name] and row[name] / best for name in PEERS)]
        print(
            "".join(f"{x:11.3f}" if x else f"{'-':>11}" for x in cells),
            "",
            row["target"],
            row["shape"],
        )
