"""`torch.vmap` over the two operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._library import STOCK_LIBRARY, library_named
from .call import Call

_BATCHED = frozenset(["q", "k", "v", "mask", "out", "lse", "d_out", "d_lse"])


def batch_axes_merge(x: Tensor, count: int) -> bool:
    """Whether its first `count` axes can become one without a copy."""
    axes = [axis for axis in range(count) if x.shape[axis] != 1]
    return x.numel() == 0 or all(
        x.stride(axes[n]) == x.stride(axes[n + 1]) * x.shape[axes[n + 1]]
        for n in range(len(axes) - 1)
    )


def leading(x: Any, axis: Any, size: int) -> Any:
    """With the mapped axis first. A tensor that has none is broadcast along a new one."""
    if isinstance(x, (list, tuple)) and isinstance(axis, (list, tuple)):
        return [leading(*each, size) for each in zip(x, axis, strict=True)]
    if not isinstance(x, Tensor):
        return x
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _joinable(call: Call, tensors: Call) -> Call | None:
    """The tensors as [samples, batch, ...], if the samples can be one larger batch.

    Lists, dropout and specs index sequences, and a mask's gradient is summed over them.
    """
    q = call["q"]
    if (
        library_named(call["library"]).native is not STOCK_LIBRARY.native
        or not _BATCHED.issuperset(tensors)
        or "mask" in call.get("wrt", "").split()
        or not all(call[name].dim() == 5 and call[name].shape[1] == q.shape[1] for name in "qkv")
    ):
        return None
    # The runtime refuses results whose elements overlap, as those of a broadcast do.
    whole = tensors | {
        name: x.contiguous()
        for name, x in tensors.items()
        if name in ("out", "lse") and x.stride(0) == 0
    }
    if (mask := call.get("mask")) is None:
        return whole
    mask = mask[(slice(None), *[None] * (5 - mask.dim()))].expand(-1, q.shape[1], -1, -1, -1)
    return whole | {"mask": mask} if batch_axes_merge(mask, 2) else None


def mapped(run: Callable[[Call], Sequence[Tensor]], call: Call) -> list[Tensor]:
    """Each of the call's tensors has the mapped axis first, and so has each result."""
    q, tensors = call["q"], {name: x for name, x in call.items() if isinstance(x, Tensor)}
    if whole := _joinable(call, tensors):
        results = run(call | {name: x.flatten(0, 1) for name, x in whole.items()})
        return [each.unflatten(0, q.shape[:2]) for each in results]
    samples = [run(call | {name: x[n] for name, x in tensors.items()}) for n in range(len(q))]
    return [torch.stack(each) for each in zip(*samples, strict=True)]
