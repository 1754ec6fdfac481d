"""attnc.torch against PyTorch's own attention."""

import copy
import ctypes
import pickle
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from attnc.torch import MultiHeadAttention
from attnc.torch import scaled_dot_product_attention as sdpa
from support import BUILD, error, run


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "mask_shape", "options"),
    [
        ((2, 4, 30, 64), (2, 4, 50, 64), None, {}),
        ((2, 4, 30, 64), (2, 4, 50, 64), None, {"is_causal": True, "scale": 0.3}),
        ((2, 4, 50, 16), (2, 4, 30, 16), None, {"is_causal": True}),
        ((2, 4, 30, 32), (2, 2, 50, 32), (2, 1, 30, 50), {"enable_gqa": True}),
        ((2, 4, 30, 32), (1, 1, 50, 32), (30, 50), {}),
        ((1, 1, 30, 32), (2, 4, 50, 32), None, {}),
        ((30, 8), (50, 8), (30, 50), {}),
        ((3, 30, 8), (3, 50, 8), (3, 1, 50), {}),
        ((2, 3, 4, 30, 8), (3, 4, 50, 8), (2, 1, 1, 30, 50), {}),
    ],
)
@pytest.mark.parametrize("boolean", [True, False])
def test_sdpa_has_pytorchs_meaning(q_shape, kv_shape, mask_shape, options, boolean):
    q, k, v = torch.randn(q_shape), torch.randn(kv_shape), torch.randn(*kv_shape[:-1], 24)
    mask = mask_shape and (torch.randn(mask_shape) > 0 if boolean else torch.randn(mask_shape))
    wide_mask = mask if mask is None or boolean else mask.double()
    expected = torch_sdpa(q.double(), k.double(), v.double(), wide_mask, **options)
    assert error(sdpa(q, k, v, mask, **options), expected) < 1e-5


def test_sdpa_follows_autocast():
    q = torch.randn(1, 2, 9, 32)
    with torch.autocast("cpu"):
        assert sdpa(q, q, q).dtype == torch_sdpa(q, q, q).dtype == torch.bfloat16


def test_what_is_unsupported_raises():
    q = torch.randn(1, 4, 9, 32)
    with pytest.raises(TypeError, match=r"query has type torch.float64"):
        sdpa(q.double(), q.double(), q.double())
    with pytest.raises(TypeError, match="key has type"):
        sdpa(q, q.half(), q.half())
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa(q, q[:, :2], q[:, :2])
    with pytest.raises(ValueError, match="value is on the device 'meta'"):
        sdpa(q, q, q.to("meta"))


def test_torch_compile_traces_both_operators():
    layer = MultiHeadAttention(64, 2)

    def model(x):
        heads = layer(x).unflatten(2, (2, 32)).transpose(1, 2)
        return sdpa(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2) + 1

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 20, 64), torch.randn(3, 31, 64)):
        assert error(compiled(x), model(x)) < 1e-6


def by_torch(layer, x, causal=True):
    wide = copy.deepcopy(layer).double()
    q, k, v = wide.qkv(x.double()).unflatten(2, (3, layer.n_heads, -1)).permute(2, 0, 3, 1, 4)
    return wide.proj(torch_sdpa(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("causal", [True, False])
def test_the_module_loads_a_state_dict(causal):
    layer = MultiHeadAttention(96, 4)
    layer.load_state_dict(
        {"qkv.weight": torch.randn(288, 96) / 10, "proj.weight": torch.randn(96, 96)}
    )
    x = torch.randn(2, 70, 96)
    assert error(layer(x, causal=causal), by_torch(layer, x, causal)) < 1e-5
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    with pytest.raises(ValueError, match="not divisible"):
        MultiHeadAttention(96, 5)
    with pytest.raises(ValueError, match="d_model is 96"):
        layer(x[..., 1:])


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.qkv.weight.mul_(2),
        lambda layer: layer.proj.weight.data[:, 1].neg_(),
        lambda layer: layer.proj.weight.detach().numpy().put(70, 5),
        lambda layer: layer.qkv.bias.data.add_(1),
        lambda layer: layer.load_state_dict(MultiHeadAttention(64, 2, bias=True).state_dict()),
        lambda layer: setattr(layer.proj, "weight", torch.nn.Parameter(torch.eye(64))),
        lambda layer: layer.bfloat16(),
    ],
)
def test_the_module_notices_new_weights(change):
    layer, x = MultiHeadAttention(64, 2, bias=True), torch.randn(1, 9, 64)
    layer(x)
    change(layer)
    assert error(layer(x), by_torch(layer, x)) < 1e-5


def test_the_module_notices_a_write_through_an_older_pointer():
    layer, x = MultiHeadAttention(64, 2), torch.randn(1, 9, 64)
    address = layer.proj.weight.data_ptr()
    layer(x)
    ctypes.memset(address, 0, 4 * 64)
    assert error(layer(x), by_torch(layer, x)) < 1e-5


@pytest.mark.parametrize("training", [False, True])
def test_heads_sum_to_the_output_and_pruning_equals_a_gate_of_zero(training):
    layer, x, mask = (
        MultiHeadAttention(96, 6, bias=True),
        torch.randn(2, 30, 96),
        torch.randn(6, 1, 30),
    )
    gates = torch.tensor([1, 0, 0.5, 1, 2, 0])
    parts = layer.head_outputs(x, mask=mask)
    assert parts.shape == (2, 6, 30, 96)
    expected = (parts * gates[:, None, None]).sum(1) + layer.proj.bias
    with torch.set_grad_enabled(training):
        assert error(layer(x, mask=mask), parts.sum(1) + layer.proj.bias) < 1e-5
        assert error(layer(x, head_gates=gates, mask=mask), expected) < 1e-5
        layer.prune_heads([5])
        layer.prune_heads([1])
        assert layer.qkv.weight.shape == (192, 96)
        assert error(layer(x, head_gates=[1, 9, 0.5, 1, 2, 9], mask=mask), expected) < 1e-5
    assert error(layer.head_outputs(x, mask=mask), parts * (gates != 0)[:, None, None]) < 1e-5

    fresh = torch.nn.Sequential(MultiHeadAttention(96, 6, bias=True))
    fresh.load_state_dict(torch.nn.Sequential(layer).state_dict())
    assert torch.equal(fresh(x), layer(x))
    for heads, message in (([1], "already pruned"), ([0, 2, 3, 4], "every head"), ([6], "0 to 5")):
        with pytest.raises(ValueError, match=message):
            layer.prune_heads(heads)
    with pytest.raises(ValueError, match=r"head_gates has shape \[4\]"):
        layer(x, head_gates=[1] * 4)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_conversion_from_torch(batch_first, bias):
    source = torch.nn.MultiheadAttention(64, 4, 0.1, bias, batch_first=batch_first).eval()
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x = torch.randn(5, 7, 64)
    copy = MultiHeadAttention.from_torch(source)
    later = torch.ones((7, 7) if batch_first else (5, 5), dtype=torch.bool).triu(1)
    assert error(copy(x), source(x, x, x)[0]) < 1e-5
    assert error(copy(x, causal=True), source(x, x, x, attn_mask=later)[0]) < 1e-5
    assert copy.dropout == source.dropout
    with pytest.raises(ValueError, match="kdim"):
        MultiHeadAttention.from_torch(torch.nn.MultiheadAttention(64, 4, kdim=8))


@pytest.mark.parametrize("threads", [1, 3])
def test_no_threads_are_added_to_pytorchs(threads):
    code = f"""if True:
        import os, torch, attnc.torch
        torch.set_num_threads({threads})
        torch.set_grad_enabled(False)
        x = torch.randn(1, 8, 512, 64).exp()
        before = len(os.listdir("/proc/self/task"))
        attnc.torch.scaled_dot_product_attention(x, x, x)
        attnc.torch.MultiHeadAttention(64, 2)(x[0])
        print("added", len(os.listdir("/proc/self/task")) - before)"""
    assert "added 0" in run(sys.executable, "-c", code, env={"PYTHONPATH": str(BUILD / "python")})
