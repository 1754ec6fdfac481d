"""FlashAttention's conventions, which its own package and PyTorch's varlen_attn share.

Tensors are [batch, length, heads, dim], or in a ragged batch [tokens, heads, dim]. As in attnc, the
last query lines up with the last key.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import STOCK
from .._library import Values
from .._options import window_sides
from ._operators import dropout_options, require_tensors


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    """[batch, heads, length], or [heads, tokens]. It is +inf for a row that sees no key."""
    probabilities: Tensor
    """If they were asked for, the weights, with those that dropout removed negated."""


def options_of(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None
) -> Values:
    require_tensors(alibi_slopes=slopes)
    if slopes is not None and slopes.dim() == 2 and (len(slopes) == 1 or slopes.stride(0) == 0):
        slopes = slopes[0]
    left, right = (max(side, -1) for side in window_sides(window))
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": None if left == right == -1 else (left, right),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": None if slopes is None else slopes.detach(),
    }


def lists_of(
    q_starts: Tensor | None, kv_starts: Tensor | None, lengths: Tensor | None, table: Tensor | None
) -> Values:
    """With a table of pages, the keys' starts give only their lengths."""
    if table is not None and kv_starts is not None:
        lengths, kv_starts = kv_starts.diff() if lengths is None else lengths, None
    return {
        "q_starts": q_starts,
        "kv_starts": kv_starts,
        "kv_lengths": lengths,
        "page_table": table,
    }


def require_rank(rank: int, **tensors: Tensor | None) -> None:
    require_tensors(**tensors)
    for name, x in tensors.items():
        if x is None or x.dim() != rank:
            given = "is None" if x is None else f"has shape {list(x.shape)}"
            raise ValueError(f"{name} {given}; it must have {rank} dimensions")


def heads_first(x: Tensor) -> Tensor:
    return (x[None] if x.dim() == 3 else x).transpose(1, 2)


def rows_first(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `heads_first(like)`."""
    return (x[0] if like.dim() == 3 else x).transpose(-3, -2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Values,
    dropout: float = 0.0,
    *,
    with_probabilities: bool = False,
) -> Results:
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v have the types {q.dtype}, {k.dtype} and {v.dtype}; give one")
    if options.get("page_table") is not None:
        k, v, options = _with_usable_pages(k, v, options)
    run = functools.partial(_attend_once, dropout=dropout, with_probabilities=with_probabilities)
    slopes = options["alibi_slopes"]
    if slopes is None or slopes.dim() != 2:
        out, lse, probabilities = run(q, k, v, options)
    else:
        parts = (run(*each) for each in _sequences(q, k, v, options))
        out, lse, probabilities = (
            functools.reduce(_overlaid, parts) if q.dim() == 3 else joined(parts)
        )
    return Results(out, lse.masked_fill(lse == -math.inf, math.inf), probabilities)


def joined(parts: Iterator[Results]) -> Results:
    """Joins dense batches."""
    return Results(*map(torch.cat, zip(*parts, strict=True)))


def _overlaid(a: Results, b: Results) -> Results:
    """Each is of a whole ragged batch, and is empty outside its own sequences."""
    return Results(a.out + b.out, a.lse.where(b.lse == -math.inf, b.lse), a.probabilities)


def _attend_once(
    q: Tensor, k: Tensor, v: Tensor, options: Values, *, dropout: float, with_probabilities: bool
) -> Results:
    queries, keys, values = map(heads_first, (q, k, v))
    dropping = options | dropout_options(dropout, q, k, v) if dropout else options
    out, lse = STOCK._attend(
        queries, keys, values, dropping | {"heads_inside": True}, {}, None, True
    )
    probabilities = q.new_empty(0)
    if with_probabilities:
        weights = functools.partial(STOCK.attention_weights, queries.detach(), keys.detach())
        probabilities = weights(**options)
        probabilities = probabilities.where(weights(**dropping) != 0, -probabilities)
    return Results(rows_first(out, q), lse[0] if q.dim() == 3 else lse, probabilities)


def _sequences(
    q: Tensor, k: Tensor, v: Tensor, options: Values
) -> Iterator[tuple[Tensor, Tensor, Tensor, Values]]:
    """Yields a call for each sequence, since one call has the same slopes for all."""
    slopes, starts = options["alibi_slopes"], options.get("q_starts")
    count = len(q) if starts is None else len(starts) - 1
    if len(slopes) != count:
        raise ValueError(f"alibi_slopes has {len(slopes)} rows, but there are {count} sequences")
    has_batch = q.dim() == 4, *[k.dim() == 4 and options.get("page_table") is None] * 2
    for b in range(count):
        own: dict[str, Any] = options | {"alibi_slopes": slopes[b]}
        for name, width in (
            ("q_starts", 2),
            ("kv_starts", 2),
            ("kv_lengths", 1),
            ("page_table", 1),
        ):
            if options.get(name) is not None:
                own[name] = options[name][b : b + width]
        queries, keys, values = (
            x[b : b + 1] if is_cut else x for x, is_cut in zip((q, k, v), has_batch, strict=True)
        )
        yield queries, keys, values, own


def _with_usable_pages(k: Tensor, v: Tensor, options: Values) -> tuple[Tensor, Tensor, Values]:
    """attnc's pages have a power of two of rows, so a page of 768 becomes three of 256."""
    rows, table = k.shape[1], options["page_table"]
    if (size := rows & -rows) == rows:
        return k, v, options
    parts = rows // size
    k, v = (x.reshape(-1, size, *x.shape[2:]) for x in (k, v))
    table = (table[..., None].long() * parts + torch.arange(parts, device=table.device)).flatten(1)
    return k, v, options | {"page_table": table}
