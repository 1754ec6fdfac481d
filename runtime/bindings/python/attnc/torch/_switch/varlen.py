"""CPU kernels for the operators under PyTorch's varlen_attn, which has only CUDA's."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ..._kernels import STOCK
from ..._library import Values
from .. import _flash
from . import state
from .layouts import stored_like


def _options(
    q_starts: Tensor | None,
    kv_starts: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Values:
    """`num_splits` serves to make results independent of the batch, as attnc's always are."""
    if dropout:
        raise NotImplementedError("varlen_attn has no dropout; use attnc.torch.flash_attn for that")
    window = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    options = _flash.options_of(scale, causal, window, 0.0, alibi_slopes)
    lists = _flash.lists_of(q_starts, kv_starts, seqused_k, block_table)
    return options | lists | (state.options or {})


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor | None,
    kv_starts: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout: float,
    causal: bool,
    _return_debug_mask: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    if state.options is None:
        raise NotImplementedError("varlen_attn runs on the CPU only under attnc.torch.enable()")
    _register_backward()
    out, lse, _ = _flash.attend(q, k, v, _options(q_starts, kv_starts, dropout, causal, **keywords))
    state.count(state.TAKEN)
    out = stored_like(q, out) if out.shape == q.shape else out
    seed, unused = (torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, lse, seed, unused, q.new_empty(0)


def _forward_in_place(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **keywords)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(f"out must have the shape {list(result.shape)} and the query's type")
    out.copy_(result)
    return lse


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    q_starts: Tensor | None,
    kv_starts: Tensor | None,
    _max_q: int,
    _max_k: int,
    dropout: float,
    causal: bool,
    _seed: Tensor,
    _unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    def by_rows(x: Tensor) -> Tensor:
        return x[None] if q.dim() == 3 else x

    d_rows, queries, keys, values, rows = (
        _flash.heads_first(x.detach()) for x in (d_out, q, k, v, out)
    )
    d = STOCK.attention_backward(
        d_rows,
        queries,
        keys,
        values,
        rows,
        by_rows(lse.detach().masked_fill(lse == math.inf, -math.inf)),
        d_lse=None if grad_logsumexp is None else by_rows(grad_logsumexp),
        **_options(q_starts, kv_starts, dropout, causal, **keywords),
    )
    pairs = (q, d.q), (k, d.k), (v, d.v)
    return tuple(stored_like(x, _flash.rows_first(gradient, x)) for x, gradient in pairs)


@functools.cache
def _register_backward() -> torch.library.Library:
    """This kernel is never removed, since a backward pass may come after the switch is off."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_backward", _disable_dynamo(_backward), "CPU")
    return library


KERNELS: dict[str, Any] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_in_place,
}
