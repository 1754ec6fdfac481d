"""The attention function that a model's layers call."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._kernels import STOCK, Kernels
from ..._tensors import needs_gradient
from .._operators import dropout_options
from .._ops.composite import causal_mask, within
from . import batching, fallback, sparse
from .arguments import check_arguments, refusal
from .masks import first_position, implied_mask


class Settings(NamedTuple):
    arithmetic: str | None
    kernels: Kernels
    params: Mapping[str, Any]


class _Weights(torch.autograd.Function):
    """Weights that may be looked at during training, but that refuse to be part of the loss."""

    @staticmethod
    def forward(_ctx: Any, kernels: Kernels, keywords: Any, query: Tensor, key: Tensor) -> Tensor:
        options, params = keywords
        return kernels._library.native.weights(query, key, options, params, None, None)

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
    if not isinstance(sinks, Tensor):
        raise TypeError(f"sinks is a {type(sinks).__name__}; it must be a tensor")
    if extras.get("s_aux") is not None:
        raise refusal(layer, "both the 'sinks' and the 's_aux' argument")
    if sinks.dim() != 1 and (sinks.dim() != 4 or sinks.shape[3] != 1):
        raise refusal(layer, f"the shape {list(sinks.shape)} for the 'sinks' argument")
    return sinks


def _observer_of(layer: Any) -> Any:
    """Returns what attnc.heads has set. A module's own lookup is slow to say that there is none."""
    return getattr(layer, "__dict__", {}).get("attnc_observer")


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
    check_arguments(module, extras)
    kernels, params, mask = chosen.kernels, dict(chosen.params), attention_mask
    options = {"scale": scaling, "softcap": extras.get("softcap"), "q_offset": 0}
    has_spec, is_batched = kernels is not STOCK, batching.is_batched(extras)
    if is_batched:
        _refuse_in_batch(module, {"attention_mask": mask, **extras})
        options |= batching.ragged_options(module, extras)
    elif mask is None:
        mask, options["causal"] = implied_mask(module, query, key, is_causal)
    if has_spec and not options.get("causal"):
        options["q_offset"] = first_position(module, query, key, mask, is_causal)
    mask = _with_bias(mask, extras.get("position_bias"))
    if key.dtype != value.dtype:  # as under autocast, after a rotation in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    batch, _, keys, _ = key.shape
    if query.shape[0] != batch:
        query = query.expand(batch, -1, -1, -1)
    if dropout and not getattr(module, "training", True):  # Eager attention checks this too.
        dropout = 0.0
    sinks, observer = _sinks_of(module, extras), _observer_of(module)
    has_sink_key = sinks is not None and sinks.dim() == 4
    if has_spec and (has_sink_key or observer):
        raise refusal(module, "a spec's kernels with attnc.heads or with a sink for each query")
    # PyTorch can neither run a spec nor show attnc.heads what it needs.
    lack = None if has_spec or observer else fallback.lack(query, value)
    if (indices := extras.get("indices")) is not None:
        indices = sparse.cleaned(indices, key)
        needs_more = lack or dropout or has_sink_key or observer or extras.get("output_attentions")
        trained = any(map(needs_gradient, (query, key, value, mask, sinks, *params.values())))
        if (
            query.is_cpu
            and not (needs_more or trained)
            and sparse.are_faster_than_mask(indices, key)
        ):
            options["indices"] = indices
        else:
            mask = within(sparse.as_mask(indices, query, key), mask)
    if sinks is not None and has_sink_key:
        if options.pop("causal", False):
            mask = _with_bias(causal_mask(query, key), mask)
        key, value, mask = _with_sink_key(query, key, value, mask, sinks)
        sinks = None
    options |= {"mask": mask, "sinks": sinks, "heads_inside": True, "arithmetic": chosen.arithmetic}
    if lack:
        wants_weights = bool(extras.get("output_attentions"))
        out, weights = fallback.attend(lack, query, key, value, options, dropout, wants_weights)
        return out.transpose(1, 2).contiguous(), None if weights is None else weights[..., :keys]
    if dropout:
        options |= dropout_options(dropout, query, key, value, mask, sinks, *params.values())
    out = kernels._attend(query, key, value, options, params)

    weights = None
    if observer:
        observer(query, key, options)
    elif extras.get("output_attentions"):
        weights = _Weights.apply(kernels, (options, params), query, key)[..., :keys]
    return out.transpose(1, 2), weights
