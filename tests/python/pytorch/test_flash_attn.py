"""attnc.torch.flash_attn and PyTorch's varlen_attn, against FlashAttention's definitions in f64."""

import itertools
import math

import pytest
import torch

import attnc.torch
from attnc.torch import flash_attn as flash
from support import error

SLOPES = torch.tensor([0.5, 0.1, 0.0, 0.02])
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.4},
    {"window_size": (3, 1)},
    {"window_size": (2, 5), "causal": True},
    {"window_size": (-1, 0), "softcap": 2.0},
    {"alibi_slopes": SLOPES},
    {"alibi_slopes": SLOPES * torch.tensor([[1], [2], [3]]), "causal": True},
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scores_of(q, k, b, softmax_scale=None, causal=False, window_size=(-1, -1), **more):
    """Of sequence `b`, whose tensors are [length, heads, dim]."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("ihd,jhd->hij", q.double(), k.double())
    scores = scores * (softmax_scale or q.shape[2] ** -0.5)
    if cap := more.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if (slopes := more.get("alibi_slopes")) is not None:
        scores = scores - (slopes if slopes.dim() == 1 else slopes[b])[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    return scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)


def reference(queries, keys, values, **options):
    """Returns each sequence's output and log-sum-exp."""
    outs, lses = [], []
    for b, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        scores = scores_of(q, k, b, **options)
        terms = scores.exp()
        total = terms.sum(2, keepdim=True)
        wide = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
        outs.append(torch.einsum("hij,jhd->ihd", terms / total.where(total > 0, 1), wide))
        lses.append(total.log().where(total > 0, math.inf)[..., 0].detach())
    return outs, lses


def assert_same(results, expected, expected_lse, inputs=()):
    out, lse = results[:2]
    assert out.is_contiguous()
    assert error(out, expected) < 1e-5
    torch.testing.assert_close(lse.detach(), expected_lse.float(), atol=1e-5, rtol=1e-5)
    if inputs:
        d_out = torch.randn(out.shape)
        ours, theirs = (torch.autograd.grad(y.float(), inputs, d_out) for y in (out, expected))
        assert max(map(error, ours, theirs)) < 1e-5


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 21), (21, 9)])
def test_dense(options, queries, keys):
    q, kv = leaf(3, queries, 4, 16), leaf(3, keys, 2, 2, 16)
    results = flash.flash_attn_func(q, *kv.unbind(2), **options, return_attn_probs=True)
    assert torch.equal(flash.flash_attn_kvpacked_func(q, kv, **options), results[0])
    assert results[2].numel() == 0
    assert_same(results, *map(torch.stack, reference(q, *kv.unbind(2), **options)), [q, kv])


@pytest.mark.parametrize("options", OPTIONS)
def test_variable_lengths(options):
    rows, keys = [7, 1, 12], [3, 20, 12]
    q, kv = leaf(20, 4, 16), leaf(35, 2, 2, 16)
    lists = starts(rows), starts(keys), 12, 20
    results = flash.flash_attn_varlen_func(
        q, *kv.unbind(1), *lists, **options, return_attn_probs=True
    )
    assert torch.equal(flash.flash_attn_varlen_kvpacked_func(q, kv, *lists, **options), results[0])
    outs, lses = reference(q.split(rows), kv[:, 0].split(keys), kv[:, 1].split(keys), **options)
    assert_same(results, torch.cat(outs), torch.cat(lses, 1), [q, kv])


@pytest.mark.parametrize("options", OPTIONS[1::5])
def test_packed_queries(options):
    qkv = leaf(3, 6, 3, 4, 16)
    dense = flash.flash_attn_qkvpacked_func(qkv, **options, return_attn_probs=True)
    ragged = flash.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), starts([6] * 3), 6, **options
    )
    assert error(ragged, dense[0].flatten(0, 1)) < 1e-6
    assert_same(dense, *map(torch.stack, reference(*qkv.unbind(2), **options)), [qkv])


def test_the_probabilities_show_what_dropout_removed():
    q, k, v = (leaf(2, 30, 4, 16) for _ in range(3))
    out, lse, signed = flash.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    weights = torch.stack([scores_of(q[b], k[b], b).softmax(2) for b in range(2)])
    assert error(signed.abs(), weights) < 1e-5
    assert (signed < 0).float().mean() == pytest.approx(0.25, abs=0.02)
    expected = torch.einsum("bhij,bjhd->bihd", weights * (signed > 0) / 0.75, v.double())
    assert_same((out, lse), expected, torch.stack(reference(q, k, v)[1]), [q, k, v])


def rotated(x, positions, angles, interleaved):
    """Each pair of the first 8 components is a complex number."""
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    z = torch.complex(x[..., first], x[..., second]) * (1j * angles[positions, None]).exp()
    y = x.clone()
    y[..., first], y[..., second] = z.real, z.imag
    return y


TABLE = torch.tensor([[4, 1], [0, 5], [2, 3]], dtype=torch.int32)
PLACES = {
    "in order": {},
    "slots": {"cache_batch_idx": torch.tensor([3, 0, 2], dtype=torch.int32)},
    "padded": {"cache_leftpad": torch.tensor([2, 0, 10], dtype=torch.int32)},
    "paged": {"block_table": TABLE},
}


@pytest.mark.parametrize("options", OPTIONS[::2])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("interleaved", [None, False, True])
def test_the_cache_is_extended_in_place(options, place, interleaved):
    # Pages of 12 rows are not a power of two.
    caches = torch.randn(2, *((6, 12) if place == "paged" else (4, 24)), 2, 16)
    lengths, angles = torch.tensor([11, 0, 21], dtype=torch.int32), torch.randn(24, 4)
    q, k, v = torch.randn(3, 3, 4, 16), *torch.randn(2, 3, 3, 2, 16)
    slots = PLACES[place].get("cache_batch_idx", torch.arange(3))

    def sequences():
        return caches[:, TABLE].flatten(2, 3) if place == "paged" else caches[:, slots]

    expected, rotary, turned_q, turned_k = sequences(), {}, q, k
    positions = lengths[:, None] + torch.arange(3)
    if interleaved is not None:
        rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        rotary["rotary_interleaved"] = interleaved
        are_ordered = "causal" in options or "window_size" in options
        turned_q = rotated(q, positions if are_ordered else positions[:, :1], angles, interleaved)
        turned_k = rotated(k, positions, angles, interleaved)
    expected[:, torch.arange(3)[:, None], positions] = torch.stack([turned_k, v])

    keywords = options | rotary | PLACES[place] | {"return_softmax_lse": True}
    results = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, **keywords)
    torch.testing.assert_close(sequences(), expected)
    firsts = PLACES[place].get("cache_leftpad", [0] * 3)
    used = [[x[b, firsts[b] : lengths[b] + 3] for b in range(3)] for x in expected]
    assert_same(results, *map(torch.stack, reference(turned_q, *used, **options)))


@pytest.mark.parametrize("length", [None, 5])
def test_a_cache_without_new_keys(length):
    q, k, v = torch.randn(2, 1, 4, 16), *torch.randn(2, 2, 9, 2, 16)
    out = flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True)
    assert error(out, torch.stack(reference(q, k[:, :length], v[:, :length])[0])) < 1e-5


def test_variable_lengths_on_pages():
    q, k, v = torch.randn(9, 4, 16), *torch.randn(2, 6, 8, 2, 16)
    rows, keys = [2, 6, 1], [16, 7, 9]
    lists = starts(rows), starts(keys), 6, 16
    out = flash.flash_attn_varlen_func(q, k, v, *lists, causal=True, block_table=TABLE)
    used = [[x[TABLE[b]].flatten(0, 1)[:n] for b, n in enumerate(keys)] for x in (k, v)]
    assert error(out, torch.cat(reference(q.split(rows), *used, causal=True)[0])) < 1e-5


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"cache_seqlens": None}, "cache_seqlens must say where"),
        ({"cache_seqlens": 8}, "2 new keys do not fit after 8"),
        ({"cache_seqlens": torch.tensor([1, -1])}, "each must be from 0 to 9"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx is"),
        ({"block_table": torch.tensor([[0], [-1]])}, "names a page outside"),
        ({"rotary_cos": torch.ones(4, 8), "rotary_sin": torch.ones(4, 8)}, "for each position"),
        ({"rotary_cos": torch.ones(9, 8)}, "rotary_sin is None"),
        ({"v": None}, "v is None"),
        ({"alibi_slopes": torch.ones(3, 4), "cache_leftpad": torch.tensor([0, 1])}, "batch is 2"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(keywords, words):
    x, caches = torch.randn(2, 2, 4, 16), torch.zeros(2, 2, 9, 4, 16)
    with pytest.raises(ValueError, match=words):
        flash.flash_attn_with_kvcache(x, *caches, **{"k": x, "v": x, "cache_seqlens": 3} | keywords)
    assert not caches.any()


def test_plain_mistakes_are_refused_by_name():
    x = torch.randn(1, 6, 4, 16)
    with pytest.raises(ValueError, match="dropout_p is True"):
        flash.flash_attn_func(x, x, x, True)
    with pytest.raises(ValueError, match="cu_seqlens_q has 2 entries, but cu_seqlens_k has 3"):
        flash.flash_attn_varlen_func(x[0], x[0], x[0], starts([6]), starts([2, 4]), 6, 4)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_pytorchs_varlen_attn_trains_under_the_switch(window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    rows, keys = [7, 1, 12], [3, 20, 12]
    q, k, v = leaf(20, 4, 16), leaf(35, 2, 16), leaf(35, 2, 16)
    arguments = q, k, v, starts(rows), starts(keys), 12, 20
    options = {"window_size": window, "enable_gqa": True, "scale": 0.3}
    with attnc.torch.enable() as calls:
        results = varlen.varlen_attn(*arguments, **options, return_aux=varlen.AuxRequest(lse=True))
        with torch.no_grad():
            written = varlen.varlen_attn_out(torch.empty(20, 4, 16), *arguments, **options)
    assert calls.taken == 2
    assert torch.equal(written, results[0])
    parts = q.split(rows), k.split(keys), v.split(keys)
    outs, lses = reference(*parts, window_size=window, softmax_scale=0.3)
    assert_same(results, torch.cat(outs), torch.cat(lses, 1), [q, k, v])


def test_pytorchs_varlen_attn_on_pages():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    q, k, v = torch.randn(9, 2, 16), *torch.randn(2, 6, 8, 2, 16)
    rows, keys = [2, 6, 1], [16, 7, 9]
    lists = {"seqused_k": torch.tensor(keys, dtype=torch.int32), "block_table": TABLE}
    with attnc.torch.enable():
        out = varlen.varlen_attn(q, k, v, starts(rows), None, 6, 16, window_size=(-1, 0), **lists)
    used = [[x[TABLE[b]].flatten(0, 1)[:n] for b, n in enumerate(keys)] for x in (k, v)]
    assert error(out, torch.cat(reference(q.split(rows), *used, causal=True)[0])) < 1e-5
