"""Attention and its backward pass as PyTorch operators, which torch.compile can trace."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._arrays import FLOATS, checked, empty, empty_stored_as, export, refuse_tangent
from .._gpu import on_gpu
from .._gradients import DIFFERENTIABLE, empty_gradients
from .._kernels import STOCK
from .._scalars import real
from ._autograd import first_order

DEVICES = ("cpu", "cuda")


def require_tensors(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(
                f"{name} is on the device '{tensor.device}'; attnc runs on the CPU and on CUDA"
            )
        refuse_tangent(tensor, name)


def options_of(
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> dict[str, Any]:
    """Causality is PyTorch's: the first query lines up with the first key."""
    options = {"mask": mask, "sinks": sinks, "causal": causal, "scale": scale, "softcap": softcap}
    if seed is not None:
        options |= {"dropout": dropout, "dropout_seed": int(seed)}
    return options | {"q_offset": 0}


def draw_seed(dropout: float) -> Tensor | None:
    """From PyTorch's generator, so that manual_seed and checkpointing work as they do for it."""
    if not 0 <= real(dropout, "the dropout") <= 1:
        raise ValueError(f"the dropout is {dropout}; it must be from 0 to 1")
    return torch.randint(2**62, (), device="cpu") if dropout else None


def _empty_results(q: Tensor, v: Tensor, heads_inside: bool) -> tuple[Tensor, Tensor]:
    return empty_stored_as(q, v.shape[3], heads_inside), empty(q, q.shape[:3], float32=True)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    heads_inside: bool,
) -> tuple[Tensor, Tensor]:
    """Also the log-sum-exp. `heads_inside` stores the output as [batch, length, heads, dim]."""
    options = options_of(mask, sinks, seed, causal, scale, softcap, dropout)
    q = checked(q, "query", FLOATS, [4], on_gpu(q))
    fields = STOCK._fields(q, k, options.pop("causal"), options)
    fields["v"] = export(checked(v, "value", FLOATS, [4], on_gpu(q)))
    out, lse = _empty_results(q, v, heads_inside)
    STOCK._attend(fields | {"out": export(out), "lse": export(lse[..., None])}, q, None)
    return out, lse


def _attention_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
    wrt: str,
) -> list[Tensor]:
    """The gradients that `wrt` names, with spaces between."""
    options = options_of(mask, sinks, seed, causal, scale, softcap, dropout)
    gradients = STOCK.attention_backward(d_out, q, k, v, out, lse, wrt=wrt.split(), **options)
    return [getattr(gradients, name) for name in wrt.split()]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    named = dict(zip(DIFFERENTIABLE, arguments[3:], strict=False))
    return list(empty_gradients(named, arguments[-1].split()).values())


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            out, lse = attention(*inputs)
        ctx.save_for_backward(out, lse, *inputs[:6])
        ctx.scalars = inputs[6:-1]
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, d_out: Tensor | None, _d_lse: None) -> Any:
        needed = [wanted and d_out is not None for wanted in ctx.needs_input_grad]
        wrt = " ".join(itertools.compress(DIFFERENTIABLE, needed))
        gradients = iter(_backward(d_out, *saved, *ctx.scalars, wrt) if wrt else ())
        return tuple(next(gradients) if wanted else None for wanted in needed)


def _define(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """As torch.library.custom_op, whose wrappers would add a fifth to a step on 128 tokens."""
    _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    for device in DEVICES:
        _LIBRARY.impl(name, _disable_dynamo(kernel), device.upper())
    torch.library.register_fake(f"attnc::{name}", fake)
    return getattr(torch.ops.attnc, name).default


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
attention = _define("attention", _attention, lambda q, _k, v, *rest: _empty_results(q, v, rest[-1]))
_backward = _define("attention_backward", _attention_backward, _fake_backward)
_LIBRARY.impl("attention", _Differentiable.apply, "Autograd")
