"""The results of attention_statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._arrays import empty


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of each query's softmax weights p, in float32. A query that sees no key has zeros."""

    entropy: Any
    """[batch, heads, q_length]: the sum of -p log p, in nats."""
    distance: Any
    """[batch, heads, q_length]: the sum of p times the distance from the query to the key."""
    key_weights: Any
    """[batch, heads, q_length, count]: p at the keys that were asked for, or None."""


def zero_statistics(like: Any, shape: Sequence[int], count: int | None) -> Statistics:
    """For rows of [batch, heads, q_length]. Those outside a ragged batch stay at zero."""

    def zeros(*extents: int) -> Any:
        result = empty(like, extents, float32=True)
        result[...] = 0
        return result

    return Statistics(zeros(*shape), zeros(*shape), None if count is None else zeros(*shape, count))
