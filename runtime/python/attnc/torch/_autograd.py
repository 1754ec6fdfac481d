"""Autograd for `Kernels.attention`, with all of its options and a spec's params."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._arrays import refuse_gradient
from .._gradients import DIFFERENTIABLE
from .._kernels import Kernels


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError("attnc cannot differentiate twice")


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """As once_differentiable, which would let a second derivative by the inputs be silently 0."""

    def checked_backward(ctx: Any, *given: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        with torch.no_grad():
            # PyTorch passes some zero gradients without any memory.
            real = [x.clone() if x is not None and x._is_zerotensor() else x for x in given]
            gradients = backward(ctx, saved, *real)
        if not torch.is_grad_enabled():
            return gradients
        return tuple(x if x is None else _Final.apply(x, *given, *saved) for x in gradients)

    return checked_backward


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, options: dict[str, Any], *tensors: Any) -> Any:
        given = {name: x for name, x in zip(DIFFERENTIABLE, tensors, strict=True) if x is not None}
        results = kernels.attention(**given, **options, return_lse=True)
        ctx.save_for_backward(*results, *given.values())
        ctx.set_materialize_grads(False)
        # A copy, since the caller may refill a list such as kv_lengths before the backward pass.
        kept = {name: x if name == "mask" else copy.deepcopy(x) for name, x in options.items()}
        ctx.call = kernels, list(given), kept
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        kernels, names, options = ctx.call
        out, lse, *tensors = saved
        needed = zip(DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=True)
        gradients = kernels.attention_backward(
            torch.zeros_like(out) if d_out is None else d_out,
            out=out,
            lse=lse,
            d_lse=d_lse,
            wrt=[name for name, is_needed in needed if is_needed],
            **dict(zip(names, tensors, strict=True)),
            **options,
        )
        return None, None, *(getattr(gradients, name) for name in DIFFERENTIABLE)


def record_attention(kernels: Kernels, q: Any, k: Any, v: Any, **options: Any) -> Any:
    """The output and the log-sum-exp, as nodes of PyTorch's graph."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; for autograd it must be a tensor")
    tensors = [
        options.pop(name)
        if isinstance(options.get(name), Tensor) and name not in kernels._params
        else None
        for name in ("mask", "sinks")
    ]
    for name, value in options.items():
        refuse_gradient(value, name)
    return _Attention.apply(kernels, options, q, k, v, *tensors)
