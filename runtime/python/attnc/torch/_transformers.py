"""attn_implementation="attnc" for Hugging Face Transformers."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._kernels import STOCK
from ._operators import attention, draw_seed, options_of, require_tensors

# Arguments that would change the result, were they ignored.
_UNSUPPORTED = ("head_mask", "cache", "indices")


class _Weights(torch.autograd.Function):
    """Weights that may be looked at during training, but that refuse to be part of the loss."""

    @staticmethod
    def forward(_ctx: Any, options: dict[str, Any], query: Tensor, key: Tensor) -> Tensor:
        return STOCK.attention_weights(query, key, **options)

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "attnc has no gradient for the attention weights themselves; "
            "use attn_implementation='eager' for a loss on them"
        )


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    require_tensors(query=query, key=key, value=value)
    for name in _UNSUPPORTED:
        if extras.get(name) is not None:
            raise NotImplementedError(f"attnc does not support the model's {name!r} argument")

    # The masks are those made for "sdpa": none at all stands for plain causality, and a single
    # query without one sees its whole cache.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and attention_mask is None and query.shape[2] > 1)
    mask = _with_bias(attention_mask, extras.get("position_bias"))
    sinks, softcap = extras.get("s_aux"), extras.get("softcap")
    if key.dtype != value.dtype:  # as under autocast, after a rotation in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    query = query.expand(key.shape[0], -1, -1, -1)
    settings = mask, sinks, draw_seed(dropout), causal, scaling, softcap, dropout
    out, _ = attention(query, key, value, *settings, True)

    weights = None
    if observer := getattr(module, "attnc_observer", None):  # attnc.heads sets one
        observer(query, key, options_of(*settings))
    elif extras.get("output_attentions"):
        weights = _Weights.apply(options_of(*settings), query, key)
    return out.transpose(1, 2), weights


def register_transformers() -> None:
    """Lets Transformers models be loaded with attn_implementation="attnc"."""
    from transformers import AttentionInterface, AttentionMaskInterface  # noqa: PLC0415
    from transformers.masking_utils import sdpa_mask  # noqa: PLC0415

    AttentionInterface.register("attnc", _forward)
    AttentionMaskInterface.register("attnc", sdpa_mask)
