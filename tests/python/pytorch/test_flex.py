"""FlexAttention's programs, against PyTorch's eager version and an f64 reference."""

import functools
import inspect
import math
import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    or_masks,
)

import attnc
from attnc.torch import flex_attention, to_spec
from support import BUILD, error, qkv, run

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

BATCH, HEADS, TOKENS, SIDE = 2, 4, 324, 18
SEEDED = {"generator": torch.Generator().manual_seed(0)}
doc = torch.arange(TOKENS) // torch.tensor([[70], [110]])
prefix = torch.tensor([40, 290])
slopes = (2.0 ** -torch.arange(1.0, HEADS + 1)).requires_grad_()
bias = torch.randn(HEADS, 2 * TOKENS, **SEEDED).requires_grad_()
cap = torch.tensor(3.0, requires_grad=True)
buckets = torch.nn.Embedding.from_pretrained(torch.randn(32, HEADS, **SEEDED), freeze=False)
stamps = 2**40 + 10**9 * torch.arange(TOKENS)
seconds = 1.7e9 + 7 * torch.arange(TOKENS).double()
LEARNT = slopes, bias, cap, buckets.weight


def causal(b, h, q, k):
    return q >= k


def documents(b, h, q, k):
    return doc[b, q] == doc[b][k]


def dilated(b, h, q, k):
    return ((q - k).abs() <= 50) & ((q - k) % 3 == 0)


def neighbours(b, h, q, k):
    x, y = (each.clamp(2, SIDE - 3) for each in (q // SIDE, q % SIDE))
    return ((x - k // SIDE).abs() <= 2) & (torch.abs(y - k % SIDE) <= 2)


def t5(s, b, h, q, k):
    distance = (k - q).abs()
    far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).to(torch.long)
    bucket = (k > q).long() * 16 + torch.where(distance < 8, distance, far.clamp(max=15))
    return s + buckets.weight[bucket, h]


VARIANTS = {
    "window and ALiBi": (
        lambda s, b, h, q, k: s + slopes[h] * (k - q),
        and_masks(causal, lambda b, h, q, k: q - k < 100),
    ),
    "prefix LM and softcap": (
        lambda s, b, h, q, k: cap * torch.tanh(s / cap),
        or_masks(causal, lambda b, h, q, k: k < prefix[b]),
    ),
    "documents and a bias from the end": (
        lambda s, b, h, q, k: s + bias[h][q - k],
        and_masks(causal, documents),
    ),
    "neighbours or dilated, and T5": (t5, or_masks(neighbours, dilated)),
}


def tensors(queries=TOKENS, keys=TOKENS, gradients=False):
    arrays = qkv(BATCH, HEADS, 2, queries, keys, 16)
    return [torch.from_numpy(x).requires_grad_(gradients) for x in arrays]


def logits(q, k, score_mod=None, mask_mod=None):
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT / 4
    grid = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *grid)
    return scores.masked_fill(~mask_mod(*grid), -math.inf) if mask_mod else scores


def dense(q, k, v, score_mod=None, mask_mod=None):
    weights = torch._safe_softmax(logits(q, k, score_mod, mask_mod), -1)
    return weights @ v.double().repeat_interleave(2, 1)


def grid_documents(b, h, q, k):
    return (doc[b, q] == doc[b, k]) & (q >= k)


attend = functools.partial(flex_attention, enable_gqa=True)


def test_the_signature_is_pytorchs():
    own = list(inspect.signature(flex_attention).parameters.values())
    expected = inspect.signature(theirs.flex_attention).parameters.values()
    assert [(p.name, p.kind, p.default) for p in own[:-1]] == [
        (p.name, p.kind, p.default) for p in expected
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes(name):
    score_mod, mask_mod = VARIANTS[name]
    inputs = tensors(gradients=True)
    blocks = create_block_mask(mask_mod, BATCH, None, TOKENS, TOKENS, "cpu")
    out, aux = attend(*inputs, score_mod, blocks, return_aux=AuxRequest(lse=True))
    with torch.no_grad():
        plain = [x.detach() for x in inputs]
        eager = theirs.flex_attention(
            *plain, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
    assert error(out, eager[0]) < 2e-6
    assert error(aux.lse, eager[1].lse) < 1e-6
    assert aux.max_scores is None

    if "documents" in name:  # A grid of indices cannot take one axis at a time.
        score_mod, mask_mod = (lambda s, b, h, q, k: s + bias[h, q - k]), grid_documents
    d_out = torch.randn(out.shape, **SEEDED)
    wrt = [*inputs, *LEARNT]
    found = torch.autograd.grad(out, wrt, d_out, allow_unused=True)
    expected = torch.autograd.grad(
        dense(*inputs, score_mod, mask_mod), wrt, d_out.double(), allow_unused=True
    )
    assert sum(each is not None for each in found) == 4
    for actual, wanted in zip(found, expected, strict=True):
        assert actual is wanted is None or error(actual, wanted) < 2e-5


def test_values_that_change_are_seen_and_compile_nothing(monkeypatch):
    q, k, v = tensors(40, 90)
    state = {"offset": 50, "table": torch.zeros(90)}

    def score_mod(s, b, h, i, j):
        return s + state["table"][j]

    def mask_mod(b, h, i, j):
        return i + state["offset"] >= j

    attend(q, k, v, score_mod, mask_mod=mask_mod)
    monkeypatch.setattr(attnc._compile, "_generate", None)
    state |= {"offset": 3, "table": torch.randn(200, **SEEDED)}
    assert (
        error(attend(q, k, v, score_mod, mask_mod=mask_mod), dense(q, k, v, score_mod, mask_mod))
        < 2e-6
    )
    state["table"][:2] = -math.inf
    state["offset"] = 0
    out, lse = attend(q, k, v, score_mod, return_lse=True, mask_mod=mask_mod)
    assert error(out, dense(q, k, v, score_mod, mask_mod)) < 2e-6
    assert not out[:, :, :2].any()
    assert (lse[:, :, :2] == -math.inf).all()

    state["table"] = torch.zeros(89)
    with pytest.raises(IndexError, match="index 89 is out of bounds"):
        attend(q, k, v, score_mod, mask_mod=mask_mod)


def test_a_new_process_compiles_nothing():
    q, k, v = tensors(8, 8)
    attend(q, k, v, mask_mod=causal)
    program = """import attnc, torch
attnc._compile._generate = None
attnc.torch.flex_attention(*torch.ones(3, 1, 1, 5, 16), mask_mod=lambda b, h, q, k: q >= k)"""
    run(sys.executable, "-c", program, env={"PYTHONPATH": str(BUILD / "python")})


def test_blocks_that_were_listed_by_hand_count():
    q, k, v = tensors(128, 128)
    counts, indices = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    blocks = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64, mask_mod=causal)
    expected = dense(q, k, v, None, lambda b, h, i, j: (i >= j) & (i // 64 == j // 64))
    assert error(attend(q, k, v, None, blocks), expected) < 2e-6


def test_blocks_count_wherever_they_differ_from_the_mask():
    q, k, v = tensors(128, 128)
    seen = torch.zeros(128, 128, dtype=torch.bool)
    seen[:, :64] = True
    blocks = create_block_mask(
        lambda b, h, i, j: seen[i, j], None, None, 128, 128, "cpu", BLOCK_SIZE=64
    )
    expected = dense(q, k, v, None, blocks.mask_mod)
    for _ in range(2):
        assert error(attend(q, k, v, None, blocks), expected) < 2e-6
        seen[21, 77], seen[22, 5] = True, False


def test_an_index_may_be_out_of_range_only_where_it_is_hidden():
    near, state = torch.randn(10, **SEEDED), {"span": 10}

    def call(q, k, v):
        return attend(
            q,
            k,
            v,
            lambda s, b, h, i, j: s + near[(i - j).abs()],
            mask_mod=lambda b, h, i, j: (i - j).abs() < state["span"],
        )

    inputs = tensors(40, 40)
    expected = dense(
        *inputs,
        lambda s, b, h, i, j: s + near[(i - j).abs().clamp(max=9)],
        lambda b, h, i, j: (i - j).abs() < 10,
    )
    for f in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        state["span"] = 10
        assert error(f(*inputs), expected) < 2e-6
        state["span"] = 11
        with pytest.raises(IndexError, match="out of bounds"):
            f(*inputs)


def test_a_broadcast_capture_is_not_spelled_out():
    q, k, v = tensors(30, 40)
    padding = (torch.rand(BATCH, 1, 1, 40, **SEEDED) < 0.8).expand(BATCH, 2**20, 2**20, 40)

    def mask_mod(b, h, i, j):
        return padding[b, h, i - 1, j]

    assert error(attend(q, k, v, mask_mod=mask_mod), dense(q, k, v, None, mask_mod)) < 2e-6


def test_pytorch_computes_what_the_kernel_cannot():
    small = torch.randint(-128, 128, (40,), **SEEDED).char()
    halves = torch.randn(40, **SEEDED).bfloat16()
    learnt = torch.randn(40, dtype=torch.float64, **SEEDED).requires_grad_()

    def score_mod(s, b, h, q, k):
        assert isinstance(s, torch.Tensor)
        assert (q.dtype, q.device) == (torch.int64, torch.device("cpu"))
        s = s + small[k] / 128 + halves[q] * halves[k]
        s += (learnt[k] * h).atan() + (learnt[h] ** 2 + (q - k).abs()).lgamma().sin()
        return s + (stamps[k] * 1000003 >> 20) % 5

    def mask_mod(b, h, q, k):
        near = ((seconds[q] - seconds[k]).abs() <= 60) & (q < 2**40)
        return near ^ ((q - k).abs() % 0.2 < 0.1) ^ ((q + k) // 0.3 % 2 == 0)

    inputs = tensors(30, 40)
    outs = [f(*inputs, score_mod, mask_mod=mask_mod) for f in (attend, dense)]
    assert error(*outs) < 2e-6
    assert error(*(torch.autograd.grad(out.square().sum(), learnt)[0] for out in outs)) < 1e-5


def test_a_lookup_inside_a_lookup_becomes_a_table(monkeypatch):
    starts, specs = torch.tensor([0, 70, 140, 210, 280]), []

    def compiled(text, cuda):
        specs.append(text)
        return attnc.compile(text=text, cuda=cuda)

    def packed(b, h, q, k):
        return (k >= starts[doc[b, q]]) & (k <= q)

    monkeypatch.setattr("attnc.torch._flex.program.compile_spec", compiled)
    inputs = tensors()
    assert error(attend(*inputs, mask_mod=packed), dense(*inputs, None, packed)) < 2e-6
    assert [re.findall(r"p\d+(?=\[)", text) for text in specs] == [["p2"]]


def test_a_large_table_of_all_pairs_is_refused():
    x, times = torch.zeros(1, 1, 2**14, 16), torch.arange(2**14).double()
    with pytest.raises(NotImplementedError, match=r"float64.*268435456 elements"):
        attend(x, x, x, mask_mod=lambda b, h, q, k: times[q] >= times[k])


@pytest.mark.parametrize(
    "combine", [lambda s, dot: (s + 0.5 * dot).tanh(), lambda s, dot: s * dot.sigmoid()]
)
def test_long_dot_products(combine):
    a = (torch.randn(BATCH, 30, 128, **SEEDED) / 4).requires_grad_()
    c = (torch.randn(HEADS, 40, 128, **SEEDED) / 4).requires_grad_()
    inputs = tensors(30, 40, gradients=True)
    out = attend(*inputs, lambda s, b, h, q, k: combine(s, torch.dot(a[b, q], c[h, k])))
    expected = dense(*inputs, lambda s, b, h, q, k: combine(s, (a[b, q] * c[h, k]).sum(-1)))
    assert error(out, expected) < 2e-6
    found = (torch.autograd.grad(x.square().sum(), [a, c, *inputs]) for x in (out, expected))
    assert max(map(error, *found)) < 1e-5


def test_the_largest_scores():
    q, k, v = tensors(30, 50)
    _, aux = attend(q, k, v, return_aux=AuxRequest(max_scores=True), mask_mod=causal)
    assert error(aux.max_scores, logits(q, k, None, causal).amax(-1)) < 1e-6
    lowest = torch.finfo(torch.float32).min
    _, aux = attend(
        q, k, v, lambda s, *_: torch.full_like(s, lowest), return_aux=AuxRequest(max_scores=True)
    )
    assert (aux.max_scores / lowest - 1).abs().max() < 1e-6


def test_gradients_at_ties_and_digits_near_zero():
    gates = torch.zeros(6, 50, requires_grad=True)
    tiny = torch.linspace(-20, -2, 50)

    def score_mod(s, b, h, q, k):
        z = [gates[n, k] for n in range(6)]
        ties = (
            F.logsigmoid(z[0])
            + z[1].clamp(min=0)
            + z[2].clamp(-1, 0)
            + z[3].maximum(z[4])
            + z[5].relu()
        )
        small = tiny[k].exp()
        return s + ties + (F.softplus(tiny[k]) / small.expm1() * small.sinh() / small).log10()

    inputs = tensors(30, 50)
    outs = [f(*inputs, score_mod) for f in (attend, dense)]
    assert error(*outs) < 2e-6
    assert error(*(torch.autograd.grad(out.square().sum(), gates)[0] for out in outs)) < 1e-5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.gelu(x) + F.gelu(-x, approximate="tanh") + F.softplus(x, 2, 3) + F.elu(x),
        lambda x: x.erf() + x.erfc() / 3 + F.logsigmoid(x) + x.expm1().log1p() + x.sinh(),
        lambda x: x.clamp(-1, 0) + x.clamp(min=x * 0 + 1) + x.maximum(-x) + F.relu6(x * 2),
        lambda x: F.hardswish(x) + F.hardsigmoid(x) + F.softshrink(x) + F.leaky_relu(x) + x.relu(),
    ],
)
def test_functions_of_the_score_and_their_gradients_at_corners(function):
    points = torch.tensor([-4, -3, -1.2, -1, -0.5, -0.01, 0, 0.3, 0.5, 1, 1.5, 3])
    x = points.clone().requires_grad_()
    zeros = torch.zeros(1, 1, len(x), 16)
    # With one key, the log-sum-exp is the score.
    _, found = attend(
        zeros,
        *[zeros[:, :, :1]] * 2,
        lambda s, b, h, q, k: function(s + x[q]),
        return_lse=True,
    )
    results = found.flatten(), function(x)
    torch.testing.assert_close(*results, rtol=2e-6, atol=1e-6)
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in results]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


def test_gradients_of_tied_extremes_and_of_zero_to_the_zero():
    places = torch.randint(2, (40, 3), **SEEDED).float().requires_grad_()
    power = torch.tensor([0.0, 0.5, 1.0, 2.0], requires_grad=True)

    def score_mod(s, b, h, q, k):
        return s + (places[q] - places[k] * 2).amax(-1) - (q * k / 900) ** power[h]

    inputs = tensors(30, 40)
    outs = [f(*inputs, score_mod) for f in (attend, dense)]
    assert error(*outs) < 2e-6
    found = (torch.autograd.grad(out.square().sum(), [places, power]) for out in outs)
    assert max(map(error, *found)) < 1e-5


def test_a_traced_value_knows_its_shape():
    assert "+ 324]" in to_spec(
        "x", 16, lambda s, b, h, q, k: s + bias[h][q + bias[h].shape[0] // 2]
    )


def test_torch_compile_takes_it_whole():
    inputs = tensors(gradients=True)
    score_mod, mask_mod = VARIANTS["window and ALiBi"]
    blocks = create_block_mask(mask_mod, None, None, TOKENS, TOKENS, "cpu")
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    outs = [f(*inputs, score_mod, blocks, enable_gqa=True) for f in (compiled, flex_attention)]
    assert error(*outs) < 1e-6
    assert error(*(torch.autograd.grad(out.square().sum(), slopes)[0] for out in outs)) < 1e-5


def test_torch_compile_with_sizes_that_become_dynamic():
    size, places = torch.tensor(41), torch.randint(9, (130, 2), **SEEDED)

    def mask_for(last, span):
        def mask_mod(b, h, i, j):
            x, y = places[j].unbind(-1)
            seen = abs(i - j) < span
            seen |= (j == last) | (x + y == i)
            return seen & ((i / size).floor() == (j / size).floor())

        return mask_mod

    def call(q, k, v, span):
        return attend(q, k, v, mask_mod=mask_for(k.shape[2] - 1, span))

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for length, span in ((90, 5), (130, 9)):
        inputs = tensors(length, length)
        expected = dense(*inputs, None, mask_for(length - 1, span))
        assert error(compiled(*inputs, span), expected) < 2e-6


def test_a_graph_break_inside_a_function():
    def mask_mod(b, h, i, j):
        visible = i >= j
        print(end="")
        return visible

    inputs = tensors(30, 30)
    out = torch.compile(attend, backend="aot_eager")(*inputs, mask_mod=mask_mod)
    assert error(out, dense(*inputs, None, causal)) < 2e-6


def test_torch_compile_with_symbolic_constants():
    def chunked(q, k, v, size, limit):
        return attend(
            q,
            k,
            v,
            lambda s, *_: s.clamp(-limit, limit),
            mask_mod=lambda b, h, i, j: i // size == j // size,
        )

    compiled = torch.compile(chunked, fullgraph=True, dynamic=True, backend="aot_eager")
    for arguments in ((*tensors(30, 30), 5, 0.5), (*tensors(40, 40), 7, 1.5)):
        assert error(compiled(*arguments), chunked(*arguments)) < 1e-6


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, d: d)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"score_mod": lambda s, *_: torch.lgamma(s)}, NotImplementedError, "'lgamma'"),
        ({"score_mod": lambda s, *_: s.detach()}, NotImplementedError, "'detach'"),
        ({"score_mod": lambda s, *_: s if s > 0 else -s}, NotImplementedError, "torch.where"),
        ({"score_mod": lambda s, *_: math.exp(s)}, NotImplementedError, "float"),
        ({"score_mod": lambda s, *_: Rounded.apply(s)}, NotImplementedError, "autograd.Function"),
        ({"score_mod": lambda s, *_: s + slopes}, ValueError, "one value"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "boolean"),
        ({"mask_mod": lambda b, h, q, k: q * 2**30 > k}, OverflowError, "32 bits"),
        ({"mask_mod": lambda b, h, q, k: q * k * 2**27 > 5}, OverflowError, "32 bits"),
        ({"mask_mod": lambda b, h, q, k: 1 << (q + k) * 5 > 9}, OverflowError, "32 bits"),
        ({"mask_mod": lambda b, h, q, k: stamps[q] >= stamps[k]}, OverflowError, "32 bits"),
        ({"mask_mod": lambda b, h, q, k: q // k > 1}, ZeroDivisionError, "by zero"),
        ({"score_mod": lambda s, b, h, q, k: s + seconds[k]}, OverflowError, "float64"),
        ({"score_mod": lambda s, b, h, q, k: s + slopes[q - k]}, IndexError, "out of bounds"),
        ({"score_mod": lambda s, b, h, q, k: s + buckets(q - k - b)[h]}, IndexError, "out of"),
        ({"score_mod": lambda s, *_: s + (s * 1e12).long() % 7}, OverflowError, "32 bits"),
        ({"score_mod": lambda s, *_: F.relu(s, inplace=True)}, NotImplementedError, "in place"),
        ({"kernel_options": {"BLOCK_X": 64}}, ValueError, "BLOCK_X"),
        ({"block_mask": causal}, TypeError, "mask_mod"),
        ({"enable_gqa": False}, ValueError, "enable_gqa"),
    ],
)
def test_refusals(options, kind, message):
    with pytest.raises(kind, match=message):
        attend(*tensors(8, 8), **options)


def test_torch_compile_does_not_hide_a_gradient_of_its_own():
    compiled = torch.compile(attend, backend="aot_eager")
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        compiled(*tensors(8, 8, gradients=True), lambda s, *_: Rounded.apply(s))


def test_a_spec_is_readable_and_means_the_same():
    size = torch.tensor(30)

    def score_mod(s, b, h, q, k):
        return torch.where(q - k < size, s + (-slopes)[h] * (q - k) * torch.tensor(0.5), -math.inf)

    text = to_spec("local", 16, score_mod, grid_documents)
    assert (
        text
        == """name = "local"
head_dim = 16
dtype = "f32"
minus_inf_hides = true
score = "s + -slopes[h] * t1 * 0.5"
mask = "doc[b][row] == doc[b][k] && row >= k && t1 < size_"

[let]
t1 = "row - k"

[params]
size_ = 30
slopes = "f32[]"
doc = "i32[][]"
"""
    )
    q, k, v = tensors(200)
    out = attnc.compile(text=text).attention(q, k, v, slopes=slopes.detach(), doc=doc)
    assert error(out, dense(q, k, v, score_mod, grid_documents)) < 2e-6
    with pytest.raises(ValueError, match="<text>:1:1"):
        attnc.compile(text="")


def test_a_spec_may_have_a_long_dot_product():
    a, c = torch.zeros(2, BATCH, HEADS, 8, 128)
    assert "c[b][h][k][127]" in to_spec("x", 16, lambda s, b, h, q, k: s + a[b, h, q] @ c[b, h, k])


def test_a_spec_has_names_and_integers_that_the_compiler_takes():
    friend, row, unix = torch.zeros(3, 8)
    text = to_spec("x", 16, lambda s, b, h, q, k: s + friend[k] + row[q] + unix[k])
    assert 'score = "s + friend_[k] + row_[row] + unix_[k]"' in text
    with pytest.raises(OverflowError, match="32 bits"):
        to_spec("x", 16, mask_mod=lambda b, h, q, k: stamps[q] % 7 == k)
    with pytest.raises(NotImplementedError, match="float64"):
        to_spec("x", 16, mask_mod=lambda b, h, q, k: seconds[q] > seconds[k])


class RandomFunction:
    """Python's text for a function of s, b, h, q, k and the length n. Conditions are exact."""

    INTEGERS = """{i} + {i}; {i} - {i}; {i} * 3; -{i}; abs({i}); {i} // 7; {i} // -3; {i} % 5
    {i} % -4; {i} // (k + 1); {i} & {i}; {i} | 9; {i} ^ {i}; ~{i}; {i} << h; {i} >> 2; 2 ** h
    ({i} % 9) ** 2; torch.fmod({i}, 6); torch.div({i}, -5, rounding_mode='trunc')
    torch.minimum({i}, {i}); {i}.clamp(-4, 11); {i}.clamp(min=q); torch.where({c}, {i}, 4)
    {c}.long(); {i}.sign(); ({i} / 4).int(); ({i} / 2).round().long(); ({i} / 8).ceil().long()
    ints[{i} % 20 - 10]; {i}.to(torch.int8).long(); (points[q] - points[k]).abs().sum(-1)
    points[k].amax(-1) + points[q].min(-1).values; (small[k % 10] + 200).long()
    torch.log2({i}.abs() + 1.0).long(); {i} % n; n - {i}; {i}.clamp(max=n - 9)
    wide[q] * 1000003 % 11; (wide[k] >> 37) - 5"""
    CONDITIONS = """{i} < {i}; {i} >= 3; {i} == {i}; {i} != {i}; {i} > 2.5; {c} & {c}; {c} | {c}
    {c} ^ {c}; ~{c}; torch.logical_or({c}, {i}); {i}.bool(); flags[b, h, q, k]
    (points[q] == points[k]).all(-1); {i} == n - 1; n - 2 != {i}; times[q] - times[k] < 0.5
    (q / size).floor() == (k / size).floor()"""
    REALS = """{r} + {r}; {r} - 0.5; 2 - {r}; {r} * {r}.tanh(); {r} / 3
    1 / (1 + {r}.square()); {r}.sigmoid(); torch.sin({r}); ({i} * 100.0).cos()
    {r}.clamp(-1, 1).exp(); {r}.abs().log1p(); ({r}.abs() + 1).rsqrt(); ({r}.abs() + 1) ** -0.7
    {r}.cos() ** 3; 1.5 ** {r}.sin(); torch.relu({r}); torch.maximum({r}, {r})
    torch.nn.functional.softplus({r}); torch.nn.functional.silu({r}); {r}.masked_fill({c}, 1)
    {r} * {c}; torch.where({c}, {r}, {r}); {i} / 50; ({i} / 4) % 1.5; reals[h, -1, k]
    reals[h, b, q].to(s.dtype); (times[k] - times[q]).float(); {r} / n; {r}.erf()"""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def text(self, kind, depth):
        rules, leaves = {
            "i": (self.INTEGERS, "qkqkbh"),
            "c": (self.CONDITIONS, ["(q > k)"]),
            "r": (self.REALS, "s"),
        }[kind]
        if depth == 0:
            return self.random.choice(leaves)
        text = self.random.choice(rules.replace("\n", ";").split(";")).strip()
        while "{" in text:
            before, _, after = text.partition("{")
            text = before + self.text(after[0], depth - 1) + after[2:]
        return f"({text})"


def random_captures(queries, keys):
    seeded = {"generator": torch.Generator().manual_seed(keys)}
    return {
        "ints": torch.randint(-50, 50, (10,), **seeded),
        "small": torch.randint(256, (10,), dtype=torch.uint8, **seeded),
        "size": torch.tensor(7),
        "points": torch.randint(3, (keys, 2), **seeded),
        "wide": torch.randint(2**41, (keys,), **seeded),
        "times": 1.7e9 + torch.rand(keys, dtype=torch.float64, **seeded),
        "flags": torch.rand(BATCH, HEADS, queries, keys, **seeded) < 0.5,
        "reals": torch.randn(HEADS, BATCH, keys, **seeded),
    }


class RandomAttention(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        make = RandomFunction(seed).text
        terms = [make("r", 3) for _ in range(5)] + [f"{make('i', 2)} % 7 / 4" for _ in range(8)]
        score, mask = " + ".join(terms), " ^ ".join(make("c", 3) for _ in range(4))
        self.text = f"(lambda s, b, h, q, k: {score}), (lambda b, h, q, k: {mask})"
        self.functions = eval(f"lambda n, {', '.join(random_captures(1, 1))}: ({self.text})")

    def forward(self, q, k, v, captures):
        score_mod, mask_mod = self.functions(k.shape[2], **captures)
        return flex_attention(q, k, v, score_mod, enable_gqa=True, mask_mod=mask_mod)


def exported(module, *inputs):
    shapes = torch.export.AdditionalInputs()
    for each in inputs:
        shapes.add(each)
    return torch.export.export(module, inputs[0], dynamic_shapes=shapes).module()


@pytest.mark.parametrize(
    ("seed", "how"), list(enumerate(["eager"] * 4 + ["compiled"] * 2 + ["exported"]))
)
def test_random_functions_agree_with_pytorch(seed, how):
    module = call = RandomAttention(seed)
    inputs = [(*tensors(*sizes), random_captures(*sizes)) for sizes in ((30, 40), (33, 47))]
    if how == "compiled":
        torch.compiler.reset()
        call = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    elif how == "exported":
        call = exported(module, *inputs)
    for stance, (q, k, v, captures) in zip(("default", "fail_on_recompile"), inputs, strict=True):
        expected = dense(q, k, v, *module.functions(k.shape[2], **captures))
        with torch.compiler.set_stance(stance):
            assert error(call(q, k, v, captures), expected) < 1e-5, module.text
