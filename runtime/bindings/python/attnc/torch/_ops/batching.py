"""`torch.vmap` over the two operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._library import STOCK_LIBRARY
from .call import Call
from .passes import backward_of, flattened

Operator = Callable[..., Sequence[Tensor]]


def batch_axes_merge(x: Tensor, count: int) -> bool:
    """Whether its first `count` axes can become one without a copy."""
    axes = [axis for axis in range(count) if x.shape[axis] != 1]
    return x.numel() == 0 or all(
        x.stride(axes[n]) == x.stride(axes[n + 1]) * x.shape[axes[n + 1]]
        for n in range(len(axes) - 1)
    )


def _leading(x: Any, axis: Any, size: int) -> Any:
    """With the mapped axis first. A tensor that has none is broadcast along a new one."""
    if isinstance(x, list) and isinstance(axis, list):
        return [_leading(*each, size) for each in zip(x, axis, strict=True)]
    if not isinstance(x, Tensor):
        return x
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _sample(x: Any, n: int) -> Any:
    if isinstance(x, list):
        return [_sample(each, n) for each in x]
    return x[n] if isinstance(x, Tensor) else x


def _with_whole_mask(call: Call) -> Call:
    """Its mask, which may lack a batch, becomes [samples, batch, ...]."""
    if (mask := call.mask) is None:
        return call
    mask = mask[(slice(None), *[None] * (5 - mask.dim()))]
    return call._replace(mask=mask.expand(-1, call.q.shape[1], -1, -1, -1))


def _can_join(call: Call) -> bool:
    """Whether the samples can be one larger batch. Lists, dropout and specs index sequences."""
    q, k, v, _, *options = call
    return (
        call.library == STOCK_LIBRARY.key
        and not any(isinstance(x, Tensor) for x in options)
        and all(x.dim() == 5 and x.shape[1] == q.shape[1] for x in (q, k, v))
        and ((mask := _with_whole_mask(call).mask) is None or batch_axes_merge(mask, 2))
    )


def _mapped(operator: Operator, arguments: list[Any], q: Tensor, join: bool) -> list[Tensor]:
    if not join:
        samples = [operator(*_sample(arguments, n)) for n in range(len(q))]
        return [torch.stack(each) for each in zip(*samples, strict=True)]
    joined = [x.flatten(0, 1) if isinstance(x, Tensor) else x for x in arguments]
    return [result.unflatten(0, q.shape[:2]) for result in operator(*joined)]


def map_forward(operator: Operator, info: Any, axes: Any, *given: Any) -> Any:
    call = Call(*_leading(list(given), list(axes), info.batch_size))
    if join := _can_join(call):
        call = _with_whole_mask(call)
    return tuple(_mapped(operator, list(call), call.q, join)), (0, 0)


def map_backward(operator: Operator, info: Any, axes: Any, *given: Any) -> Any:
    b = backward_of(*_leading(list(given), list(axes), info.batch_size))
    call = b.call
    if join := "mask" not in b.wrt.split() and _can_join(call):
        # The runtime refuses results whose elements overlap, as those of a broadcast do.
        out, lse = (x.contiguous() if x.stride(0) == 0 else x for x in (b.out, b.lse))
        b = b._replace(out=out, lse=lse, call=_with_whole_mask(call))
    gradients = _mapped(operator, list(flattened(b)), call.q, join)
    return gradients, [0] * len(gradients)
