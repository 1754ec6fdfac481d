"""Gradients and dropout against PyTorch's autograd in f64."""

import copy
import random
import re
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import attnc
from attnc.torch import MultiHeadAttention, register_transformers
from attnc.torch import scaled_dot_product_attention as sdpa
from support import BUILD, ROOT, SPECS, error, normal, qkv, run

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ON_PATH = {"PYTHONPATH": str(BUILD / "python")}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def widened(x):
    return x.detach().double().requires_grad_()


def gradients(results, inputs):
    """Of a fixed random sum of the finite results, with factors that every type holds exactly."""
    generator = torch.Generator().manual_seed(1)
    terms = (
        (r.nan_to_num(neginf=0) * torch.randn(r.shape, generator=generator).bfloat16().to(r)).sum()
        for r in results
    )
    return torch.autograd.grad(sum(terms), inputs)


def assert_close(actual, expected):
    assert max(error(a, b) for a, b in zip(actual, expected, strict=True)) < 1e-5


def plain_attention(q, k, v, mask=None, sinks=None, *, kept=1, score=lambda s: s, **options):
    """docs/attention.md, in PyTorch's own operators."""
    batch, heads, queries, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    lengths = torch.tensor(options.get("kv_lengths", [k.shape[2]] * batch))[:, None, None, None]
    p = torch.arange(queries)[:, None] + options.get("q_offset", lengths - queries)
    j = torch.arange(k.shape[2])
    left, right = options.get("window", (10**6, 10**6))
    visible = (j < lengths) & (j >= p - left) & (j <= p + (0 if options.get("causal") else right))
    s = q @ k.mT * options.get("scale", dim**-0.5)
    if cap := options.get("softcap"):
        s = cap * torch.tanh(s / cap)
    s = score(s) - options.get("alibi_slopes", torch.zeros(1))[:, None, None] * (p - j).abs()
    if mask is not None:
        visible, s = (visible & mask, s) if mask.dtype == torch.bool else (visible, s + mask)
    terms = s.exp() * visible
    total = terms.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    safe = torch.where(total == 0, 1, total)
    return (terms / safe * kept) @ v, torch.where(total == 0, -torch.inf, safe.log())[..., 0]


def random_problem(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, queries, keys = (
        pick.randint(*r) for r in ((1, 3), (1, 2), (3, 230), (9, 290))
    )
    heads, dim = kv_heads * pick.choice([1, 2, 3]), pick.choice([24, 32, 64, 80, 128])
    value_dim, dtype = pick.choice([dim, dim, 40]), [*TOLERANCES, *[torch.float32] * 3][seed % 6]
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)
    inputs = dict(zip("qkv", leaves(*((batch, *s) for s in shapes), dtype=dtype), strict=True))
    mask_shape = [pick.choice([1, n]) for n in (batch, heads, queries)] + [keys]
    choices = {
        "causal": True,
        "scale": pick.uniform(-0.2, 0.2),
        "window": (pick.randint(5, 150), pick.randint(0, 40)),
        "q_offset": pick.randint(-1, 5),
        "kv_lengths": [keys, *(pick.randint(0, keys) for _ in range(batch - 1))],
        "softcap": pick.uniform(1, 9),
        "alibi_slopes": torch.rand(heads) / 50,
        "dropout": pick.uniform(0.1, 0.5),
        "mask": torch.rand(mask_shape) < 0.7,
    }
    options = {name: value for name, value in choices.items() if pick.random() < 0.35}
    if "mask" not in options and pick.random() < 0.5:
        hidden = torch.rand(mask_shape) < 0.2
        inputs["mask"] = torch.randn(mask_shape).masked_fill(hidden, -torch.inf).requires_grad_()
    if pick.random() < 0.4:
        (inputs["sinks"],) = leaves([heads])
    return inputs, options | {"dropout_seed": seed}


@pytest.mark.parametrize("seed", range(90))
def test_random_options_match_autograd_with_the_same_bits_on_any_threads(seed):
    inputs, options = random_problem(seed)
    with torch.no_grad():
        blank = (torch.zeros(inputs[name].shape) for name in "qk")
        dropped = attnc.attention_weights(*blank, **options) == 0
    rate = options.get("dropout", 0)
    wide = {name: widened(x) for name, x in inputs.items()}
    exact = plain_attention(**wide, **options, kept=~dropped / np.float64(1 - rate))
    used = slice(1 + seed % 2)  # Every other loss uses the log-sum-exp too.

    def ours(threads):
        results = attnc.attention(**inputs, **options, return_lse=True, threads=threads)
        return gradients(results[used], list(inputs.values()))

    actual = ours(1)
    for name, a, b in zip(inputs, actual, gradients(exact[used], list(wide.values())), strict=True):
        dtype = inputs["q"].dtype
        # A sink's gradient is a sum over the stored output, in which 16-bit values partly cancel.
        cancels = name == "sinks" and dtype != torch.float32
        assert error(a, b) < TOLERANCES[dtype] * (2 if cancels else 1), name
    for threads in (2, 5):
        assert all(map(torch.equal, ours(threads), actual))


def test_numpy_arrays_get_the_same_gradients():
    q, k, v = qkv()
    d_out = normal(*q.shape)
    out, lse = attnc.attention(q, k, v, causal=True, return_lse=True)
    wide = [widened(torch.from_numpy(x)) for x in (q, k, v)]
    exact = plain_attention(*wide, causal=True)[0]
    actual = attnc.attention_backward(d_out, q, k, v, out, lse, causal=True)
    assert_close(
        [actual.q, actual.k, actual.v], torch.autograd.grad(exact, wide, torch.from_numpy(d_out))
    )
    assert attnc.attention_backward(d_out, q, k, v, out, lse, wrt="v").q is None
    with pytest.raises(ValueError, match=r"lse has shape \[2, 4, 36, 1\]"):
        attnc.attention_backward(d_out, q, k, v, out, lse[:, :, 1:])
    with pytest.raises(TypeError, match="lse is a NoneType"):
        attnc.attention_backward(d_out, q, k, v, out, None)
    with pytest.raises(ValueError, match="wrt has 'mask'"):
        attnc.attention_backward(d_out, q, k, v, out, lse, wrt=["mask"])
    with pytest.raises(ValueError, match="needs a dropout_seed"):
        attnc.attention(q, k, v, dropout=0.1)


def test_a_spec_is_differentiated(tmp_path):
    (spec := tmp_path / "bent.toml").write_text(
        "name = 'bent'\nhead_dim = 16\nscore = 'gain * s / sqrt(1 + s * s) + abs(s)'\n"
        "mask = 'k <= q'\nbackward = true\n[params]\ngain = 1.0"
    )
    inputs = [*leaves(*[(2, 2, 150, 16)] * 3), torch.tensor(3.0, requires_grad=True)]
    wide = list(map(widened, inputs))
    exact = plain_attention(
        *wide[:3], causal=True, score=lambda s: wide[3] * s / (1 + s * s).sqrt() + s.abs()
    )
    kernels = attnc.compile(spec)
    out = kernels.attention(*inputs[:3], gain=inputs[3])
    assert_close(gradients([out], inputs), gradients(exact[:1], wide))
    forward_only = attnc.compile(SPECS / "sliding_window.toml")
    with pytest.raises(ValueError, match="generated without a backward pass"):
        forward_only.attention(*leaves(*[(1, 1, 4, 64)] * 3)).sum().backward()


def test_what_has_no_gradient_says_so():
    (x,) = leaves((1, 2, 9, 32))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        attnc.attention(x, x, x, alibi_slopes=leaves([2])[0])
    with pytest.raises(ValueError, match="q requires a gradient"):
        attnc.attention_weights(x, x)
    for attend in (sdpa, attnc.attention):
        (first,) = torch.autograd.grad(attend(x, x, x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="differentiate twice"):
            torch.autograd.grad(first.square().sum(), x, allow_unused=True)
        y = x.detach()
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            attend(forward_ad.make_dual(y, y), y, y)
    with pytest.raises(ValueError, match="sinks requires a gradient"):
        attnc.attention(x, x, x, sinks=leaves((), ()))


def test_padding_after_a_ragged_batch_is_zero_both_ways():
    (x,) = leaves((1, 2, 20, 32))
    out, lse = attnc.attention(x, x, x, q_starts=[1, 5, 12], kv_starts=[1, 5, 12], return_lse=True)
    (gradient,) = gradients([out], [x])
    for rows in (slice(1), slice(12, None)):
        assert not out[:, :, rows].any()
        assert not gradient[:, :, rows].any()
        assert lse[:, :, rows].isneginf().all()


def test_outputs_behave_as_pytorchs():
    (x,) = leaves((1, 9, 2, 32))
    x = x.transpose(1, 2)
    assert error(sdpa(x, x, x).mul_(2), 2 * torch_sdpa(x, x, x)) < 1e-5
    assert not torch.autograd.grad(attnc.attention(x, x, x).sgn().sum(), x)[0].any()


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 30, 64), (2, 2, 50, 64), (2, 2, 50, 24)], {"is_causal": True, "enable_gqa": True}),
        ([(2, 4, 30, 32), (1, 1, 50, 32), (1, 1, 50, 32), (4, 30, 50)], {"scale": 0.3}),
        ([(30, 8), (50, 8), (50, 8), (1, 50)], {}),
        ([(2, 3, 4, 30, 8), (3, 4, 50, 8), (3, 4, 50, 8), (2, 1, 1, 30, 50)], {}),
    ],
)
def test_sdpa(shapes, options):
    inputs = leaves(*shapes)
    wide = list(map(widened, inputs))
    exact = gradients([torch_sdpa(*wide, **options)], wide)
    assert_close(gradients([sdpa(*inputs, **options)], inputs), exact)


def test_dropout_follows_pytorchs_generator_and_survives_checkpointing():
    inputs = leaves(*[(1, 2, 40, 32)] * 3)

    def step(wrap):
        torch.manual_seed(3)
        return gradients([wrap(lambda *x: sdpa(*x, dropout_p=0.5))], inputs)

    plain = step(lambda f: f(*inputs))
    assert all(map(torch.equal, plain, step(lambda f: checkpoint(f, *inputs, use_reentrant=False))))
    assert not torch.equal(sdpa(*inputs, dropout_p=0.5), sdpa(*inputs, dropout_p=0.5))
    with pytest.raises(ValueError, match="from 0 to 1"):
        sdpa(*inputs, dropout_p=1.5)


@pytest.mark.parametrize("heads_inside", [False, True])
def test_opcheck(heads_inside):
    q, k, v, mask, sinks = leaves((2, 9, 4, 32), (2, 2, 9, 32), (2, 2, 9, 32), (9, 9), [4])
    q = q.detach().transpose(1, 2).requires_grad_()
    call = {"q": q, "k": k, "v": v, "params": [], "param_names": "", "library": "stock"}
    call |= {"causal": True, "softcap": 5.0, "heads_inside": heads_inside}
    if heads_inside:
        call |= {"mask": mask, "sinks": sinks, "dropout": 0.25, "dropout_seed": torch.tensor(7)}
    torch.library.opcheck(torch.ops.attnc.attention.default, (), call)
    call = {name: x.detach() if torch.is_tensor(x) else x for name, x in call.items()}
    out, lse = torch.ops.attnc.attention(**call)
    wrt = "q v mask sinks" if heads_inside else "k"
    torch.library.opcheck(torch.ops.attnc.attention_backward.default, (out, lse, out, wrt), call)


def by_torch(layer, x, gates):
    q, k, v = layer.qkv(x).unflatten(2, (3, layer.n_heads, -1)).permute(2, 0, 3, 1, 4)
    heads = torch_sdpa(q, k, v, is_causal=True) * gates[:, None, None]
    return layer.proj(heads.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_module_trains_its_input_weights_biases_and_gates(compiled):
    layer = MultiHeadAttention(96, 4, bias=True)
    x, gates = leaves((2, 70, 96), [4])
    wide, wide_x, wide_gates = copy.deepcopy(layer).double(), widened(x), widened(gates)
    exact = by_torch(wide, wide_x, wide_gates)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_close(
        gradients([call(x, head_gates=gates)], [x, gates, *layer.parameters()]),
        gradients([exact], [wide_x, wide_gates, *wide.parameters()]),
    )


def test_the_module_works_with_pytorchs_tools():
    layer, x = MultiHeadAttention(64, 2), torch.randn(1, 9, 64)
    torch.nn.utils.spectral_norm(layer.qkv)
    gates = torch.nn.ParameterList(leaves((), ()))
    layer(x, head_gates=gates).square().sum().backward()
    assert layer.qkv.weight_orig.grad.any()
    assert gates[1].grad != 0

    pruned, fresh = MultiHeadAttention(64, 2), MultiHeadAttention(64, 2)
    pruned.prune_heads([0])
    optimizer = torch.optim.SGD(fresh.parameters(), 1)
    fresh.load_state_dict(pruned.state_dict())
    fresh(x).square().sum().backward()
    optimizer.step()
    assert not torch.equal(fresh.qkv.weight, pruned.qkv.weight)
    with torch.no_grad(), torch.autocast("cpu"):
        assert fresh(x).dtype == torch.bfloat16


def test_the_modules_dropout_is_for_training_alone():
    layer, x = MultiHeadAttention(64, 2, dropout=0.5), torch.randn(1, 9, 64)
    with torch.no_grad():
        assert not torch.equal(layer(x), layer(x))
        assert error(layer.eval()(x), by_torch(layer, x, torch.ones(2))) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        hf.LlamaConfig(
            hidden_size=64, num_attention_heads=4, num_key_value_heads=2, intermediate_size=8
        ),
        hf.Gemma2Config(
            hidden_size=32, head_dim=16, intermediate_size=8, attn_logit_softcapping=1.0
        ),
        hf.T5Config(d_model=32, d_ff=8, d_kv=8, num_layers=2, dropout_rate=0.0),
    ],
    ids=lambda config: config.model_type,
)
def test_transformers_models_get_eager_attentions_gradients(config):
    register_transformers()
    config.update({"vocab_size": 50, "num_hidden_layers": 2})
    inputs = {"input_ids": torch.randint(3, 50, (2, 20)), "attention_mask": torch.ones(2, 20)}
    inputs["attention_mask"][1, 15:] = 0
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    results = []
    for implementation in ("attnc", "eager"):
        torch.manual_seed(0)
        model = hf.AutoModel.from_config(copy.deepcopy(config), attn_implementation=implementation)
        each = gradients([model.train()(**inputs)[0]], list(model.parameters()))
        results.append(torch.cat([x.flatten() for x in each]))
    assert error(*results) < 1e-5


def test_a_model_trains_with_dropout_but_not_through_its_weights():
    register_transformers()
    config = hf.BertConfig(hidden_size=24, num_hidden_layers=1, hidden_dropout_prob=0.0)
    model = hf.AutoModel.from_config(config, attn_implementation="attnc").train()
    first, second = (model(torch.arange(30)[None], output_attentions=True) for _ in range(2))
    assert not torch.equal(first[0], second[0])
    assert 0.08 < (first.attentions[0] == 0).float().mean() < 0.12
    first[0].square().sum().backward()
    assert model.encoder.layer[0].attention.self.query.weight.grad.any()
    with pytest.raises(NotImplementedError, match="attention weights"):
        second.attentions[0].sum().backward()


def test_memory_is_linear_at_32768_tokens():
    code = """if True:
        import attnc, numpy as np
        q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 1, 12, 32768, 64), np.float32)
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before, options = peak(), {"window": (256, 0), "threads": 16}
        results = attnc.attention(q, k, v, return_lse=True, **options)
        d = attnc.attention_backward(d_out, q, k, v, *results, **options)
        print(peak() - before - sum(x.nbytes for x in (*results, d.q, d.k, d.v)))"""
    assert 0 < int(run(sys.executable, "-c", code, env=ON_PATH)) < 128e6


def test_the_example_follows_pytorch_and_forms_an_induction_head():
    printed = run(sys.executable, ROOT / "examples" / "train_induction.py", env=ON_PATH)
    losses = np.array(re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE), float)
    assert np.allclose(losses[:, 0], losses[:, 1], atol=0.02)
    assert losses[-1, 0] < losses[0, 0] / 2
    assert "previous-token head: 0." in printed
    assert float(re.search(r"induction head: 1\.\d, with a score of (\S+)", printed)[1]) > 0.5
