"""Narrow arithmetic through Python, PyTorch and the command."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import attnc
import attnc.torch
from support import cli, error, normal, qkv, reference, running_arithmetic

BOUNDS = {"f32": 1e-5, "bf16": 8e-3, "i16": 2e-3, "i8": 3e-2}
NARROW = ["bf16", "i16", "i8"]


def assert_has_the_error_of(arithmetic, actual, expected):
    """An option that was dropped on its way would give the error of f32."""
    runs = running_arithmetic(arithmetic)
    assert (0 if runs == "f32" else 1e-4) < error(actual, expected) <= BOUNDS[runs]


def tensors(dtype=torch.float32, **sizes):
    return [torch.from_numpy(x).to(dtype).requires_grad_() for x in qkv(kv_heads=4, **sizes)]


def gradients(attend, inputs):
    d_out = torch.from_numpy(normal(*inputs[0].shape)).bfloat16().to(inputs[0].dtype)
    return torch.autograd.grad(attend(*inputs, is_causal=True), inputs, d_out)


def in_f64(inputs):
    return [x.detach().double().requires_grad_() for x in inputs]


@pytest.mark.parametrize("arithmetic", BOUNDS)
def test_attention_and_the_drop_in(arithmetic):
    expected = reference(*qkv(kv_heads=4))
    out = attnc.attention(*qkv(kv_heads=4), arithmetic=arithmetic)
    assert_has_the_error_of(arithmetic, out, expected)
    drop_in = attnc.torch.scaled_dot_product_attention(*tensors(), arithmetic=arithmetic)
    assert np.array_equal(drop_in.detach().numpy(), out)


@pytest.mark.parametrize("arithmetic", NARROW)
def test_autograd_gives_both_passes_the_arithmetic(arithmetic):
    def attend(*inputs, **options):
        return attnc.torch.scaled_dot_product_attention(*inputs, arithmetic=arithmetic, **options)

    inputs = tensors()
    exact = gradients(scaled_dot_product_attention, in_f64(inputs))
    # The backward pass of i16 is f32's, which a log-sum-exp of i16 would spoil.
    bound = BOUNDS["f32" if arithmetic == "i16" else "bf16"]
    for actual, expected in zip(gradients(attend, inputs), exact, strict=True):
        assert error(actual, expected) <= bound


@pytest.mark.parametrize("offset", [0, 4])
def test_bf16_gradients_are_at_least_as_exact_as_pytorchs(offset):
    q, k, v = tensors(torch.bfloat16, queries=300, keys=300)
    inputs = [q, *((x + offset).detach().requires_grad_() for x in (k, v))]
    exact = gradients(scaled_dot_product_attention, in_f64(inputs))
    theirs = gradients(scaled_dot_product_attention, inputs)
    ours = gradients(attnc.torch.scaled_dot_product_attention, inputs)
    for mine, other, expected in zip(ours, theirs, exact, strict=True):
        assert error(mine, expected) <= error(other, expected)


def torch_layer(x, qkv_weight, proj_weight, heads):
    q, k, v = linear(x, qkv_weight).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    out = scaled_dot_product_attention(q, k, v, is_causal=True)
    return linear(out.transpose(1, 2).flatten(2), proj_weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("arithmetic", [None, *NARROW])
def test_a_layer_keeps_the_type_of_its_input(arithmetic, dtype):
    # The odd head dimension starts a head in the middle of a pair of bf16 weights.
    weights = [torch.from_numpy(normal(rows, 99) / 10).to(dtype) for rows in (297, 99)]
    x = torch.from_numpy(normal(2, 40, 99)).to(dtype)
    layer = attnc.Layer(*weights, 3, arithmetic=arithmetic)
    y = layer(x)
    rounding = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]
    bound = max(rounding, BOUNDS[arithmetic or "f32"])
    assert y.dtype == dtype
    assert error(y, torch_layer(x.double(), *(w.double() for w in weights), 3)) <= bound
    assert error(layer.contributions(x).sum(2), y) <= bound
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), y)


def test_the_module_passes_its_arithmetic_on_both_paths():
    torch.manual_seed(0)
    module = attnc.torch.MultiHeadAttention(64, 2, arithmetic="i16")
    x = 3 * torch.from_numpy(normal(1, 50, 64))
    exact = torch_layer(x.double(), module.qkv.weight.double(), module.proj.weight.double(), 2)
    assert_has_the_error_of("i16", module(x), exact)
    with torch.no_grad():
        assert_has_the_error_of("i16", module(x), exact)
        module.arithmetic = None
        assert error(module(x), exact) <= BOUNDS["f32"]


@pytest.mark.parametrize(
    ("name", "kind"), [("i4", ValueError), ("i8\0", ValueError), (8, TypeError)]
)
def test_other_names_are_refused(name, kind):
    for call in (
        lambda: attnc.attention(*qkv(), arithmetic=name),
        lambda: attnc.attention(*tensors(), arithmetic=name),
        lambda: attnc.torch.scaled_dot_product_attention(*tensors(), arithmetic=name),
        lambda: attnc.Layer(normal(24, 8), normal(8, 8), 1, arithmetic=name),
        lambda: attnc.torch.MultiHeadAttention(8, 1, arithmetic=name),
    ):
        with pytest.raises(kind, match="arithmetic is"):
            call()


def test_a_spec_gets_only_what_it_lists(tmp_path):
    def runs(keys, dtype, **options):
        (tmp_path / "spec.toml").write_text(f"name = 'listed'\nhead_dim = 64\n{keys}")
        text = attnc.compile(tmp_path / "spec.toml").describe(*tensors(dtype), **options)
        return text.rpartition("arithmetic=")[2]

    default = "bf16" if running_arithmetic("bf16") == "bf16" else "f32"
    assert runs("", torch.float32, arithmetic="i8") == "f32"
    assert runs("dtype = 'bf16'", torch.bfloat16) == default
    listed = "dtype = 'bf16'\narithmetic = 'i16'"
    assert runs(listed, torch.bfloat16) == "f32"
    assert runs(listed, torch.bfloat16, arithmetic="i8") == running_arithmetic("i16")


def test_a_param_named_arithmetic_keeps_its_meaning(tmp_path):
    spec = tmp_path / "old.toml"
    spec.write_text(
        "name = 'old'\nhead_dim = 64\nscore = 's * arithmetic'\nparams.arithmetic = 1.0"
    )
    out = attnc.compile(spec).attention(*qkv(), arithmetic=0.5)
    assert error(out, reference(*qkv(), adjust=lambda s: s / 2)) <= BOUNDS["f32"]


def test_the_command_runs_tunes_and_times_an_arithmetic(tmp_path):
    for name, array in zip("qkv", qkv(), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    run = ["run", "--q", "q.npy", "--k", "k.npy", "--v", "v.npy", "-o", "out.npy", "--arithmetic"]
    runs = running_arithmetic("i8")
    assert f"arithmetic={runs}" in cli(*run, "INT8", cwd=tmp_path)
    assert_has_the_error_of("i8", np.load(tmp_path / "out.npy"), reference(*qkv()))
    assert "not an arithmetic" in cli(*run, "f16", cwd=tmp_path, status=2)

    shape = "--shape", "q=100,d=32,arithmetic=i8", "--threads", "1"
    cli("tune", *shape, "--budget", "1s", "-o", "i8.jsonl", cwd=tmp_path)
    assert json.loads((tmp_path / "i8.jsonl").read_text()).get("arithmetic", "f32") == runs
    (timed,) = json.loads(cli("bench", *shape, "--tuning", "i8.jsonl", "--json", cwd=tmp_path))
    assert "tuned prefill" in timed["kernel"]
    assert timed["kernel"].endswith(f"arithmetic={runs}")
