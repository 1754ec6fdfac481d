"""Ragged batches, pages, int8, the merge, and the layer with a cache."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

import attnc
from support import error, normal, qkv, reference


def test_a_ragged_batch_is_its_sequences():
    q, k, v = qkv(batch=1)
    out = attnc.attention(q, k, v, causal=True, q_starts=[0, 1, 37], kv_starts=[0, 13, 53])
    for rows, keys in ((slice(0, 1), slice(0, 13)), (slice(1, 37), slice(13, 53))):
        alone = attnc.attention(q[:, :, rows], k[:, :, keys], v[:, :, keys], causal=True)
        assert np.array_equal(out[:, :, rows], alone)


def test_pages_are_their_contents():
    q, k, v = qkv(queries=1, keys=32)
    table = np.array([[5, 0, 7, 2], [1, 6, 3, 4]])
    pools = [np.empty((8, 2, 8, 64), np.float32) for _ in "kv"]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = x.reshape(2, 2, 4, 8, 64).swapaxes(1, 2)
    paged = attnc.attention(q, *pools, page_table=table, kv_lengths=[32, 19])
    assert np.array_equal(paged, attnc.attention(q, k, v, kv_lengths=[32, 19]))
    with pytest.raises(ValueError, match=r"page_table\[0\]\[2\] is 8"):
        attnc.attention(q, *pools, page_table=table + 1, kv_lengths=[32, 19])


def test_int8_is_its_dequantised_values():
    q, k, v = qkv(queries=1)
    k_scales, v_scales = (abs(x).max(-1) / 127 for x in (k, v))
    k8, v8 = (np.rint(x / s[..., None]).astype(np.int8) for x, s in ((k, k_scales), (v, v_scales)))
    out = attnc.attention(q, k8, v8, k_scales=k_scales, v_scales=v_scales)
    assert error(out, reference(q, k8 * k_scales[..., None], v8 * v_scales[..., None])) < 1e-5


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_merge(kind):
    q, k, v = map(kind, qkv())
    parts = [
        attnc.attention(q, k[:, :, s], v[:, :, s], return_lse=True)
        for s in (slice(9), slice(9, 53), slice(0))
    ]
    merged = attnc.merge(*zip(*parts, strict=True))
    for actual, expected in zip(merged, attnc.attention(q, k, v, return_lse=True), strict=True):
        assert error(actual, expected) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_layer_matches_llama(dtype, scaled):
    torch.manual_seed(0)
    rope = {"rope_type": "linear", "factor": 4.0} if scaled else {"rope_type": "default"}
    config = LlamaConfig(
        hidden_size=192,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=32,
        rope_parameters={**rope, "rope_theta": 500000.0},
        attn_implementation="sdpa",
    )
    llama = LlamaAttention(config, 0).to(dtype)
    rotary = LlamaRotaryEmbedding(config)
    angles = {"rotary_frequencies": rotary.inv_freq} if scaled else {"rotary_base": 500000}
    fused = torch.cat([llama.q_proj.weight, llama.k_proj.weight, llama.v_proj.weight])
    layer = attnc.Layer(
        fused, llama.o_proj.weight, 8, kv_heads=2, head_dim=32, rotary="halves", **angles
    )

    x = 3 * torch.randn(2, 40, 192)
    expected, _ = llama.float()(x, rotary(x, torch.arange(40)[None]), None)
    assert error(layer(x), expected) < 1e-5
    cache = layer.cache(2, 40)
    steps = [layer(x[:, :25], cache=cache), *(layer(x[:, [i]], cache=cache) for i in range(25, 40))]
    assert error(torch.cat(steps, 1), expected) < 1e-5
    with pytest.raises(ValueError, match="the cache is full"):
        layer(x[:, :1], cache=cache)


def test_prompts_of_different_lengths_share_a_cache():
    layer = attnc.Layer(normal(192, 64) / 8, normal(64, 64) / 8, 2, rotary="interleaved")
    a, b = normal(6, 64), normal(31, 64)
    cache = layer.cache(2, 32)
    layer(np.concatenate([a[:-1], b[:-1]]), starts=[0, 5, 35], cache=cache)
    assert cache.lengths == [5, 30]
    step = layer(np.stack([a[-1:], b[-1:]]), cache=cache)
    assert error(step, np.stack([layer(a)[-1:], layer(b)[-1:]])) < 1e-5
