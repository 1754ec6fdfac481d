"""The calls that attnc cannot make, which run on PyTorch's own operators."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._tensors import may_have_tangents
from .._limits import shortfall
from .._ops import composite
from . import batching
from .classes import untraced


def lack(query: Tensor, value: Tensor) -> str | None:
    """Names what attnc lacks for this call, if anything."""
    if query.is_cpu or query.is_cuda or query.is_meta:
        return shortfall(query, value)
    return f"device {query.device.type}"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"attnc leaves these calls to PyTorch's attention: {reason}", stacklevel=2)


@untraced
def _announce(reason: str) -> None:
    _warn_once(reason)


def attend(
    reason: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    dropout: float,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    _announce(reason)
    mask, causal = options["mask"], bool(options.get("causal"))
    if "q_starts" in options:
        mask, causal = batching.ragged_mask(options, query, key), False
    elif mask is not None and causal:
        mask, causal = composite.within(composite.causal_mask(query, key), mask), False
    has_steps = options["softcap"] is not None or options["sinks"] is not None
    # PyTorch's fused kernels have none of these.
    if has_steps or wants_weights or may_have_tangents(torch):
        weights = composite.weights(query, key, options | {"mask": mask, "causal": causal})
        weights = functional.dropout(weights, dropout)
        out = composite.weighted_sum(weights, value)
        return out, weights.to(query.dtype) if wants_weights else None
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    is_grouped = query.shape[1] != key.shape[1]
    out = functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale=options["scale"], enable_gqa=is_grouped
    )
    return out, None
