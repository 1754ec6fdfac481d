"""A module's call in the layer's terms, and how the layer runs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._layers.layer import Layer
from . import masks
from .masks import DeclinedError, Pattern


class Options(NamedTuple):
    """What `fuse` was asked for."""

    arithmetic: str | None
    cache_dtype: str | None
    tolerance: float | None
    skip_padding: bool


class Call(NamedTuple):
    x: Tensor
    causal: bool = False
    """Whether it is causal beyond what its mask says."""
    mask: Tensor | None = None
    """It has four dimensions, and a column for each token that the host has cached."""
    bias: Tensor | None = None
    context: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    starts: Tensor | None = None
    """With these, `x` is a ragged batch of two dimensions."""
    cache: Any = None
    """A `Slot`, in the host's cache."""


def _pattern_of(layer: Layer, call: Call, past: masks.Past, skip: bool) -> Pattern | None:
    """None means that the layer must be given the mask itself."""
    view = masks.View.of(layer, call.x, call.context, call.causal, skip)
    if call.mask is None:
        masks.require_whole(past, view)
        return Pattern(call.causal, None, None)
    columns = view.added if call.cache is None else call.cache.columns(view.added)
    if call.mask.shape[3] != columns and (call.cache is not None or call.mask.shape[3] != 1):
        raise DeclinedError("its mask does not have a column for each key")
    pattern = masks.pattern_of(call.mask, past, view)
    # A bias has a column for each padded token, which only padding at the end leaves in place.
    if pattern and (call.bias is None or not (past.has_gaps or pattern.starts_late)):
        return pattern
    masks.require_applicable(call.mask, past, view)
    return None


def attend(layer: Layer, call: Call, options: Options) -> Tensor:
    """Raises `DeclinedError` only before it has changed a cache."""
    x, slot = call.x, call.cache
    cross = "cross" in layer._config
    if cross and slot is None and call.context is None:
        call = call._replace(context=x)
    if cross and (call.causal or call.starts is not None):
        raise DeclinedError("it attends both to a context and to its own tokens")
    if call.starts is not None:
        return layer(x, causal=False, starts=call.starts, tolerance=options.tolerance)
    past = masks.NO_PAST if slot is None else slot.past()
    skip = options.skip_padding and not cross
    pattern = _pattern_of(layer, call, past, skip)

    mask = call.bias
    keywords: dict[str, Any] = {"causal": pattern.causal if pattern else call.causal}
    if options.tolerance:
        keywords["tolerance"] = options.tolerance
    if pattern is None:
        mask = masks.combined(call.mask, call.bias)
    elif pattern.padding is not None:
        keywords |= {"padding": pattern.padding, "skip_padding": skip}
    if call.context is not None:
        keywords["context"] = call.context.to(x.dtype)
    if call.cos is not None and call.sin is not None:
        keywords |= {"rotary_cos": call.cos.float(), "rotary_sin": call.sin.float()}
    if call.positions is not None:
        keywords["positions"] = call.positions
    if slot is None:
        return layer(x, mask=mask, **keywords)

    source = call.context if cross else x
    added = 0 if source is None else source.shape[1]
    held = slot.with_room(layer, x, added, options.cache_dtype, is_masked=mask is not None)
    if mask is not None:
        mask = masks.over_cache(mask, past, added, held.capacity)
    y = layer(x, mask=mask, cache=held.native, **keywords)
    slot.commit(added, None if pattern is None else pattern.stored)
    return y


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, result: list[Tensor], *_sources: Any) -> Tensor:
        return result[0]

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> Any:
        raise RuntimeError("a fused layer has no gradient; call attnc.torch.unfuse(model) first")


def attend_under_autograd(layer: Layer, call: Call, options: Options, *, trains: bool) -> Tensor:
    """Programs often leave autograd on and never use it, so only the backward pass is an error."""
    with torch.no_grad():
        y = attend(layer, call, options)
    weights = torch.empty(0, device="cpu", requires_grad=trains)
    followed: Tensor = _WithoutGradient.apply([y], weights, *call[:-1])
    return followed
