"""What each head attends to. Only `attention_patterns` stores a matrix of weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels import STOCK
from .._scalars import integer
from ..torch._transformers import ensure_registered
from ._models import blocks_of, checked_tokens, evaluating, require_supported, table_of

Measure = Callable[[Tensor, Tensor, dict[str, Any]], Tensor]


def _observe(model: Any, tokens: Any, measure: Measure) -> Tensor:
    """A table of `measure(q, k, options)`, whose first axis is the heads."""
    blocks = blocks_of(model)
    tokens = checked_tokens(model.config, tokens, 2)
    most = model.config.max_position_embeddings
    if tokens.numel() == 0 or tokens.shape[1] > most:
        raise ValueError(f"the tokens have shape {list(tokens.shape)}; the model takes 1 to {most}")
    rows: list[Tensor] = []
    ensure_registered()
    before = model.config._attn_implementation
    try:
        model.set_attn_implementation("attnc")
        for block in blocks:
            block.attention.attnc_observer = lambda *call: rows.append(measure(*call))
        with evaluating(model):
            model.base_model(input_ids=tokens, use_cache=False)
    finally:
        model.set_attn_implementation(before)
        for block in blocks:
            vars(block.attention).pop("attnc_observer", None)
    return table_of(blocks, rows)


def attention_patterns(model: Any, tokens: Any) -> Tensor:
    """The softmax weights on one sequence of tokens: [layers, heads, length, length]."""
    require_supported(getattr(model, "config", None))
    tokens = checked_tokens(model.config, tokens, 1)
    return _observe(
        model, tokens, lambda q, k, options: STOCK.attention_weights(q, k, **options)[0]
    )


def head_statistics(model: Any, tokens: Any) -> dict[str, Tensor]:
    """Tables of the mean "entropy", in nats, and the mean "distance", in tokens."""

    def measure(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
        each = STOCK.attention_statistics(q, k, **options)
        return torch.stack([each.entropy, each.distance], -1).mean((0, 2))

    both = _observe(model, tokens, measure)
    return {"entropy": both[..., 0], "distance": both[..., 1]}


def _weight_behind(model: Any, gap: int, length: int, batch: int, seed: int) -> Tensor:
    """On random tokens and then the same again, the second copy's mean weight `gap` tokens back."""
    require_supported(getattr(model, "config", None))
    length, batch = integer(length, "length", 2), integer(batch, "batch", 1)
    if 2 * length + 1 > (most := model.config.max_position_embeddings):
        raise ValueError(f"length is {length}, but the model has room for only {most} tokens")
    random = torch.Generator().manual_seed(seed)
    copy = torch.randint(model.config.vocab_size, (batch, length), generator=random)
    # Heads with nothing to do rest on the first token, so that is not one of the copy.
    start = torch.full((batch, 1), getattr(model.config, "bos_token_id", None) or 0)
    tokens = torch.cat([start, copy, copy], 1)
    keys = (torch.arange(tokens.shape[1]) - gap)[None, :, None].expand(batch, -1, 1)

    def measure(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
        weights: Tensor = STOCK.attention_statistics(q, k, keys=keys, **options).key_weights
        return weights[:, :, -length:].mean((0, 2, 3))

    return _observe(model, tokens, measure)


def induction_scores(model: Any, *, length: int = 50, batch: int = 4, seed: int = 0) -> Tensor:
    """On repeated random tokens, each head's mean weight on the token after the earlier copy."""
    return _weight_behind(model, length - 1, length, batch, seed)


def duplicate_token_scores(
    model: Any, *, length: int = 50, batch: int = 4, seed: int = 0
) -> Tensor:
    """Likewise on the earlier copy itself."""
    return _weight_behind(model, length, length, batch, seed)


def previous_token_scores(model: Any, *, length: int = 50, batch: int = 4, seed: int = 0) -> Tensor:
    """Likewise on the token just before."""
    return _weight_behind(model, 1, length, batch, seed)
