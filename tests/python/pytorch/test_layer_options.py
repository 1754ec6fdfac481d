"""The options of the layer and of the module, against PyTorch in f64."""

import copy
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

import attnc
import attnc.torch
from support import cli, error, normal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def heads_of(x, dim):
    return x.unflatten(-1, (-1, dim)).transpose(-2, -3)


def turned(x, positions, pairing, frequencies):
    """As complex numbers."""
    n = len(frequencies)
    first, second = (
        (slice(n), slice(n, 2 * n))
        if pairing == "halves"
        else (slice(0, 2 * n, 2), slice(1, 2 * n, 2))
    )
    z = torch.complex(x[..., first], x[..., second]) * torch.exp(
        1j * positions[..., None, :, None] * frequencies
    )
    x = x.clone()
    x[..., first], x[..., second] = z.real, z.imag
    return x


def powers(base, dim):
    return base ** -(torch.arange(0, dim, 2).double() / dim)


def test_a_layer_with_separate_weights_norms_scaling_a_window_and_a_gate():
    q_w, k_w, v_w, gate_w = (torch.randn(rows, 24) / 5 for rows in (64, 32, 32, 64))
    proj_w, v_b, (q_gain, k_gain), x = (
        torch.randn(24, 64),
        torch.randn(32),
        torch.randn(2, 16),
        torch.randn(2, 30, 24),
    )
    layer = attnc.Layer(
        (q_w, k_w, v_w),
        proj_w,
        4,
        kv_heads=2,
        head_dim=16,
        qkv_bias=(None, None, v_b),
        q_norm=q_gain,
        k_norm=k_gain,
        norm_epsilon=0.1,
        rotary="interleaved",
        rotary_dim=8,
        rotary_scaling={"rope_type": "linear", "factor": 3},
        window=(5, 2),
        causal=False,
        gate_weight=gate_w,
    )
    wide, at = x.double(), torch.arange(30)
    q, k = (
        turned(
            rms_norm(heads_of(wide @ w.double().T, 16), [16], gain.double(), 0.1),
            at,
            "interleaved",
            powers(1e4, 8) / 3,
        )
        for w, gain in ((q_w, q_gain), (k_w, k_gain))
    )
    v = heads_of(linear(wide, v_w.double(), v_b.double()), 16)
    for options, right in (({}, 2), ({"causal": True}, 0)):
        visible = (at - at[:, None] >= -5) & (at - at[:, None] <= right)
        out = (
            scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            .transpose(1, 2)
            .flatten(2)
        )
        expected = (out * (wide @ gate_w.double().T).sigmoid()) @ proj_w.double().T
        assert error(layer(x, **options), expected) < 1e-5


def test_a_latent_layer_without_norms_or_rotation_is_a_plain_one():
    q_w, down, up, proj_w = (
        torch.randn(shape) / 4 for shape in ((24, 20), (9, 20), (48, 9), (20, 24))
    )
    k_w, v_w = ((part @ down).flatten(0, 1) for part in up.view(3, 2, 8, 9).unbind(1))
    x = torch.randn(2, 7, 20)
    latent = attnc.Layer(attnc.Latent(q_w, down, up), proj_w, 3)
    expected = attnc.Layer((q_w, k_w, v_w), proj_w, 3, head_dim=8)(x)
    assert error(latent(x), expected) < 1e-5
    assert error(latent(x, cache=latent.cache(2, 7)), expected) < 1e-5


def test_a_borrowed_cache_must_hold_the_tokens_and_their_window():
    q_w, k_w, v_w, proj_w = torch.randn(4, 16, 16) / 4
    lender = attnc.Layer((q_w, k_w, v_w), proj_w, 2, window=(3, 0))
    borrower = attnc.Layer((q_w, None, None), proj_w, 2, window=(3, 0), borrows_cache=True)
    x, cache = torch.randn(1, 9, 16), lender.cache(1, 5)
    with pytest.raises(ValueError, match="needs the cache of the layer that makes them"):
        borrower(x)
    with pytest.raises(ValueError, match="holds 0 tokens, but the call needs 9"):
        borrower(x, cache=cache)
    y = lender(x, cache=cache)
    with pytest.raises(ValueError, match="holds 5 tokens, but the call needs 6"):
        borrower(x[:, 6:], cache=cache)
    assert error(borrower(x[:, 7:], cache=cache), y[:, 7:]) < 1e-6
    with pytest.raises(ValueError, match="k_weight is absent"):
        attnc.Layer((q_w, None, None), proj_w, 2)
    with pytest.raises(ValueError, match="k_weight is given"):
        attnc.Layer((q_w, k_w, v_w), proj_w, 2, borrows_cache=True)


def test_a_context_replaces_what_a_cache_holds():
    layer = attnc.Layer(
        (torch.randn(16, 16), *torch.randn(2, 16, 10)), torch.randn(16, 16), 2, cross=True
    )
    x, first, second = torch.randn(2, 3, 16), torch.randn(2, 9, 10), torch.randn(2, 5, 10)
    cache = layer.cache(2, 9)
    with pytest.raises(ValueError, match="needs a context"):
        layer(x, cache=cache)
    for context in (first, second):
        expected = layer(x, context=context)
        assert error(layer(x, context=context, cache=cache), expected) < 1e-6
        assert error(layer(x, cache=cache), expected) < 1e-6
    with pytest.raises(ValueError, match=r"it must be \[2, length, 10\]"):
        layer(x, context=first[:1])


def test_beams_go_on_from_their_sources():
    layer = attnc.Layer(torch.randn(96, 32) / 5, torch.randn(32, 32), 1, rotary="halves")
    x, sources = torch.randn(3, 6, 32), torch.tensor([2, 0, 0])
    for dtype in ("f32", "i8", "q4_0"):
        reordered, direct = (layer.cache(3, 6, dtype) for _ in range(2))
        layer(x[:, :5], cache=reordered)
        reordered.reorder(sources)
        layer(x[sources, :5], cache=direct)
        assert torch.equal(layer(x[:, 5:], cache=reordered), layer(x[:, 5:], cache=direct))


def test_the_command_takes_a_scale_and_a_rotary_embedding(tmp_path):
    qkv, proj, x, positions = (
        torch.randn(48, 16) / 4,
        torch.randn(16, 16),
        torch.randn(9, 16),
        torch.randperm(9),
    )
    save_file({"qkv.weight": qkv, "proj.weight": proj}, tmp_path / "w")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "p.npy", positions)
    flags = "--scale 0.2 --rotary interleaved --rotary-base 50 --rotary-dim 4 --positions p.npy"
    cli(*f"layer --weights w --heads 2 --input x.npy -o y.npy {flags}".split(), cwd=tmp_path)
    layer = attnc.Layer(qkv, proj, 2, scale=0.2, rotary="interleaved", rotary_base=50, rotary_dim=4)
    assert np.array_equal(np.load(tmp_path / "y.npy"), layer(x, positions=positions))


def by_pytorch(module, x, context, positions, mask, gates):
    q = module.qkv(x)[..., :48]
    k, v = module.qkv(x if context is None else context)[..., 48:].chunk(2, -1)
    q, k, v = (heads_of(each, 8) for each in (q, k, v))
    if module.rotary:
        q, k = (turned(each, positions, module.rotary, powers(50, 6)) for each in (q, k))
    out = scaled_dot_product_attention(
        q, k, v, mask if context is not None else mask.tril(), enable_gqa=True
    )
    return module.proj((out * gates[:, None, None]).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("pruned", [[], [1, 3, 4, 5], [0]])
@pytest.mark.parametrize("rotary", [None, "halves", "interleaved"])
def test_the_module_trains_with_grouped_heads_rotation_masks_and_a_context(rotary, pruned):
    options = {"rotary": rotary, "rotary_base": 50, "rotary_dim": 6} if rotary else {}
    module = attnc.torch.MultiHeadAttention(48, 6, bias=True, kv_heads=2, **options)
    exact = copy.deepcopy(module).double()
    module.prune_heads(pruned)
    x, context = torch.randn(2, 9, 48), None if rotary else torch.randn(2, 13, 48)
    positions = torch.randint(500, (2, 9)) if rotary else None
    mask = torch.rand(2, 6, 9, 9 if rotary else 13) < 0.7
    mask[..., 0] = True
    gates = torch.tensor([float(head not in pruned) for head in range(6)])

    inputs = [each.requires_grad_() for each in (x, context) if each is not None]
    expected = by_pytorch(
        exact, x.double(), None if rotary else context.double(), positions, mask, gates
    )
    given = {"mask": mask, "context": context, "positions": positions}
    y, d_y = module(x, **given), torch.randn(2, 9, 48)
    assert error(y, expected) < 1e-5
    ours, theirs = (
        torch.autograd.grad(
            out, inputs + ([] if pruned else [m.qkv.weight, m.proj.weight]), d_y.to(out)
        )
        for m, out in ((module, y), (exact, expected))
    )
    assert max(map(error, ours, theirs)) < 1e-5
    with torch.no_grad():
        assert error(module(x, **given), expected) < 1e-5


def test_a_converted_module_attends_to_a_context():
    source = torch.nn.MultiheadAttention(32, 4)
    x, context = torch.randn(5, 2, 32), torch.randn(8, 2, 32)
    module = attnc.torch.MultiHeadAttention.from_torch(source)
    assert error(module(x, context=context), source(x, context, context)[0]) < 1e-5
    with pytest.raises(ValueError, match="neither causal nor rotary"):
        module(x, causal=True, context=context)


LINEAR = {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"kv_heads": 0}, ValueError, "kv_heads is 0"),
        ({"gates": [1.0]}, ValueError, r"gates has shape \[1\]; it must be \[2\]"),
        ({"q_norm": [1.0] * 32}, ValueError, r"q_norm has shape \[32\]; it must be \[16\]"),
        ({"k_norm": [1.0] * 16, "norm_epsilon": 0}, ValueError, "norm_epsilon is 0"),
        ({"softcap": 1e-50}, ValueError, "softcap is 0"),
        ({"cross": "yes"}, TypeError, "cross is 'yes'"),
        ({"rotary": "half"}, ValueError, "rotary is 'half'; it must be one of halves, interleaved"),
        ({"rotary_dim": 8, "rotary_frequencies": [1.0] * 8}, ValueError, r"it must be \[4\]"),
        ({"rotary_scaling": {"factor": 2}}, ValueError, "has no rope_type"),
        ({"rotary_scaling": {"type": "dynamic"}}, ValueError, "rope_type is 'dynamic'"),
        ({"rotary_scaling": LINEAR | {"mscale": 1}}, TypeError, "mscale"),
        ({"rotary_scaling": LINEAR | {"factor": -1}}, ValueError, "factor is -1"),
    ],
)
def test_a_bad_setting_is_named(settings, kind, message):
    with pytest.raises(kind, match=message):
        attnc.Layer(normal(96, 32), normal(32, 32), 2, **{"rotary": "halves"} | settings)


def test_a_layer_keeps_its_own_copy_of_each_list():
    gates, x = [1.0, 0.5], normal(5, 32)
    layer = attnc.Layer(normal(96, 32), normal(32, 32), 2, gates=gates)
    gates[0] = 9.0
    assert error(pickle.loads(pickle.dumps(layer))(x), layer(x)) == 0
