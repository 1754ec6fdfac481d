"""One self-contained page about a model's heads."""

import base64
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _importance, _scores
from ._models import is_causal

PATTERN_TOKENS = 40
"""Every head's pattern is in the page, so its size grows with the square of this."""


def _numbers(table: Tensor) -> list[list[float | None]]:
    return [[round(float(x), 4) if x.isfinite() else None for x in row] for row in table]


def measure(
    name: str,
    model: Any,
    tokenizer: Any,
    ids: Sequence[int],
    progress: Callable[[str], _importance.Progress],
) -> dict[str, Any]:
    """The first half of the tokens ranks the heads, and the second half gives the curve."""
    half = len(ids) // 2
    ranked, held_out = (
        _importance.Text.of(model, tokenizer, part) for part in (ids[:half], ids[half:])
    )
    opening = [] if is_causal(model.config) else [tokenizer.cls_token_id]
    sample = [*opening, *ids][: len(ranked.windows[0][0]) + 1]
    shown = sample[:PATTERN_TOKENS]
    length = min(50, model.config.max_position_embeddings // 2 - 2)

    tables = {
        "induction": _scores.induction_scores(model, length=length),
        "previous token": _scores.previous_token_scores(model, length=length),
        "duplicate token": _scores.duplicate_token_scores(model, length=length),
        **_scores.head_statistics(model, sample),
        "importance": _importance.ablation_importance(model, ranked, progress("Ablating heads")),
    }
    order = _importance.pruning_order(tables["importance"])
    patterns = _scores.attention_patterns(model, shown).nan_to_num()
    return {
        "model": name,
        "tables": {title: _numbers(table) for title, table in tables.items()},
        "tokens": [tokenizer.decode([token]) for token in shown],
        "patterns": base64.b64encode(
            (patterns * 255).round().to(torch.uint8).numpy().tobytes()
        ).decode(),
        "order": order,
        "curve": _importance.pruning_curve(model, held_out, order, progress=progress("Pruning")),
        "counts": [half, len(ids) - half],
    }


def render(data: dict[str, Any]) -> str:
    # With no "<" in it, no token can end the element that holds the data.
    inert = json.dumps(data).replace("<", "\\u003c")
    return Path(__file__).with_name("report.html").read_text("utf-8").replace("{{data}}", inert)
