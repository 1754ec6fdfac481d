"""Attention that is spelt out in products, masks and a softmax."""

import sys

import numpy as np
import onnx
import pytest

import attnc.onnxruntime
from graphs import LOWEST, MICROSOFT, Builder, assert_same, check, check_left, ours, padding, theirs
from support import ROOT, error, normal, reference, run


def attend(g, q, k, v, adjust=lambda scores: scores):
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
    return g.MatMul(g.Softmax(adjust(scores), axis=-1), v)


def heads(g, batch=3, queries=37, keys=150, dim=16, size=1):
    shapes = {"q": queries, "k": keys, "v": keys}
    return [
        g.input(name, normal(batch, 2, length, dim, seed=ord(name)) * (1 if name == "v" else size))
        for name, length in shapes.items()
    ]


def layer(g, x, adjust=lambda scores: scores, context=None, split=(0, 0, 2, 16), size=1):
    def project(source, seed, size=1):
        return g.Add(
            g.MatMul(source, normal(32, 32, seed=seed) * (size / 6)), normal(32, seed=seed)
        )

    sources = [x, context or x, context or x]
    qkv = [
        g.Transpose(
            g.Reshape(project(source, seed, size if seed < 2 else 1), split), perm=[0, 2, 1, 3]
        )
        for seed, source in enumerate(sources)
    ]
    return project(
        g.Reshape(g.Transpose(attend(g, *qkv, adjust), perm=[0, 2, 1, 3]), [0, 0, 32]), 3
    )


def visible(kind, queries, keys):
    i, j = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    right = padding([keys, keys // 2, 0], keys)[:, None, None]
    left = padding([keys, keys // 2, 3], keys, left=True)[:, None, None]
    return {
        "right": right,
        "left": left,
        "written out": right & (i >= 0),
        "causal": j <= i,
        "causal and right": (j <= i) & padding([keys, keys // 2, 1], keys)[:, None, None],
        "causal and left": (j <= i) & left,
        "window": (abs(i - j) <= 9) & right,
        "documents": i // 20 == j // 20,
        "by head": normal(1, 2, queries, keys) > 1,
        "one column": (i % 3 > 0),
    }[kind]


MASKS = [
    "right", "left", "written out", "causal", "causal and right", "causal and left", "window",
    "documents", "by head", "one column",
]  # fmt: skip


def additive(kind, queries, keys, fill):
    return np.where(visible(kind, queries, keys), 0, fill).astype(np.float32)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("fill", [LOWEST, -1e9, -10000.0, -5.0])
@pytest.mark.parametrize("whole", [False, True])
def test_a_finite_mask_keeps_its_meaning(kind, fill, whole):
    g = Builder()
    mask = g.input("mask", additive(kind, 150 if whole else 37, 150, fill))
    if whole:
        y = layer(g, g.input("x", normal(3, 150, 32)), lambda s: g.Add(s, mask))
    else:
        y = attend(g, *heads(g), lambda s: g.Add(mask, s))
    # A score that is added to -10,000 keeps only three decimal places.
    check(g.model(y), g.feeds, layers=int(whole), tolerance=1e-3 if fill == -10000 else 2e-5)


@pytest.mark.parametrize("kind", ["right", "causal", "documents"])
def test_a_mask_equals_the_reference(kind):
    g = Builder()
    mask = additive(kind, 37, 150, LOWEST)
    model = g.model(attend(g, *heads(g), lambda s: g.Add(s, mask)))
    q, k, v = g.feeds.values()
    assert error(ours(model, g.feeds)[0], reference(q, k, v, adjust=lambda s: s + mask)) < 1e-6


@pytest.mark.parametrize("whole", [False, True])
def test_scores_that_outweigh_a_mask_of_minus_10000_are_seen(whole):
    results = []
    for fill in (-10000, LOWEST):
        g = Builder()
        mask = g.input("mask", np.where(np.arange(40) < 5, 0, fill).astype(np.float32))
        if whole:
            y = layer(
                g, g.input("x", normal(1, 40, 32)), lambda s, g=g, m=mask: g.Add(s, m), size=200
            )
        else:
            y = attend(g, *heads(g, 1, 40, 40, size=200), lambda s, g=g, m=mask: g.Add(s, m))
        results += check(g.model(y), g.feeds, layers=int(whole), tolerance=1e-2)
    assert error(*results) > 0.5


@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize("kind", ["right", "left", "written out", "documents"])
def test_keys_without_weight_are_hidden(fill, kind):
    """A hidden value changes no result in attnc, even if it is NaN."""
    g = Builder()
    mask = (
        additive(kind, 37, 150, fill)[:2] if kind != "documents" else additive(kind, 37, 150, fill)
    )
    model = g.model(attend(g, *heads(g, batch=2), lambda s: g.Add(s, mask)))
    expected = theirs(model, g.feeds)
    g.feeds["v"][1, :, -1 if kind in ("right", "written out") else 0] = np.nan
    assert_same(ours(model, g.feeds), expected)


@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_a_layer_leaves_out_the_keys_of_padded_tokens(fill, left, cross):
    g = Builder()
    real = padding([40, 17, 1], 40, left)
    mask = g.input("mask", np.where(real, 0, fill).astype(np.float32)[:, None, None])
    x = g.input("x", normal(3, 40, 32))
    context = g.input("context", normal(3, 40, 32, seed=1)) if cross else None
    model = g.model(layer(g, x, lambda s: g.Add(s, mask), context))
    (expected,) = check(model, g.feeds, layers=1)
    if fill == LOWEST:
        g.feeds[context or x][~real] = np.nan
        assert_same([ours(model, g.feeds)[0][real]], [expected[real]], 0)


STEPS = {
    "fill": lambda g, s: g.Where(visible("causal and left", 37, 150), s, LOWEST),
    "fill where true": lambda g, s: g.Where(~visible("causal", 37, 150), -np.inf, s),
    "fill of the scores' shape": lambda g, s: g.Where(
        g.Expand(g.input("m", ~visible("right", 37, 150)), g.Shape(s)), LOWEST, s
    ),
    "bias and mask": lambda g, s: g.Add(
        g.Add(s, normal(2, 37, 150)), g.input("m", additive("right", 37, 150, LOWEST))
    ),
    "bias and then scale": lambda g, s: g.Div(g.Add(s, normal(37, 150)), -3.0),
    "subtracted": lambda g, s: g.Sub(s, g.input("m", -additive("left", 37, 150, -1e30))),
    "softcap": lambda g, s: g.Add(g.Mul(g.Tanh(g.Div(s, 2.0)), 2.0), normal(150)),
    "scale from the shape": lambda g, s: g.Div(
        s, g.Sqrt(g.Cast(g.Slice(g.Shape(s), [-1], [sys.maxsize]), to=1))
    ),
    "scale from an input": lambda g, s: g.Mul(g.input("m", np.float32(0.7)), s),
    "joined heads": lambda g, s: g.Reshape(
        g.Add(g.Reshape(s, [6, 37, 150]), normal(6, 1, 150)), g.Shape(s)
    ),
    "another matrix": lambda g, s: g.Reshape(g.Add(g.Reshape(s, [-1, 74]), normal(74)), g.Shape(s)),
    "a mask of higher rank": lambda g, s: g.Add(s, normal(2, 1, 1, 1, 150)),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_before_the_softmax(step):
    g = Builder()
    check(g.model(attend(g, *heads(g), lambda s: STEPS[step](g, s))), g.feeds)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((5, 8), (8, 7), (7, 3)),
        ((6, 5, 8), (6, 8, 7), (6, 7, 8)),
        ((2, 3, 4, 5, 8), (2, 3, 1, 8, 7), (2, 3, 1, 7, 8)),
        ((1, 1, 5, 8), (3, 2, 8, 7), (4, 1, 2, 7, 8)),
        ((2, 2, 5, 600), (2, 2, 600, 7), (2, 2, 7, 1200)),
        ((0, 2, 5, 8), (0, 2, 8, 7), (0, 2, 7, 8)),
        ((2, 2, 0, 8), (2, 2, 8, 7), (2, 2, 7, 8)),
        ((2, 2, 5, 8), (2, 2, 8, 0), (2, 2, 0, 8)),
    ],
)
def test_any_shapes_that_matmul_takes(q, k, v):
    g = Builder()
    scores = g.MatMul(g.input("q", normal(*q) / 8), g.input("k", normal(*k)))
    check(g.model(g.MatMul(g.Softmax(scores), g.input("v", normal(*v)))), g.feeds)


def test_float16_with_its_softmax_in_float32():
    g = Builder()
    q, k, v = (
        g.input(name, normal(2, 2, 16, 16, seed=ord(name)).astype(np.float16)) for name in "qkv"
    )
    weights = g.Softmax(g.Cast(g.Mul(g.MatMul(q, k), np.float16(0.25)), to=1))
    check(g.model(g.MatMul(g.Cast(weights, to=10), v)), g.feeds, tolerance=3e-3)


def test_onnx_runtimes_own_fused_product():
    g = Builder()
    q, k, v = heads(g)
    scores = g.FusedMatMul(q, k, alpha=0.3, transB=1, domain=MICROSOFT)
    check(g.model(g.MatMul(g.Softmax(scores), v)), g.feeds)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (4, 1), (2, 70)])
def test_a_layer_of_one_packed_product_and_joined_heads(shape, static):
    """With static shapes, ONNX Runtime first turns each MatMul and Add into a Gemm."""
    g = Builder()
    x = g.input("x", normal(*shape, 32), [*shape, 32] if static else "open")
    packed = g.Reshape(g.Add(g.MatMul(x, normal(32, 96) / 6), normal(96)), [0, 0, 3, 2, 16])
    packed = g.Transpose(packed, perm=[2, 0, 3, 1, 4])
    joined = g.Concat([-1], g.Shape(x, start=1, end=2), [16], axis=0)
    q, k, v = (g.Reshape(g.Gather(packed, i), joined) for i in range(3))
    y = g.MatMul(g.Softmax(g.MatMul(g.Mul(q, 0.25), g.Transpose(k, perm=[0, 2, 1]))), v)
    y = g.Reshape(y, g.Concat([-1, 2], g.Shape(x, start=1, end=2), [16], axis=0))
    y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 32])
    check(g.model(g.Add(g.MatMul(y, normal(32, 32) / 6), normal(32))), g.feeds, layers=1)


@pytest.mark.parametrize("batch", [3, 1])
def test_a_cross_layer(batch):
    """One context for a whole batch is not the form that was packed, so it runs step by step."""
    g = Builder()
    mask = additive("right", 9, 50, -10000)[1:2]
    x, context = g.input("x", normal(3, 9, 32)), g.input("context", normal(batch, 50, 32))
    check(g.model(layer(g, x, lambda s: g.Add(s, mask), context)), g.feeds, layers=1)


@pytest.mark.parametrize("count", [3, 2, 1, 8])
def test_a_layer_whose_heads_change_between_runs_stays_right(count):
    g = Builder()
    x, other = g.input("x", normal(2, 9, 32)), g.input("other", normal(1, 1, 2), [None, None, None])
    # The trial takes an open extent to be 5, and so finds two heads.
    count_of = g.Sub(g.Shape(other, start=2), [3])
    model = g.model(layer(g, x, split=g.Concat([0, 0], count_of, [-1], axis=0)))
    feeds = g.feeds | {"other": normal(1, 1, count + 3)}
    if count == 3:
        with pytest.raises(Exception, match="cannot be reshaped"):
            ours(model, feeds)
    else:
        check(model, feeds, layers=1)


def test_tokens_that_are_not_in_rows_keep_their_projections_in_onnx_runtime():
    g = Builder()
    x = g.input("x", normal(9, 3, 32))
    q, k, v = (
        g.Transpose(
            g.Reshape(g.MatMul(x, normal(32, 32, seed=i) / 6), [0, 0, 2, 16]), perm=[1, 2, 0, 3]
        )
        for i in range(3)
    )
    y = g.Reshape(g.Transpose(attend(g, q, k, v), perm=[2, 0, 1, 3]), [0, 0, 32])
    check(g.model(g.MatMul(y, normal(32, 32) / 6)), g.feeds, layers=0)


def test_each_value_of_a_layer_may_be_an_output_too():
    g = Builder()
    y = layer(g, g.input("x", normal(2, 9, 32)))
    outcomes = set()
    for node in g.nodes[:-1]:
        model = g.model(y, node.output[0])
        assert_same(ours(model, g.feeds), theirs(model, g.feeds))
        report = attnc.onnxruntime.inspect(model)
        assert report.fused or f"{node.output[0]} is an output" in "".join(report.left.values())
        outcomes.add((len(report.fused), len(report.layers)))
    assert outcomes == {(0, 0), (1, 0), (1, 1)}


def test_a_bias_that_is_made_from_the_shape_of_the_keys():
    g = Builder()
    q, k, v = (g.Transpose(x, perm=[0, 2, 1, 3]) for x in heads(g, queries=5, keys=5))
    bias = g.Cast(g.Range(0, g.Gather(g.Shape(k), 2), 1), to=1)
    check(g.model(attend(g, q, k, v, lambda s: g.Add(s, bias))), g.feeds)


def test_two_attentions_that_need_each_others_shapes():
    g = Builder()
    q, k, v = heads(g, queries=16, keys=16)
    first, second = g.Transpose(q, perm=[0, 1, 3, 2]), g.Transpose(k, perm=[0, 1, 3, 2])
    a = attend(g, first, g.Reshape(k, g.Shape(second)), v)
    b = attend(g, second, g.Reshape(q, g.Shape(first)), v)
    check(g.model(a, b), g.feeds, fused=2)


REFUSED = {
    "fills with something other": lambda g, s: g.Where(visible("left", 37, 150), s, -100.0),
    "comes before a scale": lambda g, s: g.Mul(g.Where(visible("left", 37, 150), s, LOWEST), 1e-38),
    "comes before a Tanh": lambda g, s: g.Tanh(g.Add(s, normal(150))),
    "lacks Relu": lambda g, s: g.Relu(s),
    "lacks Mul": lambda g, s: g.Mul(s, normal(2, 1, 1)),
    "is also read by ReduceMax": lambda g, s: g.Sub(s, g.ReduceMax(s, [-2])),
    "is read twice": lambda g, s: g.Add(s, s),
    "needs one part of the attention": lambda g, s: g.Add(
        s, g.Cast(g.Range(0, g.Gather(g.Shape(s), 3), 1), to=1)
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_not_proved_is_left_with_its_reason(reason):
    g = Builder()
    check_left(g.model(attend(g, *heads(g), lambda s: REFUSED[reason](g, s))), g.feeds, reason)


@pytest.mark.parametrize(("opset", "axis"), [(18, 2), (18, -2), (11, None)])
def test_another_axis_is_left(opset, axis):
    g = Builder(opset)
    q, k, v = heads(g, queries=16, keys=16)
    weights = g.Softmax(g.MatMul(q, k), **({} if axis is None else {"axis": axis}))
    check_left(g.model(g.MatMul(weights, v)), g.feeds, "not the last")


def test_a_classifier_is_not_reported():
    g = Builder()
    model = g.model(g.Softmax(g.MatMul(g.input("x", normal(3, 8)), normal(8, 4))))
    assert attnc.onnxruntime.inspect(model) == attnc.onnxruntime.Report()


@pytest.mark.parametrize("condition", [False, True])
def test_layers_in_the_branches_of_an_if(condition):
    g = Builder()
    x, shared = g.input("x", normal(2, 9, 32)), g.constant(normal(9))
    branches = {}
    for name, size in [("then_branch", 1), ("else_branch", 2)]:
        b = Builder(prefix=name)
        branches[name] = b.graph(layer(b, x, lambda s, b=b: b.Add(s, shared), size=size))
        branches[name].output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(g.model(g.If(g.input("condition", condition), **branches)), g.feeds, fused=2)


MEMORY = """
import resource, sys, numpy as np
from graphs import *
from test_chains import attend
g, n = Builder(), 16384
q, k, v = (g.input(name, np.full((1, 4, n, 16), 0.1, np.float32)) for name in "qkv")
mask = g.input("mask", np.where(np.arange(n) < n // 4, 0, LOWEST).astype(np.float32))
model = g.model(attend(g, q, k, v, lambda s: g.Add(s, mask)))
session = attnc.onnxruntime.session(model, quiet_options())
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
(y,) = session.run(None, g.feeds)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 - y.nbytes)
assert np.allclose(y, 0.1)
"""


def test_memory_is_linear():
    folders = [ROOT / "build/python", ROOT / "tests/python", ROOT / "tests/python/onnx_runtime"]
    printed = run(sys.executable, "-c", MEMORY, env={"PYTHONPATH": ":".join(map(str, folders))})
    assert int(printed.split()[-1]) < 16e6
