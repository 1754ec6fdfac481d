"""The Python interface of FlashAttention 2, with its signatures, layouts and conventions.

Tensors may also be float32, and on the CPU. The backward pass is always deterministic, and attnc
needs neither the longest lengths nor a number of splits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._library import Values
from . import _flash
from ._flash import require_rank
from ._flash_cache import Cache
from ._rotary import turned

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on tensors of [batch, length, heads, dim]. The last query is at the last key.

    `return_attn_probs` adds the log-sum-exp, [batch, heads, length], and a tensor that is empty
    without dropout. With dropout it has the weights, and those that were dropped are negated.
    """
    require_rank(4, q=q, k=k, v=v)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with `kv` of [batch, length, 2, heads, dim]."""
    require_rank(4, q=q)
    k, v = _unpacked(kv, "kv", 5)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with `qkv` of [batch, length, 3, heads, dim]."""
    q, k, v = _unpacked(qkv, "qkv", 5)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on tensors of [tokens, heads, dim], which the cumulative lengths divide.

    With a `block_table`, `k` and `v` are [pages, page_size, heads, dim]. `return_attn_probs` adds
    the log-sum-exp, [heads, tokens], and an empty tensor.
    """
    require_rank(3, q=q)
    require_rank(3 if block_table is None else 4, k=k, v=v)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens_q, cu_seqlens_k, block_table)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with `kv` of [tokens, 2, heads, dim]."""
    require_rank(3, q=q)
    k, v = _unpacked(kv, "kv", 4)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens_q, cu_seqlens_k)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with `qkv` of [tokens, 3, heads, dim]."""
    q, k, v = _unpacked(qkv, "qkv", 4)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _ragged(cu_seqlens, cu_seqlens)
    return _attend(q, k, v, options, dropout_p, return_attn_probs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches after `cache_seqlens` rows, and attends to the caches.

    The caches are [slots, capacity, heads, dim], or with a `block_table`, [pages, page_size, heads,
    dim]. The rotary tables apply to `q` and `k`. There are no gradients.
    """
    require_rank(4, q=q, k_cache=k_cache, v_cache=v_cache)
    options = _flash.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if (slopes := options["alibi_slopes"]) is not None and slopes.shape[:-1] not in ((), (len(q),)):
        raise ValueError(f"alibi_slopes has shape {list(slopes.shape)}, but the batch is {len(q)}")
    cache = Cache(
        k_cache, v_cache, len(q), cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    if k is not None or v is not None:
        require_rank(4, k=k, v=v)
        if cache_seqlens is None:
            raise ValueError("k and v are given, so cache_seqlens must say where they go")
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need new keys; pass k and v")
        tables = rotary_cos, rotary_sin, "interleaved" if rotary_interleaved else "halves"
        # Unless the mask gives the queries an order, all take the position of the first.
        are_ordered = causal or options["window"] is not None
        q = _rotated(q, cache.next_rows(q.shape[1] if are_ordered else 1), *tables)
        k = _rotated(k, cache.next_rows(k.shape[1]), *tables)
    if k is not None and v is not None:
        cache.append(k, v)
    out, lse, _ = cache.attend(q, options)
    return (out, lse) if return_softmax_lse else out


def _unpacked(x: Tensor, name: str, rank: int) -> tuple[Tensor, ...]:
    """The name has a letter for each part."""
    require_rank(rank, **{name: x})
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(x.shape)}; axis {rank - 3} must be {len(name)}")
    return x.unbind(-3)


def _ragged(q_starts: Tensor, kv_starts: Tensor, table: Tensor | None = None) -> Values:
    require_rank(1, cu_seqlens_q=q_starts, cu_seqlens_k=kv_starts)
    if len(q_starts) != len(kv_starts):
        raise ValueError(
            f"cu_seqlens_q has {len(q_starts)} entries, but cu_seqlens_k has {len(kv_starts)}"
        )
    return _flash.lists_of(q_starts, kv_starts, None, table)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Values, dropout: float, wants_all: bool
) -> Any:
    # A True that was meant for `causal` would otherwise drop every weight.
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_p is {dropout}; it must be at least 0 and less than 1")
    has_weights = wants_all and dropout > 0 and q.dim() == 4
    results = _flash.attend(q, k, v, options, dropout, with_probabilities=has_weights)
    return tuple(results) if wants_all else results.out


def _rotated(x: Tensor, positions: Tensor, cos: Any, sin: Any, pairing: str) -> Tensor:
    require_rank(2, rotary_cos=cos, rotary_sin=sin)
    if cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3] or (positions >= len(cos)).any():
        raise ValueError(
            f"rotary_cos and rotary_sin have the shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"both need a row for each position, and at most {x.shape[3] // 2} columns"
        )
    return turned(x, cos[positions, None].float(), sin[positions, None].float(), pairing)
