"""Attention as a PyTorch operator, and scaled_dot_product_attention on it."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._arrays import FLOATS, checked, export
from .._gpu import on_gpu
from .._kernels import STOCK

DEVICES = ("cpu", "cuda")


def no_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "attnc has no backward pass, so it cannot give a gradient; train with PyTorch's attention"
    )


def require_no_dropout(probability: float, name: str) -> None:
    if probability != 0:
        raise NotImplementedError(
            f"{name} is {probability}, but attnc has no dropout; set it to 0, or call model.eval()"
        )


def require_devices(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor is not None and tensor.device.type not in DEVICES:
            raise ValueError(
                f"{name} is on the device '{tensor.device}'; attnc runs on the CPU and on CUDA"
            )


def _output(q: Tensor, v: Tensor, heads_inside: bool) -> Tensor:
    batch, heads, length, _ = q.shape
    if heads_inside:
        return q.new_empty(batch, length, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, length, v.shape[3])


@torch.library.custom_op("attnc::attention", mutates_args=(), device_types=DEVICES)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    heads_inside: bool,
) -> Tensor:
    """Causality is PyTorch's: the first query lines up with the first key.

    With `heads_inside` the result is stored as [batch, length, heads, dim].
    """
    options = {"mask": mask, "sinks": sinks, "scale": scale, "softcap": softcap, "q_offset": 0}
    fields = STOCK._fields(checked(q, "query", FLOATS, [4], on_gpu(q)), k, causal, options)
    out = _output(q, v, heads_inside)
    fields["v"] = export(checked(v, "value", FLOATS, [4], on_gpu(q)))
    fields["out"] = export(out)
    STOCK._attend(fields, q, None)
    return out


attention.register_fake(lambda q, _k, v, *options: _output(q, v, heads_inside=options[-1]))
attention.register_autograd(no_gradient)


def _check(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it needs 2 dimensions or more"
            )
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} has type {tensor.dtype}, but query has {query.dtype}")
    if query.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"query has type {query.dtype}; it must be float32, float16 or bfloat16")
    if attn_mask is not None and not (
        attn_mask.dtype == torch.bool or attn_mask.is_floating_point()
    ):
        raise TypeError(f"attn_mask has type {attn_mask.dtype}; it must be bool or floating")


def _common_shape(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"the {name} of the arguments do not broadcast: {shapes}") from None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, without dropout or gradients."""
    require_no_dropout(dropout_p, "dropout_p")
    require_devices(query=query, key=key, value=value, attn_mask=attn_mask)
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))
    _check(query, key, value, attn_mask)

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (t if t.dim() >= 4 else t[(None,) * (4 - t.dim())] for t in (query, key, value))
    batch = _common_shape("batch dimensions", *(tuple(t.shape[:-3]) for t in (q, k, v)))
    (kv_heads,) = _common_shape("heads", (k.shape[-3],), (v.shape[-3],))
    heads = q.shape[-3] if q.shape[-3] != 1 else kv_heads
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True")

    def flattened(t: Tensor, count: int) -> Tensor:
        if len(batch) == 1 and t.shape[:-2] == (*batch, count):
            return t
        inner = (count, *t.shape[-2:])
        return t.expand(*batch, *inner).reshape(math.prod(batch), *inner)

    if attn_mask is not None and len(batch) > 1 and attn_mask.dim() > 3:
        attn_mask = flattened(attn_mask, attn_mask.shape[-3])
    q, k, v = flattened(q, heads), flattened(k, kv_heads), flattened(v, kv_heads)
    # As in PyTorch, the result is stored as the query is.
    heads_inside = bool(q.stride(1) < q.stride(2))
    out: Tensor = attention(q, k, v, attn_mask, None, is_causal, scale, None, heads_inside)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])
