"""The fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer, which has no gradients."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..._arrays import compact
from ..._kernels import STOCK
from ..._library import Values
from .._limits import shortfall_of
from . import state

_PADDING_MASK = 1


class _Call(NamedTuple):
    """The arguments of aten::_native_multi_head_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    width: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None

    def inputs(self) -> list[Tensor]:
        """Returns one for all of Q, K and V, or one for each."""
        each = [self.query, self.key, self.value]
        return each[:1] if self.query is self.key is self.value else each


def attend(own: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    if (chosen := state.options) is None:
        return own(keys, *arguments)
    call = _Call(*arguments)
    reason = "attention weights" if call.need_weights else None
    try:
        if not (reason := reason or shortfall_of(call.query.dtype, call.width // call.heads)):
            y = (_attend_nested if call.query.is_nested else _attend_dense)(call, chosen)
            state.count(state.TAKEN)
            return y, None
    except (RuntimeError, TypeError, ValueError):
        reason = state.INVALID
    state.count(reason)
    return own(keys, *arguments)


def _visible(call: _Call) -> Tensor | None:
    """On this path, PyTorch hides every pair whose entry is not 0, in a floating mask too."""
    if call.mask is None:
        return None
    visible = compact(call.mask).logical_not()
    is_padding = call.mask_type == _PADDING_MASK and visible.dim() == 2
    return visible[:, None, None] if is_padding else visible


def _layer(call: _Call, inputs: list[Tensor], options: Values) -> Tensor:
    """`inputs` stand for the call's, as [batch, length, width]."""
    dim = call.width // call.heads
    if len(inputs) == 1:
        qkv = linear(inputs[0], call.qkv_weight, call.qkv_bias)
    else:
        parts = inputs, call.qkv_weight.chunk(3), call.qkv_bias.chunk(3)
        qkv = torch.cat(list(map(linear, *parts)), 2)
    batch, length, _ = qkv.shape
    q, k, v = qkv.view(batch, length, 3, call.heads, dim).permute(2, 0, 3, 1, 4).unbind()
    out = STOCK._attend(q, k, v, options | {"heads_inside": True}, {})
    return linear(out.transpose(1, 2).flatten(2), call.proj_weight, call.proj_bias)


def _attend_dense(call: _Call, chosen: Values) -> Tensor:
    return _layer(call, call.inputs(), chosen | {"mask": _visible(call)})


def _attend_nested(call: _Call, chosen: Values) -> Tensor:
    """nn.TransformerEncoder nests a padded batch, whose buffer is then a ragged one."""
    if call.mask is not None:
        raise ValueError("PyTorch takes no mask with nested tensors")
    nested = [x.contiguous() for x in call.inputs()]
    sizes = nested[0]._nested_tensor_size()
    starts = [0, *itertools.accumulate(sizes[:, 0].tolist())]
    inputs = [x.values().view(1, starts[-1], call.width) for x in nested]
    y = _layer(call, inputs, chosen | {"q_starts": starts, "kv_starts": starts})
    strides, offsets = (
        nested[0]._nested_tensor_strides(),
        nested[0]._nested_tensor_storage_offsets(),
    )
    return torch._nested_view_from_buffer(y.flatten(), sizes, strides, offsets)
