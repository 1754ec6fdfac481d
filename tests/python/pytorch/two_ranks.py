"""Run by test_head_layers.py: sharded results on two gloo ranks, against unsharded ones."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnc.torch
from support import error, normal, qkv


def check_the_switch():
    """DTensors against whole tensors, for each placement of the query and of the rest."""
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for kv_heads, mask_heads, own, others in [
        (4, 4, Shard(1), Shard(1)),
        (2, 1, Shard(1), Replicate()),
        (1, 4, Shard(1), Replicate()),
        (2, 4, Shard(0), Replicate()),
        (4, 4, Shard(2), Shard(2)),
        (4, 1, Replicate(), Shard(0)),
    ]:
        shapes = (2, 4, 6, 8), (2, kv_heads, 9, 8), (2, kv_heads, 9, 8), (1, mask_heads, 6, 9)
        whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
        placements = own, others, others, Replicate()
        parts = [
            distribute_tensor(x.detach(), mesh, [each]).requires_grad_()
            for x, each in zip(whole, placements, strict=True)
        ]
        with attnc.torch.enable() as calls:
            out = sdpa(*parts, enable_gqa=True)
            detached = [x.detach() for x in parts]
            with torch.inference_mode():
                assert torch.equal(sdpa(*detached, enable_gqa=True).to_local(), out.to_local())
        assert (calls.taken, calls.declined) == (2, {})
        assert out.placements == (Replicate() if own == Shard(2) else own,)
        expected = sdpa(*whole, enable_gqa=True)
        assert error(out.full_tensor(), expected) < 1e-5
        ours = torch.autograd.grad(out.full_tensor().sin().sum(), parts)
        theirs = torch.autograd.grad(expected.sin().sum(), whole)
        assert max(map(error, (x.full_tensor() for x in ours), theirs)) < 1e-5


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
    check_the_switch()
    dist.destroy_process_group()
    print(f"rank {rank} agrees")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check, (sys.argv[1],), 2, start_method="fork")
