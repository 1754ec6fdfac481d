"""The strides of results. A program may view a result, so they must be those of PyTorch's own."""

import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_Axes = tuple[int, ...]


def stored_like(model: Tensor, x: Tensor) -> Tensor:
    """Returns `x`, or a copy, with the strides of `empty_like(model)`. The two have one shape."""
    if x.stride() == model.stride():
        return x
    strides = torch.empty_like(model).stride()
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def follows_query(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool
) -> bool:
    """Whether PyTorch would store the result as the query is, as its fused kernel does.

    Releases differ in the ranks and masks that this kernel takes, so PyTorch is asked with a
    miniature of the call. If it refuses that, this raises a ValueError.
    """
    if mask is None and q.is_contiguous():
        return False  # The two layouts are the same.
    may_fuse = bool(
        not dropout
        and q.shape[-1] == v.shape[-1]
        and k.shape[:-2] == v.shape[:-2]
        and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        and (mask is None or not mask.requires_grad)
    )
    leading = _shrunk(q.shape[:-2]), _shrunk(k.shape[:-2]), _shrunk(v.shape[:-2])
    small_mask = None if mask is None else (_shrunk(mask.shape), mask.dtype)
    return _miniature_follows_query(leading, q.dtype, small_mask, causal, gqa, may_fuse)


def _shrunk(shape: torch.Size) -> _Axes:
    return tuple([1 if n == 1 else 2 for n in shape])


@functools.cache
def _miniature_follows_query(
    leading: tuple[_Axes, _Axes, _Axes],
    dtype: torch.dtype,
    mask: tuple[_Axes, torch.dtype] | None,
    causal: bool,
    gqa: bool,
    may_fuse: bool,
) -> bool:
    attend = torch.ops.aten.scaled_dot_product_attention.default.decompose
    zeros = functools.partial(torch.zeros, dtype=dtype, device="cpu")
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        q = zeros(2, *leading[0], 2).movedim(0, -2)
        k, v = zeros(*leading[1], 2, 2), zeros(*leading[2], 2, 2 if may_fuse else 3)
        bias = None if mask is None else zeros(mask[0], dtype=mask[1])
        try:
            return not attend(q, k, v, bias, 0.0, causal, enable_gqa=gqa).is_contiguous()
        except RuntimeError as error:
            raise ValueError(error) from None
