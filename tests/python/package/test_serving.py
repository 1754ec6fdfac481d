"""The paged cache, blocks, latent attention, chosen keys and `out`, from Python."""

import copy

import numpy as np
import pytest
import torch

import attnc
from support import error, normal, positions, qkv, reference

KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])


def dequantised(packed, dtype):
    blocks = np.asarray(packed).reshape(*packed.shape[:-1], -1, 34 if dtype == "q8_0" else 18)
    scales, codes = blocks[..., :2].copy().view(np.float16), blocks[..., 2:]
    nibbles = np.concatenate([codes & 15, codes >> 4], -1) - 8.0
    integers = codes.view(np.int8) if dtype == "q8_0" else nibbles
    return (integers * scales.astype(np.float64)).reshape(*packed.shape[:-1], -1)


def chosen(shape, keys):
    """Lists of distinct keys and of -1, and the mask that says the same."""
    order = np.random.default_rng(0).random((*shape[:3], keys + 9)).argsort()[..., : shape[3]]
    indices = np.where(order < keys, order, -1)
    return indices, (indices[..., None] == np.arange(keys)).any(3)


@KINDS
@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize(("dtype", "size", "loss"), [("q8_0", 68, 6e-3), ("q4_0", 36, 0.1)])
def test_blocks_are_their_dequantised_values(kind, queries, dtype, size, loss):
    q, k, v = map(kind, qkv(queries=queries))
    packed = [attnc.quantize(x, dtype) for x in (k, v)]
    assert (type(packed[0]), packed[0].shape) == (type(k), (2, 2, 53, size))
    plain = [dequantised(x, dtype) for x in packed]
    assert error(plain[0], k) < loss
    assert error(attnc.attention(q, *packed, cache_dtype=dtype), reference(q, *plain)) < 1e-5
    narrow = attnc.attention(q, *packed, cache_dtype=dtype, arithmetic="i8")
    assert error(narrow, reference(q, *plain)) < 3e-2
    assert f"with {dtype} cache" in attnc.describe(q, *packed, cache_dtype=dtype)
    assert attnc.attention_weights(q, packed[0], cache_dtype=dtype).shape == (2, 4, queries, 53)


@pytest.mark.parametrize("shape", [(64,), (3, 32), (2, 1, 3, 2, 5, 96), (2, 0, 32)])
def test_quantize_takes_any_rank(shape):
    x = normal(*shape)
    rows = attnc.quantize(x.reshape(-1, shape[-1]), "q4_0")
    assert np.array_equal(attnc.quantize(x, "q4_0"), rows.reshape(*shape[:-1], rows.shape[-1]))
    codes, scales = attnc.quantize(x, "i8")
    assert np.all(abs(codes * scales[..., None] - x) <= 0.51 * scales[..., None])


def test_blocks_must_be_named_and_whole():
    q, k, _ = qkv()
    packed = attnc.quantize(k, "q8_0")
    with pytest.raises(TypeError, match="pass cache_dtype"):
        attnc.attention(q, packed, packed)
    with pytest.raises(ValueError, match="68 bytes, which are not whole q4_0 blocks"):
        attnc.attention(q, packed, packed, cache_dtype="q4_0")
    with pytest.raises(TypeError, match="must be uint8"):
        attnc.attention(q, k, k, cache_dtype="q8_0")
    with pytest.raises(ValueError, match="cache_dtype is 'q5_0'"):
        attnc.attention(q, packed, packed, cache_dtype="q5_0")
    with pytest.raises(ValueError, match="multiple of 32"):
        attnc.quantize(k[..., :48], "q8_0")


def test_latent_attention_with_speculative_tokens():
    q, latent = normal(1, 128, 3, 576), normal(1, 1, 70, 576)
    p, j = positions(3, 70)
    expected = reference(q, latent, latent[..., :512], visible=j <= p)
    assert error(attnc.attention(q, latent, latent[..., :512], causal=True), expected) < 1e-5
    cache = attnc.PagedCache(5, 16, 1, 576, value_dim=512, latent=True)
    cache.append(sequence := cache.create(), latent[0])
    assert error(cache.attention(q, [sequence], causal=True), expected) < 1e-5


@KINDS
@pytest.mark.parametrize("heads", [1, 2])
def test_indices_are_a_mask(kind, heads):
    q, k, v = map(kind, qkv())
    indices, mask = chosen((2, heads, 37, 30), 53)
    p, j = positions(37, 53)
    expected = reference(q, k, v, visible=mask.repeat(4 // heads, 1) & (j <= p))
    assert error(attnc.attention(q, k, v, indices=kind(indices), causal=True), expected) < 1e-5
    with pytest.raises(ValueError, match=r"it must be \[2, any, 37, any\]"):
        attnc.attention(q, k, v, indices=indices[:1])
    with pytest.raises(ValueError, match="repeated key"):
        attnc.attention(q, k, v, indices=np.ones_like(indices))
    with pytest.raises(ValueError, match="indices has 0 heads"):
        attnc.attention(q, k, v, indices=indices[:, :0, :, :0])
    assert not attnc.attention(q, k, v, indices=indices[..., :0]).any()


@KINDS
@pytest.mark.parametrize("options", [{}, {"softcap": 5}, {"q_starts": [2, 30]}])
def test_out_is_written_and_returned(kind, options):
    q, k, v = map(kind, qkv(batch=1))
    expected = attnc.attention(q, k, v, **options)
    for out in (
        kind(normal(1, 4, 37, 64)),
        kind(normal(1, 37, 4, 64)).swapaxes(1, 2),
        kind(normal(1, 4, 64, 37)).swapaxes(2, 3),
    ):
        assert attnc.attention(q, k, v, out=out, **options) is out
        assert np.array_equal(out, expected)


@KINDS
def test_out_may_overlap_the_inputs(kind):
    x = kind(normal(1, 2, 600, 64))
    expected = attnc.attention(x[:, :, :500], x, x)
    assert np.array_equal(attnc.attention(x[:, :, :500], x, x, out=x[:, :, 100:]), expected)


def test_a_bad_out_is_refused_and_left_alone():
    q, k, v = qkv()
    out = np.ones_like(q)
    for bad, failure, message in (
        (out[:, :, :5], ValueError, "out has shape"),
        (out.astype(np.float16), TypeError, "out has type float16"),
        (torch.from_numpy(out), TypeError, "out is a Tensor"),
        (np.broadcast_to(out, out.shape), ValueError, "read-only"),
    ):
        with pytest.raises(failure, match=message):
            attnc.attention(q, k, v, out=bad)
    with pytest.raises(ValueError, match="kv_lengths"):
        attnc.attention(q[:1], k[:1], v[:1], q_starts=[3, 5], kv_lengths=[99], out=out[:1])
    assert (out == 1).all()
    with pytest.raises(TypeError, match="unexpected keyword argument 'out'"):
        attnc.attention_weights(q, k, out=out)


@pytest.mark.parametrize("options", [{}, {"softcap": 5}])
def test_autograd_sees_out(options):
    q, k, v = map(torch.from_numpy, qkv())
    out, weight = torch.ones_like(q), torch.ones(64, requires_grad=True)
    loss = (out * weight).sum()
    attnc.attention(q, k, v, out=out, **options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    q.requires_grad_()
    through_out, plain = (
        torch.autograd.grad(attnc.attention(q, k, v, out=each, **options).square().sum(), q)[0]
        for each in (out, None)
    )
    assert torch.equal(through_out, plain)


def test_the_new_options_compile_into_one_graph():
    q, k, _ = map(torch.from_numpy, qkv())
    packed = attnc.quantize(k, "q4_0")
    indices = torch.from_numpy(chosen((2, 1, 37, 30), 53)[0])

    def attend(out):
        return attnc.attention(q, packed, packed, cache_dtype="q4_0", indices=indices, out=out) + 1

    outs = torch.zeros_like(q), torch.ones_like(q)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(outs[0]), attend(outs[1]))
    assert torch.equal(*outs)


def test_a_param_hides_a_new_keyword(tmp_path):
    (spec := tmp_path / "old.toml").write_text(
        'name = "old"\nhead_dim = 64\nmask = "k < out + indices + cache_dtype + sequences"\n'
        "[params]\nout = 0\nindices = 0\ncache_dtype = 0\nsequences = 0\n"
    )
    kernels = attnc.compile(spec)
    q, k, v = qkv()
    out = kernels.attention(q, k, v, out=1, indices=2, cache_dtype=4, sequences=8)
    assert error(out, reference(q, k[:, :, :15], v[:, :, :15])) < 1e-5
    layer = attnc.Layer(normal(192, 64) / 8, normal(64, 64) / 8, 1, kernels=kernels)
    assert np.array_equal(layer(normal(9, 64), sequences=3), layer(normal(9, 64), out=3))


@KINDS
def test_forks_share_a_prompt_and_go_their_own_ways(kind):
    q, k, v = map(kind, qkv(queries=1, keys=40))
    for x in (k, v):
        x[1, :, :35] = x[0, :, :35]
    cache = attnc.PagedCache(pages=8, page_size=16, kv_heads=2, head_dim=64)
    a = cache.create()
    cache.append(a, k[0, :, :35], v[0, :, :35])
    b = cache.fork(a)
    assert cache.free_pages == 5
    for row, sequence in enumerate((a, b)):
        cache.append(sequence, k[row, :, 35:], v[row, :, 35:])
    assert (cache.free_pages, cache.length(b)) == (4, 40)
    out, lse = cache.attention(q, [a, b], return_lse=True, softcap=9)
    assert all(
        map(np.array_equal, (out, lse), attnc.attention(q, k, v, return_lse=True, softcap=9))
    )

    cache.truncate(b, 20)
    cache.release(a)
    mixed = kind(normal(1, 4, 21, 64))
    out = cache.attention(mixed, [b, b], q_starts=[0, 20, 21], causal=True, out=mixed * 0)
    assert error(out[:, :, 20:], reference(mixed[:, :, 20:], k[:1, :, :20], v[:1, :, :20])) < 1e-5
    assert cache.free_pages == 6
    with pytest.raises(ValueError, match="it was released"):
        cache.attention(q, [a, b])
    with pytest.raises(ValueError, match="the cache is full"):
        cache.append(b, normal(2, 200, 64), normal(2, 200, 64))
    with pytest.raises(TypeError, match="kv_lengths is given"):
        cache.attention(q[:1], [b], kv_lengths=[3])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(cache)
    assert (cache.free_pages, cache.length(b)) == (6, 20)


@pytest.mark.parametrize("window", [10, (10, 0)])
def test_a_layer_slides_a_window_over_a_few_pages(window):
    unbounded, layer = (
        attnc.Layer(normal(192, 64) / 8, normal(64, 64) / 8, 2, rotary="halves", window=each)
        for each in (None, (10, None))
    )
    x = normal(2, 60, 64)
    cache = attnc.PagedCache(8, 4, 2, 32, window=window)
    sequences = cache.create(), cache.create()
    steps = [layer(x[:, i : i + 2], cache=cache, sequences=sequences) for i in range(0, 60, 2)]
    p, j = positions(60, 60)
    assert error(np.concatenate(steps, 1), unbounded(x, mask=p - j <= 10)) < 1e-5
    with pytest.raises(ValueError, match="sees every earlier key"):
        unbounded(x[:, :1], cache=cache, sequences=sequences)
    with pytest.raises(ValueError, match="the window has freed its first 48; the least is 58"):
        cache.truncate(sequences[0], 57)
    with pytest.raises(TypeError, match="go together"):
        layer(x, cache=cache)
    with pytest.raises(ValueError, match="1 sequences are listed, but x has 2"):
        layer(x, cache=cache, sequences=sequences[:1])


def test_a_key_past_a_paged_sequence_is_hidden_whatever_else_is_in_the_batch():
    cache = attnc.PagedCache(4, 16, 1, 32)
    sequence, k, q = cache.create(), normal(1, 10, 32), normal(1, 1, 1, 32)
    cache.append(sequence, k, k)
    out = cache.attention(q, [sequence], indices=[[[[0, 10**8, 1]]]])
    assert error(out, reference(q, k[None, :, :2], k[None, :, :2])) < 1e-5
    with pytest.raises(ValueError, match="q_starts has 1 entries, but it needs 2"):
        cache.attention(q, [sequence], q_starts=[0])


def test_out_must_be_on_the_device_of_q():
    q = torch.ones(1, 1, 1, 32)
    with pytest.raises(ValueError, match="out is on meta"):
        attnc.attention(q, q, q, out=q.to("meta"))


def test_a_tolerance_on_pages_keeps_its_bound():
    q, k, v = 4 * normal(1, 2, 1, 32), normal(2, 3000, 32), normal(2, 3000, 32)
    cache = attnc.PagedCache(pages=200, page_size=16, kv_heads=2, head_dim=32)
    cache.append(sequence := cache.create(), k, v)
    out = cache.attention(q, [sequence], tolerance=0.01)
    assert np.array_equal(out, attnc.attention(q, k[None], v[None], tolerance=0.01))
    assert 1e-5 < np.abs(out - cache.attention(q, [sequence])).max() <= 0.01 * np.abs(v).max()


@KINDS
def test_a_call_can_turn_its_layers_tolerance_off(kind):
    weights, x = kind(normal(96, 32)), kind(normal(1, 1201, 32))

    def step(own, **given):
        layer = attnc.Layer(weights, weights[:32], heads=1, tolerance=own)
        cache = layer.cache(batch=1, capacity=1201)
        layer(x[:, :-1] / 4, cache=cache)
        return layer(x[:, -1:] / 4, cache=cache, **given)

    assert np.array_equal(step(0.5, tolerance=0), step(None))
    assert not np.array_equal(step(0.5), step(None))


@KINDS
def test_a_tolerance_is_no_switch(kind):
    q = kind(normal(1, 1, 1, 8))
    with pytest.raises(TypeError, match="tolerance is True; it must be a number"):
        attnc.attention(q, q, q, tolerance=True)
