"""What PyTorch's scaled_dot_product_attention takes besides dense tensors and eager calls."""

import functools

import pytest
import torch
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import attnc
from attnc.torch import MultiHeadAttention
from attnc.torch import scaled_dot_product_attention as sdpa
from support import error

pytestmark = pytest.mark.filterwarnings(
    "ignore:Lower right causal",
    "ignore:.*nested tensors is in prototype",
    "ignore:.*performance drop",
)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(f):
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def exact(q, k, v, mask=None, **options):
    mask = mask.double() if type(mask) is torch.Tensor and mask.is_floating_point() else mask
    return torch_sdpa(q.double(), k.double(), v.double(), mask, **options).float()


def assert_same_with_gradients(actual, expected, inputs):
    assert error(actual, expected) < 1e-5
    d_out = torch.randn(expected.shape)
    for a, b in zip(
        *(torch.autograd.grad(y, inputs, d_out) for y in (actual, expected)), strict=True
    ):
        assert error(a, b) < 1e-5


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(4, 9), (9, 9), (9, 4), (2, 70)])
def test_a_causal_bias(bias, queries, keys):
    inputs = [torch.randn(2, 2, n, 32, requires_grad=True) for n in (queries, keys, keys)]
    mask = bias(queries, keys)
    assert_same_with_gradients(sdpa(*inputs, mask), exact(*inputs, mask._materialize()), inputs)


def test_a_causal_bias_is_an_offset_and_must_fit():
    q, k = torch.randn(1, 2, 4, 32), torch.randn(1, 2, 9, 32)
    mask = causal_lower_right(4, 9)
    assert torch.equal(sdpa(q, k, k, mask), attnc.attention(q, k, k, causal=True))
    assert torch.equal(compiled(sdpa)(q, k, k, mask), sdpa(q, k, k, mask))
    with pytest.raises(ValueError, match="is for 4 queries and 9 keys, but there are 9 and 9"):
        sdpa(k, k, k, mask)
    with pytest.raises(ValueError, match="is_causal must be False"):
        sdpa(q, k, k, mask, is_causal=True)


def sequences(lengths, *shape):
    return [torch.randn(n, *shape, requires_grad=True) for n in lengths]


def nested(parts, layout=torch.jagged):
    """[batch, heads, length, dim], from a [length, heads, dim] for each sequence."""
    return torch.nested.as_nested_tensor(parts, layout=layout).transpose(1, 2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("layout", "wrap"),
    [(torch.jagged, lambda f: f), (torch.jagged, compiled), (torch.strided, lambda f: f)],
)
def test_nested_tensors(layout, wrap, causal):
    parts = sequences([3, 40, 2], 4, 32), *(sequences([5, 33, 9], 2, d) for d in (32, 24))
    options = {"is_causal": causal, "enable_gqa": True}
    out = wrap(sdpa)(*(nested(each, layout) for each in parts), **options)
    assert out.layout == layout
    each = [exact(*(x.transpose(0, 1) for x in one), **options) for one in zip(*parts, strict=True)]
    inputs = [x for part in parts for x in part]
    assert_same_with_gradients(torch.cat(out.unbind(), 1), torch.cat(each, 1), inputs)


def test_a_jagged_result_has_the_sizes_of_its_query():
    x = nested(sequences([3, 8], 2, 32))
    assert error((sdpa(x, x, x) + x).values(), (torch_sdpa(x, x, x) + x).values()) < 1e-5
    batches = x.transpose(1, 2)
    assert error(*(f(batches, batches, batches).values() for f in (sdpa, torch_sdpa))) < 1e-5
    headless = torch.nested.as_nested_tensor(parts := sequences([3, 8], 32), layout=torch.jagged)
    expected = torch.cat([exact(part, part, part) for part in parts])
    assert error(sdpa(headless, headless, headless).values(), expected) < 1e-5


def test_jagged_tensors_with_gaps():
    padded = torch.randn(2, 9, 2, 32, requires_grad=True)
    starts, lengths = torch.tensor([1, 3]), torch.tensor([4, 5])
    holed = padded.masked_fill((torch.arange(9) % 8 == 0)[:, None, None], torch.nan)
    x = torch.nested.narrow(holed, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)
    parts = padded[0, 1:5].transpose(0, 1), padded[1, 3:8].transpose(0, 1)
    expected = torch.cat([exact(part, part, part) for part in parts], 1)
    values = sdpa(x, x, x).values()
    assert_same_with_gradients(torch.cat([values[:, 1:5], values[:, 12:17]], 1), expected, [padded])


def test_nested_tensors_that_do_not_fit_are_refused():
    x, other = (nested(sequences(lengths, 2, 32)) for lengths in ([3, 8], [8, 3]))
    with pytest.raises(ValueError, match="value must have the offsets and lengths of key"):
        sdpa(x, x, other)
    with pytest.raises(ValueError, match="nested tensors take none"):
        sdpa(x, x, x, torch.zeros(1))
    with pytest.raises(TypeError, match="key must be a nested tensor"):
        sdpa(x, torch.randn(2, 2, 8, 32), x)


def test_autocast_leaves_alone_what_pytorchs_does():
    q = torch.randn(1, 2, 9, 32)
    with torch.autocast("cpu"):
        assert sdpa(q, q.half(), q).dtype == torch.bfloat16
        assert sdpa(*[q.to("meta")] * 3).dtype == torch_sdpa(*[q.to("meta")] * 3).dtype
        for dtype in (torch.float64, torch.int32):
            with pytest.raises(TypeError, match=f"query has type {dtype}"):
                sdpa(*[q.to(dtype)] * 3)


def loss(attend, *inputs):
    return attend(*inputs).sin().sum()


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0), (0, None, None, None), (None, 1, 2, None), (None, None, None, 1)],
    ids=str,
)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f, axes: lambda *x: [vmap(f, axes)(*x)], id="vmap"),
        pytest.param(
            lambda f, axes: vmap(grad(functools.partial(loss, f), (0, 1, 2)), axes), id="qkv"
        ),
        pytest.param(lambda f, axes: vmap(grad(functools.partial(loss, f), (3,)), axes), id="mask"),
        pytest.param(
            lambda f, axes: grad(functools.partial(loss, vmap(f, axes)), (0, 1, 2, 3)), id="outer"
        ),
    ],
)
def test_vmap_and_grad(transform, batch, axes):
    shapes = [(batch, 2, 5, 32), (batch, 2, 7, 32), (batch, 2, 7, 32), (5, 7)]
    inputs = [
        torch.randn(shape if axis is None else (*shape[:axis], 3, *shape[axis:]))
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = transform(exact, axes)(*inputs)
    for a, b in zip(transform(sdpa, axes)(*inputs), expected, strict=True):
        assert error(a, b) < 1e-5


def test_other_transforms():
    x = torch.randn(1, 1, 3, 8)

    def ours(x):
        return sdpa(x, x, x)

    jacobian = torch.autograd.functional.jacobian(lambda x: exact(x, x, x), x)
    assert error(jacrev(ours)(x), jacobian) < 1e-5
    assert error(torch.func.vjp(ours, x)[1](x)[0], torch.tensordot(x, jacobian, 4)) < 1e-5
    assert torch.equal(torch.func.functionalize(ours)(x), ours(x))
    gradient = grad(functools.partial(loss, ours))
    assert error(compiled(vmap(gradient))(x[None])[0], gradient(x)) < 1e-6
    with pytest.raises(NotImplementedError, match="differentiate twice"):
        grad(lambda x: gradient(x).sum())(x)
    for f in (ours, vmap(ours), gradient):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jvp(f, (x,), (x,))


def test_an_outer_level_keeps_its_gradient():
    x, gain = torch.randn(1, 2, 5, 8, requires_grad=True), torch.tensor(2.0)
    inner = [grad(lambda gain, f=f: (f(x, x, x) * gain).sin().sum())(gain) for f in (sdpa, exact)]
    assert_same_with_gradients(*inner, [x])


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_vmap_follows_its_rule_for_randomness(wrap):
    x = torch.randn(1, 2, 9, 32).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        gradient = grad(lambda x: sdpa(x, x, x, dropout_p=0.5).sum())
        first, second = wrap(vmap(gradient, randomness=randomness))(x)
        assert torch.equal(first, second) == (randomness == "same")


def test_vmap_over_lists_and_sinks():
    x, sinks, lengths = torch.randn(2, 2, 9, 32), torch.randn(3, 2), torch.randint(1, 9, (3, 2))

    def total(sinks, lengths):
        return attnc.attention(x, x, x, sinks=sinks, kv_lengths=lengths).sin().sum()

    expected = torch.stack([grad(total)(*each) for each in zip(sinks, lengths, strict=True)])
    assert torch.equal(vmap(grad(total))(sinks, lengths), expected)


def test_the_module_gives_a_gradient_for_each_sample():
    layer, x = MultiHeadAttention(32, 2), torch.randn(3, 5, 32)

    def total(weights, x):
        return functional_call(layer, weights, x).sin().sum()

    weights = dict(layer.named_parameters())
    each = vmap(grad(total), (None, 0))(weights, x)["qkv.weight"]
    assert error(each[1], torch.autograd.grad(total(weights, x[1]), layer.qkv.weight)[0]) < 1e-5
    with torch.no_grad():
        assert error(vmap(layer)(x), layer(x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_casts_the_mask_as_pytorchs_does(dtype):
    q, k, v = torch.randn(3, 1, 2, 9, 32)
    mask = (300 + torch.randn(9, 9)).to(dtype)  # bfloat16 rounds these to multiples of 2.
    rounded = mask if dtype == torch.float64 else mask.bfloat16()
    with torch.autocast("cpu"):
        out = sdpa(q, k, v, mask)
    assert error(out, exact(q.bfloat16(), k.bfloat16(), v.bfloat16(), rounded)) < 8e-3


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 3), (6, 2), (1, 3), (12, 4)])
def test_keys_and_values_may_have_different_counts_of_heads(key_heads, value_heads, wrap):
    inputs = [torch.randn(2, n, 9, 32, requires_grad=True) for n in (12, key_heads, value_heads)]
    out = wrap(sdpa)(*inputs, enable_gqa=True)
    assert_same_with_gradients(out, exact(*inputs, enable_gqa=True), inputs)
