"""Nested tensors as ragged batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Attend = Callable[..., Tensor]
"""Takes dense queries, keys and values, and further options."""


def attend_nested(attend: Attend, query: Any, key: Any, value: Any) -> Tensor:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not getattr(x, "is_nested", False) or x.layout != query.layout:
            raise TypeError(f"{name} must be a nested tensor with the layout of the others")
        if x.size(0) != query.size(0):
            raise ValueError(f"{name} has {x.size(0)} sequences, but query has {query.size(0)}")
        if x.dim() < 3 or x.dim() != query.dim():
            raise ValueError(f"{name} has {x.dim()} dimensions; all need the same, and 3 or more")
    if query.layout != torch.jagged:
        parts = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
        return torch.nested.as_nested_tensor([attend(*each) for each in parts])
    if not query._ragged_idx == key._ragged_idx == value._ragged_idx < query.dim() - 1:
        raise ValueError("query, key and value must be ragged along one axis, and not the last")

    arrays = _without_gaps(query), key.values(), value.values()
    if query._ragged_idx < query.dim() - 2:  # A batch axis is ragged, so the lengths are even.
        _require_same_division("key", key, "query", query)
        _require_same_division("value", value, "query", query)
        return _nested_like(query, attend(*arrays))
    if query.dim() > 4:
        raise ValueError(f"query has {query.dim()} dimensions; a jagged one may have 3 or 4")
    _require_same_division("value", value, "key", key)
    out = attend(
        *arrays, q_starts=query.offsets(), kv_starts=key.offsets(), kv_lengths=key.lengths()
    )
    return _nested_like(query, out)


def _without_gaps(query: Any) -> Tensor:
    """Its values, with zeros between the sequences. A NaN there would reach the gradients."""
    values: Tensor = query.values()
    if (lengths := query.lengths()) is None:
        return values
    axis, starts = query._ragged_idx - 1, query.offsets()[:-1]
    rows = torch.arange(values.shape[axis], device=values.device)
    sequence = (torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)
    owned = rows < (starts + lengths)[sequence]
    return values.movedim(axis, -1).where(owned, 0).movedim(-1, axis)


def _require_same_division(name: str, x: Any, other_name: str, other: Any) -> None:
    """Tensors that share their offsets have equal sizes. Others' offsets must be read."""
    if x.size(x._ragged_idx) == other.size(other._ragged_idx):
        return
    lengths = (t.offsets().diff() if t.lengths() is None else t.lengths() for t in (x, other))
    same = (x.offsets() == other.offsets()).all() & torch.eq(*lengths).all()
    message = f"{name} must have the offsets and lengths of {other_name}"
    if torch.compiler.is_compiling() or x.is_meta:
        torch._assert_async(same, message)
    elif not same:
        raise ValueError(message)


def _nested_like(query: Any, values: Tensor) -> Tensor:
    """It shares the query's offsets, so the two can be added."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        query.offsets(),
        query.lengths(),
        jagged_dim=query._ragged_idx,
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
