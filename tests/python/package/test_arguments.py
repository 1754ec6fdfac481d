"""Arguments that could be read as something else, changed too late, or copied for nothing."""

import tracemalloc

import numpy as np
import pytest
import torch

import attnc
from attnc.torch import MultiHeadAttention
from attnc.torch import scaled_dot_product_attention as sdpa
from support import error, normal, qkv, reference, reference_weights

Q, K, V = qkv()
WEIGHTS = attnc.LayerWeights(normal(96, 32), normal(32, 32), 2)


def leaves():
    return [torch.from_numpy(x).requires_grad_() for x in (Q, K, V)]


INDEXED = {
    "heads": lambda x: attnc.attention_weights(Q, K, heads=x),
    "rows": lambda x: attnc.attention_weights(Q, K, rows=x),
    "kv_lengths": lambda x: attnc.attention(Q, K, V, kv_lengths=x),
    "recorded": lambda x: attnc.attention(*leaves(), kv_lengths=x),
    "q_offsets": lambda x: attnc.attention(Q, K, V, q_offset=x),
    "q_offset": lambda x: attnc.attention(Q, K, V, q_offset=x[1]),
    "recorded q_offset": lambda x: attnc.attention(*leaves(), q_offset=x[1]),
    "window": lambda x: attnc.attention(Q, K, V, window=(x[0], x[1])),
    "q_starts": lambda x: attnc.attention(Q[:1], K[:1], V[:1], q_starts=x),
    "page_table": lambda x: attnc.attention(Q, K, V, page_table=[x, x], kv_lengths=[1, 1]),
    "keys": lambda x: attnc.attention_statistics(Q[:1, :, :1], K[:1], keys=[[x]]),
    "starts": lambda x: WEIGHTS.layer()(normal(1, 32), starts=x),
    "kept_heads": lambda x: attnc.Layer(normal(96, 32), normal(32, 32), 2, kept_heads=x),
    "prune": lambda x: WEIGHTS.prune(x[1:]),
    "prune_heads": lambda x: MultiHeadAttention(32, 4).prune_heads(x),
    "truncate": lambda x: WEIGHTS.layer().cache(2, 4).truncate(x[1], 0),
}


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: [0, x[1]]])
@pytest.mark.parametrize("name", INDEXED)
def test_booleans_are_not_indices(name, kind):
    with pytest.raises(TypeError, match="boolean"):
        INDEXED[name](kind([False, True]))


def test_a_state_cannot_keep_heads_by_booleans():
    layer = MultiHeadAttention(32, 2)
    with pytest.raises(TypeError, match="boolean"):
        layer.load_state_dict(layer.state_dict() | {"kept_heads": torch.tensor([False, True])})


@pytest.fixture(scope="module")
def clashing(tmp_path_factory):
    """Its params are named as Python's arguments, a keyword of the language, and an option."""
    (spec := tmp_path_factory.mktemp("spec") / "clash.toml").write_text(
        "name = 'clash'\nhead_dim = 64\nbackward = true\n"
        "score = 's * v * out * x * self * lambda * params * sinks'\nmask = 'shown[k] != 0'\n"
        "[params]\nshown = 'i32[]'\nparams = 1\n"
        + "".join(f"{name} = 1.0\n" for name in ("v", "out", "x", "self", "lambda", "sinks"))
    )
    return attnc.compile(spec)


@pytest.mark.parametrize("name", ["v", "out", "x", "self", "lambda", "params", "sinks"])
def test_a_param_may_have_the_name_of_an_argument(clashing, name):
    shown = np.arange(53) % 3 > 0  # A param's integers may be given as booleans.
    given = {"params": {name: 2}, "shown": shown}
    same = {"scale": 2 / 8, "mask": shown}
    assert error(clashing.attention(Q, K, V, **given), attnc.attention(Q, K, V, **same)) < 1e-5
    inputs = leaves()
    gradients = [
        torch.autograd.grad(kernels.attention(*inputs, **options).square().sum(), inputs)[0]
        for kernels, options in ((clashing, given), (attnc, same))
    ]
    assert error(*gradients) < 1e-5
    weights, x = (normal(192, 64) / 8, normal(64, 64)), normal(53, 64)
    y = attnc.Layer(*weights, 1, kernels=clashing)(x, **given)
    assert error(y, attnc.Layer(*weights, 1, scale=2 / 8)(x, mask=shown)) < 1e-5


def test_params_are_still_keywords_where_they_can_be(clashing):
    out = clashing.attention(q=Q, k=K, v=V, out=2.0, params=3, shown=[1])
    assert error(out, reference(Q, K, V, scale=6 / 8)) < 1e-5
    weights = clashing.attention_weights(Q, K, v=2.0, shown=[1])
    assert error(weights, reference_weights(Q, K, scale=2 / 8)) < 1e-5
    with pytest.raises(TypeError, match="'x' is given both"):
        clashing.attention(Q, K, V, x=1, params={"x": 2})
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        clashing.attention(Q, K, V, params={"y": 2})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask", normal(37, 53) > 0),
        ("mask", normal(53).astype(np.float64)),
        ("sinks", normal(4)),
        ("alibi_slopes", torch.from_numpy(normal(4))),
        ("kv_lengths", [53, 9]),
        ("kv_lengths", torch.tensor([53, 9], dtype=torch.int32)),
        ("q_offset", np.array([3, 9])),
        ("window", [9, 4]),
    ],
)
def test_an_option_may_be_refilled_before_the_backward_pass(name, value):
    inputs = leaves()
    first, second = (attnc.attention(*inputs, causal=True, **{name: value}) for _ in range(2))
    expected = torch.autograd.grad(first.square().sum(), inputs)
    value[:] = [1, 1] if isinstance(value, list) else 1
    assert all(map(torch.equal, torch.autograd.grad(second.square().sum(), inputs), expected))


@pytest.mark.parametrize("name", ["k", "mask", "sinks"])
def test_autograd_notices_a_change_to_a_saved_tensor(name):
    q, k, v = leaves()
    given = {"k": k.detach().clone(), "mask": torch.zeros(53), "sinks": torch.zeros(4)}
    out = attnc.attention(q, v=v, **given)
    given[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_describe_takes_tensors_that_require_gradients():
    options = {
        "mask": torch.zeros(53, requires_grad=True),
        "sinks": torch.zeros(4, requires_grad=True),
    }
    assert attnc.describe(*leaves(), **options) == attnc.describe(
        Q, K, V, mask=normal(53), sinks=normal(4)
    )


def largest_allocation(call):
    """By NumPy or by PyTorch, in bytes."""
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        call()
        peak = tracemalloc.get_traced_memory()[1] - before
        tracemalloc.stop()
    return max(peak, *(event.self_cpu_memory_usage for event in profile.events()), 0)


N = 1024
MASKS = {
    "over keys": lambda: normal(N, 1),
    "boolean over keys": lambda: normal(N, 1) > -1,
    "float64": lambda: normal(1, N).astype(np.float64),
    "float64 over keys": lambda: normal(N, 1).astype(np.float64),
    "strided": lambda: normal(1, 2 * N)[:, ::2],
}


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_broadcast_mask_is_not_copied_in_full(mask, kind):
    small, shape = MASKS[mask](), (1, 2, N, N)
    wide = (
        np.broadcast_to(small, shape) if kind == "numpy" else torch.from_numpy(small).expand(shape)
    )
    x = torch.from_numpy(normal(1, 2, N, 8)).requires_grad_()

    def step(mask):
        out = attnc.attention(x, x, x, mask=mask)
        with torch.no_grad():
            return out, attnc.attention(x, x, x, mask=mask), *torch.autograd.grad(out, x, x)

    assert all(map(torch.equal, step(wide), step(np.broadcast_to(small, shape).copy())))
    assert largest_allocation(lambda: step(wide)) < N * N


def test_a_mask_broadcast_over_keys_has_a_gradient_for_each():
    masks = [torch.from_numpy(normal(37, 1)).expand(37, 53) for _ in range(2)]
    masks = [masks[0].requires_grad_(), masks[1].contiguous().requires_grad_()]
    each = [
        torch.autograd.grad(attnc.attention(*leaves(), mask=m).square().sum(), m) for m in masks
    ]
    assert torch.equal(*each[0], *each[1])


@torch.no_grad()
def test_the_drop_in_and_the_module_do_not_copy_a_broadcast_mask():
    x, mask = torch.from_numpy(normal(2, 3, 1, N, 8)), torch.from_numpy(normal(2, 1, 1, N, N)) > 0
    assert largest_allocation(lambda: sdpa(x, x, x, mask)) < N * N
    layer = MultiHeadAttention(8, 4)
    layer.prune_heads([1])
    for small in (mask[0, 0], torch.from_numpy(normal(4, 1, N))):
        wide = small.expand(4, N, N)
        assert torch.equal(
            *(layer.head_outputs(x[0, 0], mask=m) for m in (wide, wide.contiguous()))
        )
        assert largest_allocation(lambda m=wide: layer.head_outputs(x[0, 0], mask=m)) < N * N
        assert largest_allocation(lambda m=wide: layer(x[0, 0], mask=m)) < N * N
