"""Run by test_head_layers.py: sharded results on two gloo ranks, against unsharded ones."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist

import attnc.torch
from support import error, normal, qkv


def check(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    qkv_weight, proj, bias, x = map(
        torch.from_numpy, (normal(96, 48) / 7, normal(48, 48) / 7, normal(48), normal(2, 30, 48))
    )
    # The middle group is split between the ranks.
    weights = attnc.LayerWeights(qkv_weight, proj, 6, kv_heads=3, proj_bias=bias)
    sharded = attnc.torch.ShardedLayer(weights, rotary="halves")
    assert len(sharded.own_heads) == 3
    assert error(sharded(x), weights.layer(rotary="halves")(x)) < 1e-5
    grouped = attnc.torch.ShardedLayer(weights, dist.group.WORLD, rotary="halves")
    assert torch.equal(copy.deepcopy(grouped)(x), sharded(x))
    dist.all_gather_object(pickled := [None, None], sharded)
    assert torch.equal(pickled[rank](x), sharded(x))
    with pytest.raises(ValueError, match=f"has the heads of rank {1 - rank}"):
        pickled[1 - rank](x)

    q, k, v = map(torch.from_numpy, qkv())
    options = {
        "causal": True,
        "window": (30, None),
        "sinks": [0, 1, 2, 3],
        "alibi_slopes": [0.1] * 4,
    }
    for cut in (40, 0):
        own = slice(cut, None) if rank else slice(cut)
        out = attnc.torch.attention_over_shards(q, k[:, :, own], v[:, :, own], **options)
        assert error(out, attnc.attention(q, k, v, **options)) < 1e-5
    dist.destroy_process_group()
    print(f"rank {rank} agrees")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check, (sys.argv[1],), 2, start_method="fork")
