"""PyTorch's scaled_dot_product_attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._arrays import has_heads_inside
from ._ops.batching import batch_axes_merge
from ._ops.call import Call
from .._options import checked_arithmetic
from .._tensors import is_causal_bias, needs_gradient
from ._nested import attend_nested
from ._operators import attention, draw_seed, require_tensors


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    arithmetic: str | None = None,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention. Its dropout draws other numbers.

    `arithmetic` is as for `attnc.attention`.
    """
    fields: dict[str, Any] = {"causal": is_causal, "scale": scale, "dropout": dropout_p}
    if arithmetic is not None:
        fields["arithmetic"] = checked_arithmetic(arithmetic)
    if getattr(query, "is_nested", False):
        if attn_mask is not None:
            raise ValueError("attn_mask is given, but nested tensors take none, as in PyTorch")
        attend = functools.partial(attend_dense, mask=None, enable_gqa=enable_gqa, **fields)
        return attend_nested(attend, query, key, value)
    if attn_mask is not None and is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        fields |= {"causal": True, "q_offset": _offset_of(attn_mask, query, key)}
        attn_mask = None
    return attend_dense(query, key, value, attn_mask, enable_gqa, **fields)


def _offset_of(bias: Any, query: Tensor, key: Tensor) -> int:
    """The first query's position. As in PyTorch, a bias without an offset fits any lengths."""
    offset: int = bias.seq_len_kv - bias.seq_len_q
    if bias.variant.name == "UPPER_LEFT" or offset == 0:
        return 0
    if bias.seq_len_q not in (1, query.shape[-2]) or bias.seq_len_kv != key.shape[-2]:
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return offset


def autocast(x: Tensor) -> Tensor:
    """As PyTorch's, which leaves float64 and integers alone."""
    if x.is_meta or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _check(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < 2:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it needs 2 dimensions or more"
            )
        if tensor.is_meta != query.is_meta:
            raise ValueError(
                f"{name} is on the device '{tensor.device}', but query is on '{query.device}'"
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


def attend_dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool, **fields: Any
) -> Tensor:
    """Attention on dense tensors of any rank, with further `fields` of the operator's call."""
    require_tensors(query=query, key=key, value=value, attn_mask=mask)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    _check(query, key, value, mask)

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (t if t.dim() >= 4 else t[(None,) * (4 - t.dim())] for t in (query, key, value))
    batch = _common_shape("batch dimensions", *(tuple(t.shape[:-3]) for t in (q, k, v)))
    (kv_heads,) = _common_shape("heads", (k.shape[-3],), (v.shape[-3],))
    heads = q.shape[-3] if q.shape[-3] != 1 else kv_heads
    if kv_heads not in (1, heads) and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True")

    def expanded(t: Tensor, count: int) -> Tensor:
        return t if t.shape[:-2] == (*batch, count) else t.expand(*batch, count, *t.shape[-2:])

    q, k, v = expanded(q, heads), expanded(k, kv_heads), expanded(v, kv_heads)
    if mask is not None and len(batch) > 1 and mask.dim() > 3:
        mask = expanded(mask, mask.shape[-3])
    out = _attend_batches(q, k, v, mask, fields)
    return out if rank >= 4 else out.view(out.shape[-rank:])


def _attend_batches(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, fields: dict[str, Any]
) -> Tensor:
    """The tensors have the same batch axes, though the mask may have none."""
    batch = q.shape[:-3]
    if len(batch) == 1:
        trains = (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or needs_gradient(mask)
            or any(map(needs_gradient, fields.get("params", ())))
        )
        seed = draw_seed(fields["dropout"], trains=trains)
        # As in PyTorch, the result is stored as the query is.
        call = Call(q, k, v, mask, seed=seed, heads_inside=has_heads_inside(q), **fields)
        out: Tensor = attention(*call)[0]
        return out
    if mask is not None and mask.dim() > 3:
        if not batch_axes_merge(mask, len(batch)):
            # One batch would need a copy of the mask, so the shortest axis is looped over.
            _, axis = min((extent, axis) for axis, extent in enumerate(batch) if extent > 1)
            parts = zip(*(t.unbind(axis) for t in (q, k, v, mask)), strict=True)
            return torch.stack([_attend_batches(a, b, c, m, fields) for a, b, c, m in parts], axis)
        mask = mask.flatten(0, -4)
    out = _attend_batches(q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4), mask, fields)
    return torch.unflatten(out, 0, batch)
