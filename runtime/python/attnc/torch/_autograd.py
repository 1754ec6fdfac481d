"""Autograd for `Kernels.attention`, with all of its options and a spec's params."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import refuse_gradient
from .._gradients import Gradients
from .._kernels import Kernels


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, options: dict[str, Any], *tensors: Any) -> Any:
        given = {
            name: x for name, x in zip(Gradients._fields, tensors, strict=True) if x is not None
        }
        results = kernels.attention(**given, **options, return_lse=True)
        ctx.save_for_backward(*results, *given.values())
        ctx.set_materialize_grads(False)
        # A copy, since the caller may refill a list such as kv_lengths before the backward pass.
        ctx.call = kernels, list(given), copy.deepcopy(options)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        kernels, names, options = ctx.call
        out, lse, *tensors = ctx.saved_tensors
        needed = zip(Gradients._fields, ctx.needs_input_grad[2:], strict=True)
        gradients = kernels.attention_backward(
            torch.zeros_like(out) if d_out is None else d_out,
            out=out,
            lse=lse,
            d_lse=d_lse,
            wrt=[name for name, is_needed in needed if is_needed],
            **dict(zip(names, tensors, strict=True)),
            **options,
        )
        return None, None, *gradients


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
