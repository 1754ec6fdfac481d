"""PyTorch's scaled_dot_product_attention."""

import math

import torch
from torch import Tensor

from .._arrays import has_heads_inside
from ._operators import attention, draw_seed, require_tensors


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
    """torch.nn.functional.scaled_dot_product_attention. Its dropout draws other numbers."""
    require_tensors(query=query, key=key, value=value, attn_mask=attn_mask)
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
    settings = draw_seed(dropout_p), is_causal, scale, None, dropout_p, has_heads_inside(q)
    out: Tensor = attention(q, k, v, attn_mask, None, *settings)[0]
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])
