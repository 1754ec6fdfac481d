"""The results of attention_statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._arrays import empty, export, small_array


@dataclass(frozen=True, eq=False)
class Statistics:
    """Of each query's softmax weights p, in float32. A query that sees no key has zeros."""

    entropy: Any
    """[batch, heads, q_length]: the sum of -p log p, in nats."""
    distance: Any
    """[batch, heads, q_length]: the sum of p times the distance from the query to the key."""
    key_weights: Any
    """[batch, heads, q_length, count]: p at the keys that were asked for, or None."""


def prepare_statistics(
    like: Any, shape: Sequence[int], keys: Any
) -> tuple[Statistics, dict[str, Any]]:
    """Empty results for [batch, heads, q_length], and the fields that native code fills them by."""
    entropy, distance = (empty(like, shape, float32=True) for _ in range(2))
    fields = {"entropy": export(entropy[..., None]), "distance": export(distance[..., None])}
    if keys is None:
        return Statistics(entropy, distance, None), fields
    listed = small_array(keys, "keys", "int32", [shape[0], shape[2], None])
    weights = empty(like, (*shape, listed.shape[2]), float32=True)
    return Statistics(entropy, distance, weights), fields | {
        "keys": listed,
        "key_weights": export(weights),
    }
