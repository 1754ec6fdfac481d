"""The attention function that a model's layers call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._kernels import STOCK, Kernels
from ..._library import library_named
from .._ops.call import Call, keywords_of, library_fields
from ..._tensors import needs_gradient
from .._operators import attention, draw_seed, options_of, require_tensors
from . import batching, sparse
from .arguments import check_arguments, refusal
from .masks import causal_mask, first_position, implied_mask


class Settings(NamedTuple):
    arithmetic: str | None
    kernels: Kernels
    params: Mapping[str, Any]


class _Weights(torch.autograd.Function):
    """Weights that may be looked at during training, but that refuse to be part of the loss."""

    @staticmethod
    def forward(_ctx: Any, call: Call, query: Tensor, key: Tensor) -> Tensor:
        library = library_named(call.library)
        return library.weights(query, key, *keywords_of(call), heads=None, rows=None)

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


def _within(visible: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.dtype == torch.bool:
        return visible if mask is None else visible & mask
    return mask.masked_fill(~visible, -torch.inf)


def _refuse_in_batch(layer: torch.nn.Module, arguments: dict[str, Any]) -> None:
    """These would be indexed by the whole batch's tokens, and not by each request's."""
    for name in ("attention_mask", "position_bias", "indices", "sinks", "output_attentions"):
        if (value := arguments.get(name)) is not None and value is not False:
            raise refusal(layer, f"continuous batching with the {name!r} argument")


def _sinks_of(layer: torch.nn.Module, extras: dict[str, Any]) -> Tensor | None:
    """Returns a logit for each head, or [batch, heads, queries, 1] with one for each query."""
    sinks: Tensor | None = extras.get("sinks")
    if sinks is None:
        return extras.get("s_aux")
    require_tensors(sinks=sinks)
    if extras.get("s_aux") is not None:
        raise refusal(layer, "both the 'sinks' and the 's_aux' argument")
    if sinks.dim() != 1 and (sinks.dim() != 4 or sinks.shape[3] != 1):
        raise refusal(layer, f"the shape {list(sinks.shape)} for the 'sinks' argument")
    return sinks


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels have one sink for each head, so a query's own is the bias of a key of zeros."""
    rows = query.shape[:3]
    bias = _with_bias(mask, sinks.new_zeros(()))
    assert bias is not None
    bias = torch.cat([bias.expand(*rows, key.shape[2]), sinks.expand(*rows, 1)], 3)
    return pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1)), bias


def forward(
    chosen: Settings,
    /,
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
    check_arguments(module, extras)
    if dropout and not getattr(module, "training", True):  # Eager attention checks this too.
        dropout = 0.0
    mask, causal = attention_mask, False
    fields: dict[str, Any] = {"heads_inside": True, "arithmetic": chosen.arithmetic}
    has_spec = chosen.kernels is not STOCK
    if batching.is_batched(extras):
        _refuse_in_batch(module, {"attention_mask": mask, **extras})
        fields |= batching.ragged_fields(module, extras)
    elif mask is None:
        mask, causal = implied_mask(module, query, key, is_causal)
    if has_spec:
        fields |= library_fields(chosen.kernels._library, chosen.params)
        if not causal and not batching.is_batched(extras):
            fields |= first_position(module, query, key, mask, is_causal)
    mask = _with_bias(mask, extras.get("position_bias"))
    if key.dtype != value.dtype:  # as under autocast, after a rotation in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    query = query.expand(key.shape[0], -1, -1, -1)
    sinks, keys = _sinks_of(module, extras), key.shape[2]
    observer = getattr(module, "attnc_observer", None)  # attnc.heads sets one
    has_sink_key = sinks is not None and sinks.dim() == 4
    if has_spec and (has_sink_key or observer):
        raise refusal(module, "a spec's kernels with attnc.heads or with a sink for each query")
    if (indices := extras.get("indices")) is not None:
        indices = sparse.cleaned(indices, key)
        needs_more = dropout or has_sink_key or observer or extras.get("output_attentions")
        trained = any(
            map(needs_gradient, (query, key, value, mask, sinks, *chosen.params.values()))
        )
        if (
            query.is_cpu
            and not (needs_more or trained)
            and sparse.are_faster_than_mask(indices, key)
        ):
            fields["indices"] = indices
        else:
            mask = _within(sparse.as_mask(indices, query, key), mask)
    if sinks is not None and has_sink_key:
        if causal:
            mask = _with_bias(causal_mask(query, key, 0), mask)
        key, value, mask = _with_sink_key(query, key, value, mask, sinks)
        sinks, causal = None, False
    trains = bool(dropout) and any(
        map(needs_gradient, (query, key, value, mask, sinks, *chosen.params.values()))
    )
    seed = draw_seed(dropout, trains=trains)
    settings = mask, sinks, seed, causal, scaling, extras.get("softcap"), dropout
    call = Call(query, key, value, *settings)._replace(**fields)
    out, _ = attention(*call)

    weights = None
    if observer:
        observer(query, key, options_of(*settings))
    elif extras.get("output_attentions"):
        weights = _Weights.apply(call, query, key)[..., :keys]
    return out.transpose(1, 2), weights
