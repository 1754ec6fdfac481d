"""Attention and its backward pass as PyTorch operators, which torch.compile can trace."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._arrays import FLOATS, checked, empty, empty_stored_as, export, real
from .._gpu import on_gpu
from .._gradients import Gradients, empty_gradients
from .._kernels import STOCK

DEVICES = ("cpu", "cuda")


def require_tensors(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor.device.type not in DEVICES:
            raise ValueError(
                f"{name} is on the device '{tensor.device}'; attnc runs on the CPU and on CUDA"
            )
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but attnc has no forward-mode AD")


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


@torch.library.custom_op("attnc::attention", mutates_args=(), device_types=DEVICES)
def attention(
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
    """The output and log-sum-exp. `heads_inside` stores the first as [batch, length, heads, dim]."""
    options = options_of(mask, sinks, seed, causal, scale, softcap, dropout)
    q = checked(q, "query", FLOATS, [4], on_gpu(q))
    fields = STOCK._fields(q, k, options.pop("causal"), options)
    fields["v"] = export(checked(v, "value", FLOATS, [4], on_gpu(q)))
    out, lse = _empty_results(q, v, heads_inside)
    STOCK._attend(fields | {"out": export(out), "lse": export(lse[..., None])}, q, None)
    return out, lse


@torch.library.custom_op("attnc::attention_backward", mutates_args=(), device_types=DEVICES)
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
    """The gradients that `wrt` names, with spaces between, in the order of the arguments."""
    options = options_of(mask, sinks, seed, causal, scale, softcap, dropout)
    gradients = STOCK.attention_backward(d_out, q, k, v, out, lse, wrt=wrt.split(), **options)
    return [each for each in gradients if each is not None]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    named = dict(zip(Gradients._fields, arguments[3:], strict=False))
    return list(empty_gradients(named, arguments[-1].split()).values())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.scalars = inputs[6:-1]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    wrt = " ".join(name for name, wanted in zip(Gradients._fields, needed, strict=False) if wanted)
    gradients = iter(_attention_backward(d_out, *ctx.saved_tensors, *ctx.scalars, wrt))
    return tuple(next(gradients) if wanted else None for wanted in needed)


attention.register_fake(lambda q, _k, v, *options: _empty_results(q, v, heads_inside=options[-1]))
attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_fake(_fake_backward)
