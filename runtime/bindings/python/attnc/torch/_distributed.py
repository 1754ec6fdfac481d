"""A layer sharded by heads, and attention over sharded keys, on torch.distributed."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels import STOCK
from .._layers.weights import LayerWeights
from .._partial import merge

_SHARDABLE = {"causal", "scale", "window", "softcap", "alibi_slopes", "sinks", "mask"}


class ShardedLayer:
    """Each rank runs an equal run of the heads, and one all-reduce sums their parts.

    Every rank passes the same weights and options, and keeps only its own share of the weights.
    """

    def __init__(self, weights: LayerWeights, group: Any = None, **options: Any) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        heads = weights.kept_heads
        if len(heads) < ranks:
            raise ValueError(f"there are {ranks} ranks, but the layer has only {len(heads)} heads")
        self.own_heads = heads[len(heads) * rank // ranks : len(heads) * (rank + 1) // ranks]
        own = weights.prune(head for head in heads if head not in self.own_heads)
        if rank > 0:
            own.proj_bias = None
        self.layer = own.layer(**options)
        """This rank's part. Its `cache` makes this rank's cache."""
        self._group = group
        self._place = rank, ranks

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedLayer":
        twin = memo[id(self)] = copy.copy(self)
        memo[id(self._group)] = self._group  # A process group cannot be copied.
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        """As a `Layer` is called, with the same `x` on every rank. Each gets the whole output."""
        place = dist.get_rank(self._group), dist.get_world_size(self._group)
        if place != self._place:
            raise ValueError(
                f"this is rank {place[0]} of {place[1]}, but the layer has the heads of rank "
                f"{self._place[0]} of {self._place[1]}; make it again from the whole weights"
            )
        y = self.layer(x, **options)
        dist.all_reduce(y, group=self._group)
        return y


def _gathered(x: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return parts


def attention_over_shards(
    q: Tensor, k: Tensor, v: Tensor, group: Any = None, **options: Any
) -> Tensor:
    """Attention over the keys of all ranks, joined in the order of the ranks.

    Every rank passes the same `q` and gets the whole output. `k`, `v` and `mask` are of its own
    keys, of which it may have any number. The other options are `causal`, `scale`, `window`,
    `softcap`, `alibi_slopes` and `sinks`.
    """
    if others := options.keys() - _SHARDABLE:
        raise TypeError(f"unexpected keyword argument {min(others)!r}")
    rank = dist.get_rank(group)
    if rank > 0:
        options["sinks"] = None
    lengths = torch.cat(_gathered(torch.tensor([k.shape[2]]), group))
    offset = int(lengths[rank:].sum()) - q.shape[2]
    out, lse = STOCK.attention(q, k, v, return_lse=True, q_offset=offset, **options)
    return merge(_gathered(out, group), _gathered(lse, group))[0]
