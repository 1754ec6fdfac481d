"""The operators that are a whole attention, against ONNX's cases and against ONNX Runtime."""

import ctypes
import importlib
import itertools

import numpy as np
import onnx
import onnx.backend.test.case.node as conformance
import onnxruntime
import pytest

import attnc.onnxruntime
from graphs import (
    LOWEST,
    MICROSOFT,
    Builder,
    assert_same,
    check,
    check_left,
    ours,
    padding,
    quiet_options,
)
from support import normal, reference


def conformance_cases():
    # collect_testcases would build the cases of every operator first.
    importlib.import_module(f"{conformance.__name__}.attention")
    return [case for case in conformance._NodeTestCases if "attention" in case.name]


CASES = [case for case in conformance_cases() if "expanded" not in case.name]


def run_in_any_type(session, feeds):
    """ONNX Runtime takes and gives bfloat16 only as bits."""
    make = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = {
        name: make(x.view(np.uint16), 16)
        if x.dtype.name == "bfloat16"
        else onnxruntime.OrtValue.ortvalue_from_numpy(x)
        for name, x in feeds.items()
    }
    for value in session.run_with_ort_values(None, values):
        if value.element_type() != 16:
            yield value.numpy()
        else:
            bits = np.frombuffer(
                ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint16
            )
            yield (bits.astype(np.uint32) << 16).view(np.float32).reshape(value.shape())


def test_there_are_conformance_cases():
    assert len(CASES) >= 93


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_conformance_case_passes_on_attnc(case):
    model = case.model.SerializeToString()
    assert len(attnc.onnxruntime.inspect(model).fused) == 1
    inputs, outputs = case.data_sets[0]
    feeds = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
    results = run_in_any_type(attnc.onnxruntime.session(model, quiet_options()), feeds)
    for actual, expected in zip(results, outputs, strict=True):
        # These are the tolerances of ONNX's own runner.
        rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual, expected.astype(actual.dtype), rtol, case.atol)


@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize("left", [False, True])
def test_the_standard_operator_with_a_cache_equals_the_reference(fill, left):
    g = Builder(opset=23)
    q, k, v = normal(3, 4, 70, 32), normal(3, 2, 200, 32), normal(3, 2, 200, 48)
    mask = np.where(padding([200, 150, 9], 200, left), 0, fill).astype(np.float32)[:, None, None]
    arrays = {
        "q": q,
        "k": k[:, :, 130:],
        "v": v[:, :, 130:],
        "m": mask,
        "a": k[:, :, :130],
        "b": v[:, :, :130],
    }
    outputs = g.Attention(*itertools.starmap(g.input, arrays.items()), is_causal=1, outputs=3)
    y, keys, values = ours(g.model(*outputs), g.feeds, threads=2)
    causal = np.arange(200) <= np.arange(130, 200)[:, None]
    expected = reference(q, k, v, adjust=lambda s: np.where(causal, s + mask, -np.inf))
    # A score that is added to -10,000 keeps only three decimal places.
    np.testing.assert_allclose(y, expected, atol=1e-3 if left and fill > LOWEST else 1e-5)
    assert_same([keys, values], [k, v], 0)


def microsoft_mask(kind, queries, keys):
    masks = {
        "none": None,
        "ends": [keys, 5, 0],
        "ends and starts": [keys, keys - 2, 7, 0, 4, 2],
        "right": padding([keys, 5, 0], keys),
        "left": padding([keys, 5, 1], keys, left=True),
        "pairs": normal(3, queries, keys) > 0.5,
    }
    return None if masks[kind] is None else np.array(masks[kind], np.int32)


MASKS = ["none", "ends", "ends and starts", "right", "left", "pairs"]


def tolerance_for(fill):
    return 2e-3 if fill > LOWEST else 2e-5


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", ["alone", "layer", "cache", "bias"])
def test_microsofts_attention(mask, fill, causal, form):
    g = Builder()
    past = normal(2, 3, 2, 6, 16) if form == "cache" else None
    keys = 27 if form == "cache" else 21
    outputs = g.Attention(
        g.input("x", normal(3, 21, 32)),
        normal(32, 96) / 6,
        normal(96),
        g.input("mask", microsoft_mask(mask, 21, keys)),
        g.input("past", past),
        g.input("bias", normal(1, 2, 21, keys) if form == "bias" else None),
        num_heads=2,
        unidirectional=causal,
        mask_filter_value=float(fill),
        domain=MICROSOFT,
        outputs=2 if form == "cache" else 1,
    )
    if form in ("layer", "bias"):
        outputs = g.Add(g.MatMul(outputs, normal(32, 32) / 6), normal(32))
    model = g.model(*outputs if form == "cache" else [outputs])
    check(model, g.feeds, layers=int(form in ("layer", "bias")), tolerance=tolerance_for(fill))


@pytest.mark.parametrize("varying", ["weight", "bias", "widths"])
def test_microsofts_attention_is_no_layer_unless_it_is_proved_one(varying):
    g = Builder()
    widths = [32, 32, 16] if varying == "widths" else [32, 32, 32]
    weight, bias = normal(32, sum(widths)) / 6, normal(sum(widths))
    y = g.Attention(
        g.input("x", normal(2, 9, 32)),
        g.input("w", weight) if varying == "weight" else weight,
        g.input("b", bias) if varying == "bias" else bias,
        num_heads=2,
        qkv_hidden_sizes=widths,
        scale=0.1,
        domain=MICROSOFT,
    )
    check(g.model(g.MatMul(y, normal(widths[2], 32))), g.feeds, layers=0)


@pytest.mark.parametrize("mask", [each for each in MASKS if each != "ends and starts"])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", ["self", "cross", "cache", "one token", "heads"])
def test_multi_head_attention(mask, causal, form):
    g = Builder()
    queries = 1 if form == "one token" else 21
    new = 30 if form in ("cross", "heads") else queries
    old = 9 if form in ("cache", "one token") else 0
    shape = (3, 2, new, 16) if form == "heads" else (3, new, 32)
    outputs = g.MultiHeadAttention(
        g.input("q", normal(3, queries, 32)),
        g.input("k", normal(*shape, seed=1)),
        g.input("v", normal(*shape, seed=2)),
        normal(96),
        g.input("mask", microsoft_mask(mask, queries, old + new)),
        g.input("bias", normal(3, 1, queries, old + new) if form == "cache" else None),
        g.input("past_k", normal(3, 2, old, 16, seed=3) if old else None),
        g.input("past_v", normal(3, 2, old, 16, seed=4) if old else None),
        num_heads=2,
        unidirectional=causal,
        mask_filter_value=float(LOWEST),
        domain=MICROSOFT,
        outputs=3 if old else 1,
    )
    check(g.model(*outputs if old else [outputs]), g.feeds)


def group_query(lengths, tokens, room, extra=(), packed=False, dtype=np.float32, **attributes):
    g = Builder()
    batch, total = len(lengths), max(*lengths, tokens)
    angles = normal(64, 8 if "partial" in extra else 16)
    real = {
        "q": normal(batch, tokens, 256 if packed else 128),
        "k": None if packed else normal(batch, tokens, 64, seed=1),
        "v": None if packed else normal(batch, tokens, 64, seed=2),
        "past_k": None if room is None else normal(batch, 2, room, 32, seed=3),
        "past_v": None if room is None else normal(batch, 2, room, 32, seed=4),
        "cos": np.cos(angles) if attributes.get("do_rotary") else None,
        "sin": np.sin(angles) if attributes.get("do_rotary") else None,
        "bias": normal(batch, 1, tokens, total) if "bias" in extra else None,
        "sinks": normal(4) if "sinks" in extra else None,
    }
    names = [g.input(name, None if x is None else x.astype(dtype)) for name, x in real.items()]
    positions = np.arange(3, 3 + batch * tokens).reshape(batch, tokens) % 64
    outputs = g.GroupQueryAttention(
        *names[:5],
        g.input("last", np.array(lengths, np.int32) - 1),
        g.input("total", np.int32(total)),
        *names[5:7],
        g.input("positions", positions if "positions" in extra else None),
        *names[7:],
        num_heads=4,
        kv_num_heads=2,
        domain=MICROSOFT,
        outputs=3,
        **attributes,
    )
    return g.model(*outputs), g.feeds


STEPS = {
    "a first prompt": ([20, 20], 20, None),
    "a padded prompt": ([20, 13], 20, 0),
    "a prompt with room": ([20], 20, 40),
    "a later prompt": ([31], 20, 11),
    "a token": ([12, 7], 1, 11),
    "a token with room": ([12, 7], 1, 40),
}
OPTIONS = {
    "plain": {},
    "packed": {"packed": True, "do_rotary": 1},
    "interleaved": {"do_rotary": 1, "rotary_interleaved": 1, "extra": ["partial"]},
    "positions": {"do_rotary": 1, "extra": ["positions"]},
    "window": {"local_window_size": 5},
    "softcap": {"softcap": 1.5, "scale": 0.3, "extra": ["bias"]},
    "smooth": {"smooth_softmax": 1},
    "sinks": {"extra": ["sinks"]},
    "bidirectional": {"causal": 0},
    "float16": {"dtype": np.float16, "do_rotary": 1},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("option", OPTIONS)
def test_group_query_attention(step, option):
    model, feeds = group_query(*STEPS[step], **OPTIONS[option])
    check(model, feeds, tolerance=4e-3 if option == "float16" else 2e-5)


def test_group_query_attention_appends_in_place_to_a_bound_cache():
    model, feeds = group_query([12, 7], 1, 40, do_rotary=1)
    results = []
    for make in (attnc.onnxruntime.session, onnxruntime.InferenceSession):
        session = make(model, quiet_options())
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()
        }
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        y, keys, cached_values = (output.name for output in session.get_outputs())
        binding.bind_output(y)
        binding.bind_ortvalue_output(keys, values["past_k"])
        binding.bind_ortvalue_output(cached_values, values["past_v"])
        session.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu())
    assert_same(*results)
    np.testing.assert_array_equal(results[0][1][:, :, 12:], feeds["past_k"][:, :, 12:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"last": np.array([50, 3], np.int32)}, "seqlens_k has 50"),
        ({"last": np.array([-1, 3], np.int32)}, "too few"),
        ({"last": np.array([3], np.int32)}, "has 1 entries"),
        ({"positions": np.array([[64], [0]])}, "no row for position 64"),
        ({"past_v": normal(2, 2, 40, 16)}, "stands where"),
        ({"q": normal(2, 1, 126)}, "does not have 4 heads"),
    ],
)
def test_a_wrong_input_fails_the_run_with_its_cause(change, message):
    model, feeds = group_query([12, 7], 1, 40, ["positions"], do_rotary=1)
    if "last" in change:
        change["positions"] = np.zeros((len(change["last"]), 1), np.int64)
    with pytest.raises(Exception, match=message):
        ours(model, feeds | change)


def test_an_attribute_that_attnc_lacks_is_left():
    model, feeds = group_query([12], 1, 12, local_window_size=8, sliding_window_cache=1)
    check_left(model, feeds, "attribute sliding_window_cache")


def test_an_output_that_attnc_lacks_is_left():
    g = Builder()
    x = g.input("x", normal(1, 5, 32))
    outputs = g.MultiHeadAttention(x, x, x, num_heads=2, domain=MICROSOFT, outputs=4)
    model = onnx.load_from_string(g.model(*outputs))
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check_left(model.SerializeToString(), g.feeds, "output 3")


def test_double_is_left():
    g = Builder(opset=23)
    x = g.input("x", normal(1, 2, 5, 8).astype(np.float64))
    check_left(g.model(g.Attention(x, x, x)), g.feeds, "its type")
