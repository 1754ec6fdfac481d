"""PyTorch's scaled_dot_product_attention."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays import has_heads_inside
from .._kernels import STOCK, Kernels
from .._native import aligned_layout
from .._tensors import is_causal_bias
from ._nested import attend_nested
from ._operators import dropout_options, require_tensors
from ._ops.batching import batch_axes_merge


class Settings(NamedTuple):
    """What a call has beside its tensors and its options."""

    enable_gqa: bool
    dropout: float
    kernels: Kernels
    params: dict[str, Any]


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
    # PyTorch lines the first query up with the first key.
    options: dict[str, Any] = {
        "causal": is_causal,
        "scale": scale,
        "arithmetic": arithmetic,
        "q_offset": 0,
    }
    if not (dropout_p or is_dynamo_compiling()):
        heads_inside = aligned_layout(query, key, value, attn_mask, enable_gqa)
        if heads_inside is not None:
            options["mask"], options["heads_inside"] = attn_mask, heads_inside
            return STOCK._attend(query, key, value, options, {})  # type: ignore[no-any-return]
    settings = Settings(enable_gqa, dropout_p, STOCK, {})
    if getattr(query, "is_nested", False):
        if attn_mask is not None:
            raise ValueError("attn_mask is given, but nested tensors take none, as in PyTorch")
        attend = functools.partial(attend_dense, settings, mask=None, **options)
        return attend_nested(attend, query, key, value)
    if attn_mask is not None and is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        options |= {"causal": True, "q_offset": _offset_of(attn_mask, query, key)}
        attn_mask = None
    return attend_dense(settings, query, key, value, attn_mask, **options)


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


def _with_common_heads(k: Tensor, v: Tensor) -> list[Tensor]:
    """PyTorch groups the query's heads over those of the keys, and apart over the values'."""
    heads = math.lcm(operator.index(k.shape[-3]), operator.index(v.shape[-3]))
    return [
        x if x.shape[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3)
        for x in (k, v)
    ]


def attend_dense(
    settings: Settings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    """Attention on dense tensors of any rank, with `attnc.attention`'s options."""
    require_tensors(query=query, key=key, value=value, attn_mask=mask)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
        mask = None if mask is None else autocast(mask)
    _check(query, key, value, mask)

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (t if t.dim() >= 4 else t[(None,) * (4 - t.dim())] for t in (query, key, value))
    batch = _common_shape("batch dimensions", *(tuple(t.shape[:-3]) for t in (q, k, v)))
    if settings.enable_gqa and k.shape[-3] != v.shape[-3]:
        k, v = _with_common_heads(k, v)
    (kv_heads,) = _common_shape("heads", (k.shape[-3],), (v.shape[-3],))
    heads = q.shape[-3] if q.shape[-3] != 1 else kv_heads
    if kv_heads not in (1, heads) and not settings.enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; pass enable_gqa=True")

    def expanded(t: Tensor, count: int) -> Tensor:
        return t if t.shape[:-2] == (*batch, count) else t.expand(*batch, count, *t.shape[-2:])

    q, k, v = expanded(q, heads), expanded(k, kv_heads), expanded(v, kv_heads)
    if mask is not None and len(batch) > 1 and mask.dim() > 3:
        mask = expanded(mask, mask.shape[-3])
    out = _attend_batches(settings, q, k, v, mask, options)
    return out if rank >= 4 else out.view(out.shape[-rank:])


def _attend_batches(
    settings: Settings,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """The tensors have the same batch axes, though the mask may have none."""
    batch = q.shape[:-3]
    if len(batch) == 1:
        _, dropout, kernels, params = settings
        if dropout:
            options = options | dropout_options(dropout, q, k, v, mask, *params.values())
        # By default the result is stored as the query is, as in PyTorch.
        options = {"heads_inside": has_heads_inside(q)} | options | {"mask": mask}
        return kernels._attend(q, k, v, options, params)  # type: ignore[no-any-return]
    if mask is not None and mask.dim() > 3:
        if not batch_axes_merge(mask, len(batch)):
            # One batch would need a copy of the mask, so the shortest axis is looped over.
            _, axis = min((extent, axis) for axis, extent in enumerate(batch) if extent > 1)
            parts = zip(*(t.unbind(axis) for t in (q, k, v, mask)), strict=True)
            return torch.stack(
                [_attend_batches(settings, a, b, c, m, options) for a, b, c, m in parts], axis
            )
        mask = mask.flatten(0, -4)
    q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)
    return torch.unflatten(_attend_batches(settings, q, k, v, mask, options), 0, batch)
