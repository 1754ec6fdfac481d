"""A spec's kernels in autograd, the module and Transformers."""

import copy
import pickle

import pytest
import torch
import transformers

import attnc
from support import error, normal, qkv

SPEC = """
name = "relative"
head_dim = 16
score = "gain * s + bias[h][clamp(q - k, 0, 7)]"
backward = true

[params]
gain = 1.0
bias = "f32[][]"
count = 0
"""


@pytest.fixture(scope="module")
def kernels():
    return attnc.compile(text=SPEC)


@pytest.fixture
def bias():
    return torch.from_numpy(normal(4, 8)).requires_grad_()


def as_mask(bias, tokens):
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    return bias[:, distance.clamp(0, 7)].masked_fill(distance < 0, -torch.inf)[None]


def test_gradients_of_params_have_the_same_bits_on_any_threads(kernels, bias):
    q, k, v = qkv(queries=700, keys=700, dim=16)
    options = {"causal": True, "bias": bias.detach().numpy()}
    out, lse = kernels.attention(q, k, v, return_lse=True, **options)
    one, *others = (
        kernels.attention_backward(
            q, q, k, v, out, lse, wrt=["gain", "params.bias"], threads=threads, **options
        ).params
        for threads in (1, 2, 7)
    )
    assert all((one[name] == each[name]).all() for each in others for name in ("gain", "bias"))

    gain = torch.tensor(1.0, requires_grad=True)
    a, b, c = (torch.from_numpy(x).double() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(
        gain * a, b, c, as_mask(bias.double(), 700), enable_gqa=True
    )
    d_gain, d_bias = torch.autograd.grad(expected, (gain, bias), a)
    assert error(one["gain"], d_gain) < 1e-5
    assert error(one["bias"], d_bias) < 1e-5
    with pytest.raises(ValueError, match="'count' is not real"):
        kernels.attention_backward(q, q, k, v, out, lse, wrt=["count"], **options)


def test_params_of_any_layout_and_type_give_the_same_bits(kernels, bias):
    q, k, v = map(torch.from_numpy, qkv(dim=16))
    table = bias.detach()
    expected, _ = kernels.attention(q, k, v, bias=table, gain=2.0, scale=0.3, return_lse=True)
    for given in (
        table,
        table.double(),
        table.T.contiguous().T,
        table.tolist(),
        torch._neg_view(-table),
    ):
        for gain in (2, torch.tensor(2.0), torch.tensor(2)):
            assert torch.equal(
                kernels.attention(q, k, v, bias=given, gain=gain, scale=0.3), expected
            )
    for count in (2**31, torch.tensor(-(2**31) - 1)):
        with pytest.raises(ValueError, match="count is"):
            kernels.attention(q, k, v, bias=table, count=count)


def test_a_param_trains_under_torch_compile_and_torch_func(kernels, bias):
    q, k, v = map(torch.from_numpy, qkv(dim=16))

    def loss(table):
        return kernels.attention(q, k, v, bias=table).square().sum()

    (expected,) = torch.autograd.grad(loss(bias), bias)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert torch.equal(torch.autograd.grad(compiled(bias), bias)[0], expected)
    assert torch.equal(torch.func.grad(loss)(bias.detach()), expected)


@pytest.mark.parametrize("pruned", [[], [0, 2]])
def test_the_module(kernels, bias, pruned):
    torch.manual_seed(0)
    module = attnc.torch.MultiHeadAttention(64, 4, kv_heads=2, kernels=kernels)
    module.prune_heads(pruned)
    plain = copy.deepcopy(module)
    plain.kernels = attnc.torch.MultiHeadAttention(64, 4).kernels
    x = torch.from_numpy(normal(2, 20, 64))
    ys = (
        pickle.loads(pickle.dumps(module))(x, params={"bias": bias}),
        plain(x, mask=as_mask(bias, 20)),
    )
    assert error(*ys) < 2e-6
    assert error(*(torch.autograd.grad(y.square().sum(), bias)[0] for y in ys)) < 1e-5
    with pytest.raises(TypeError, match="'bias', which is not a param"), torch.no_grad():
        plain(x, params={"bias": bias})


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_transformers_with_a_cache(kernels, bias, static):
    attnc.torch.register_transformers("relative", kernels=kernels, params={"bias": bias})
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        initializer_range=0.3,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    tokens = torch.arange(12)[None]
    expected = model(tokens, attention_mask=as_mask(bias, 12)).logits
    model.set_attn_implementation("relative")
    cache = transformers.StaticCache(config, 20) if static else transformers.DynamicCache()
    steps = [model(part, cache=cache).logits for part in tokens.split([7, 1, 4], 1)]
    assert error(torch.cat(steps, 1), expected) < 1e-5
