"""attnc.attention as a PyTorch operator: under tracers and transforms, and on other tensors."""

import io
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import attnc
from attnc._options import OPTIONS
from attnc.torch import MultiHeadAttention
from attnc.torch import scaled_dot_product_attention as sdpa
from support import BUILD, ROOT, cli, error, normal, run

SPEC = """name = 'gained'
head_dim = 32
backward = true
score = 'window * s + bias[h][k % 4]'
mask = '(k <= q + v || all) && keep[k] != 0'
[params]
window = 1.0
v = 0
all = false
bias = 'f32[][]'
keep = 'i32[]'
"""
PARAMS = {"window": 0.7, "params": {"v": 2}, "all": False, "bias": normal(4, 4).tolist()}
PARAMS["keep"] = torch.arange(16) != 3

EVERY_OPTION = {
    "none": {},
    "band": {"causal": True, "window": (5, None), "q_offset": 2, "scale": 0.2, "threads": 1},
    "lists": {"causal": True, "q_offset": [3, 1], "kv_lengths": [16, 7], "sinks": [0, 1, 2, 0.5]},
    "tensors": {
        "causal": True,
        "q_offset": torch.tensor(4),
        "kv_lengths": torch.tensor([9, 16]),
        "alibi_slopes": torch.from_numpy(normal(4)),
        "mask": torch.from_numpy(normal(9, 16)),
        "mask_slopes": torch.tensor([1, 0.5, 0.25, 0.1]),
        "softcap": 3,
    },
    "narrow": {"arithmetic": "i8", "heads_inside": True, "tolerance": 0.01},
    "numpy": {"mask": normal(9, 16) > -1, "kv_lengths": np.array([12, 16])},
    "dropout": {"dropout": 0.3, "dropout_seed": 2**64 - 5},
    "ragged": {"q_starts": [1, 4, 8], "kv_starts": torch.tensor([0, 9, 16])},
    "paged": {"page_table": [[1, 0], [0, 0]], "kv_lengths": [20, 5]},
    "int8": {name: torch.from_numpy(normal(2, 2, 16)) / 50 for name in ("k_scales", "v_scales")},
    "blocks": {"cache_dtype": "q4_0"},
    "chosen": {"indices": torch.tensor([7, -1, 2]).expand(2, 1, 9, 3)},
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    (path := tmp_path_factory.mktemp("spec") / "gained.toml").write_text(SPEC)
    return path


def inputs_for(case="none", gradients=False, queries=9):
    batch = 1 if case == "ragged" else 2
    q, k, v = torch.randn(batch, 4, queries, 32), *torch.randn(2, batch, 2, 16, 32)
    if case == "int8":
        k, v = (k * 30).char(), (v * 30).char()
    if case == "blocks":
        k, v = attnc.quantize(k, "q4_0"), attnc.quantize(v, "q4_0")
    return tuple(x.clone().requires_grad_(gradients) for x in (q, k, v))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


TRACERS = {
    "compile": lambda f, _: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "make_fx": lambda f, inputs: make_fx(f)(*inputs),
    "export": lambda f, inputs: saved_and_loaded(torch.export.export(Calling(f), inputs)),
    "strict": lambda f, inputs: torch.export.export(Calling(f), inputs, strict=True).module(),
}


def assert_traces(tracer, attention, case, options):
    """The traced call gives the bits of a direct call on arrays that the tracer never saw."""
    trains = case not in ("paged", "int8", "blocks", "chosen")

    def attend(q, k, v):
        return attention.attention(q, k, v, return_lse=True, **options)

    traced, inputs = tracer(attend, inputs_for(case, trains)), inputs_for(case, trains)
    arrays = [x.detach().numpy() for x in inputs]
    results, expected = traced(*inputs), attend(*arrays)
    assert all(np.array_equal(a.detach(), b) for a, b in zip(results, expected, strict=True))
    if trains:
        d_out, d_lse = (normal(*x.shape) for x in expected)
        exact = attention.attention_backward(d_out, *arrays, *expected, d_lse=d_lse, **options)
        actual = torch.autograd.grad(results, inputs, list(map(torch.from_numpy, (d_out, d_lse))))
        assert all(map(np.array_equal, actual, (exact.q, exact.k, exact.v)))


def test_every_option_is_tested_and_documented():
    assert {name for options in EVERY_OPTION.values() for name in options} == set(OPTIONS)
    listed = re.findall(r"^ +([a-z_, ]+):", attnc.attention.__doc__, re.MULTILINE)
    assert set(", ".join(listed).split(", ")) == {*OPTIONS, "out"}
    manual = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in OPTIONS if f"`{name}`" not in manual] == []


def test_the_flags_of_the_command_are_options():
    flags = {name.replace("-", "_") for name in re.findall(r"--([a-z-]+)", cli("run", "--help"))}
    files = {"q", "k", "v", "output", "lse", "param", "help"}
    assert flags - set(OPTIONS) == files


@pytest.mark.parametrize("case", EVERY_OPTION)
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_take_every_option(tracer, case):
    if (tracer, case) == ("strict", "numpy"):
        pytest.skip("PyTorch's strict export turns any NumPy array into a fake tensor")
    assert_traces(TRACERS[tracer], attnc, case, EVERY_OPTION[case])


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_take_a_spec(tracer, spec):
    assert_traces(TRACERS[tracer], attnc.compile(spec), "none", PARAMS)


def test_inductor(spec):
    options = PARAMS | EVERY_OPTION["tensors"] | EVERY_OPTION["dropout"]
    assert_traces(lambda f, _: torch.compile(f, fullgraph=True), attnc.compile(spec), "", options)


def test_numbers_that_change_each_step_do_not_compile_again():
    def step(q, k, v, n):
        options = {"q_offset": n, "window": (n, 0), "kv_lengths": [n, 16], "dropout_seed": n}
        return attnc.attention(q, k, v, dropout=0.5, **options)

    compiled = torch.compile(step, fullgraph=True, backend=(counter := CompileCounter()))
    for n in range(2, 9):
        inputs = inputs_for(queries=n + 3)
        assert torch.equal(compiled(*inputs, n), step(*inputs, n))
    assert counter.frame_count == 2


def test_export_keeps_lengths_symbolic():
    def attend(q, k, v):
        n = q.shape[2]
        return attnc.attention(q, k, v, causal=True, q_offset=10 - n, kv_lengths=[n, 16])

    shapes = {2: torch.export.Dim("queries")}, None, None
    program = torch.export.export(Calling(attend), inputs_for(), dynamic_shapes=shapes)
    inputs = inputs_for(queries=5)
    assert torch.equal(program.module()(*inputs), attend(*inputs))


def test_another_process_loads_an_exported_spec(spec, tmp_path):
    kernels, inputs = attnc.compile(spec), inputs_for()
    model = Calling(lambda *x: kernels.attention(*x, **PARAMS))
    torch.export.save(torch.export.export(model, inputs), tmp_path / "model.pt2")
    torch.save((inputs, model(*inputs)), tmp_path / "data")
    code = f"""if True:
        import attnc, pytest, torch
        inputs, expected = torch.load("data")
        # The operator is first defined while Dynamo traces.
        compiled = torch.compile(attnc.attention, fullgraph=True, backend="eager")
        assert torch.equal(compiled(*inputs), attnc.attention(*inputs))
        model = torch.export.load("model.pt2").module()
        with pytest.raises(RuntimeError, match="'gained-.*call attnc.compile"):
            model(*inputs)
        attnc.compile({str(spec)!r})
        assert torch.equal(model(*inputs), expected)"""
    run(sys.executable, "-c", code, cwd=tmp_path, env={"PYTHONPATH": str(BUILD / "python")})


def test_an_eager_call_on_plain_tensors_skips_the_dispatcher(monkeypatch):
    from attnc.torch._ops import operators  # noqa: PLC0415

    inputs = inputs_for(gradients=True)
    with torch.profiler.profile() as profile:
        expected = attnc.attention(*inputs)
    assert "attnc::attention" in [event.name for event in profile.events()]
    monkeypatch.setattr(operators.attention, "overload", None)
    assert torch.equal(attnc.attention(*inputs), expected)
    monkeypatch.setattr(operators, "attend", None)
    assert torch.equal(attnc.attention(*(x.detach() for x in inputs), threads=1), expected)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("backend", "budget"), [("aot_eager", 0.0), ("aot_eager", 0.1), ("inductor", 0.0)]
)
def test_dropout_has_the_right_gradient_when_the_compiler_recomputes(backend, budget, checkpointed):
    q, k = torch.randn(2, 1, 2, 32, 32)
    values = [torch.eye(32).expand_as(q).clone().requires_grad_() for _ in range(2)]

    def attend(*values):  # The values are the identity, so each output is its weights.
        return [sdpa(q * 2, k, v, dropout_p=0.5) * 1 for v in values]

    def step(*values):
        return checkpoint(attend, *values, use_reentrant=False) if checkpointed else attend(*values)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(step, fullgraph=True, backend=backend)
        weights, d_out = compiled(*values), torch.randn(q.shape)
        gradients = torch.autograd.grad(weights, values, [d_out, d_out])
        assert not torch.equal(weights[0], weights[1])
        assert not torch.equal(weights[0], compiled(*values)[0])
    for each, gradient in zip(weights, gradients, strict=True):
        assert error(gradient, each.mT @ d_out) < 1e-5


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="this PyTorch has no budgets for regions",
)
def test_dropout_has_the_right_gradient_in_a_region_with_a_memory_budget():
    q, d_out = torch.randn(2, 1, 2, 32, 32)
    v = torch.eye(32).expand_as(q).clone().requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(v):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return sdpa(q, q, v, dropout_p=0.5) * 1

    weights = step(v)
    assert error(torch.autograd.grad(weights, v, d_out)[0], weights.mT @ d_out) < 1e-5


@pytest.mark.parametrize("tracer", TRACERS)
@torch._functorch.config.patch(activation_memory_budget=0.0)
def test_a_traced_drop_in_draws_a_new_seed_for_each_call(tracer):
    inputs = inputs_for()
    traced = TRACERS[tracer](lambda *x: sdpa(*x, dropout_p=0.5, enable_gqa=True), inputs)
    assert not torch.equal(traced(*inputs), traced(*inputs))


def test_meta_and_fake_tensors_give_shapes():
    def shapes(device):
        q, k, v = (torch.empty(2, 4, n, d, device=device) for n, d in ((9, 8), (7, 8), (7, 24)))
        out, lse = attnc.attention(q.requires_grad_(), k, v, kv_lengths=[1, 2], return_lse=True)
        with torch.no_grad():
            y = MultiHeadAttention(24, 2).to(device)(out[0]) if device == "meta" else out[0]
        results = out, lse, *torch.autograd.grad(out.sum(), q), sdpa(q, k, v, dropout_p=0.1), y
        assert all(x.device.type == device for x in results)
        return [tuple(x.shape) for x in results]

    expected = [(2, 4, 9, 24), (2, 4, 9), (2, 4, 9, 8), (2, 4, 9, 24), (4, 9, 24)]
    assert shapes("meta") == expected
    with FakeTensorMode():
        assert shapes("cpu") == expected


def test_one_meta_tensor_among_real_ones_is_refused():
    q, k, v = inputs_for()
    for name, shape in (("mask", [16]), ("sinks", [4])):
        with pytest.raises(ValueError, match=f"{name} is on the device 'meta'"):
            attnc.attention(q, k, v, **{name: torch.empty(shape, device="meta")})
    with torch.no_grad(), pytest.raises(ValueError, match="mask is on the device 'meta'"):
        MultiHeadAttention(32, 2)(q[0], mask=torch.empty(9, device="meta"))
    with pytest.raises(ValueError, match="k has head dimension 8, but q has 32"):
        attnc.attention(q.to("meta"), k[..., :8].to("meta"), v.to("meta"))


def test_a_subclass_with_operators_of_its_own_sees_the_operator():
    (q, k, v), other = inputs_for(), torch.randn(2, 4, 9, 32)
    out = attnc.attention(TwoTensor(q, other), k, v, causal=True)
    assert torch.equal(out.a, attnc.attention(q, k, v, causal=True))
    assert torch.equal(out.b, attnc.attention(other, k, v, causal=True))


def test_a_subclass_of_plain_memory_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    inputs = inputs_for()
    q, k, v = (x.as_subclass(Tagged) for x in inputs)
    assert type(attnc.attention(q, k, v)) is type(attnc.attention_weights(q, k)) is Tagged
    assert torch.equal(attnc.attention(q, k, v), attnc.attention(*inputs))


def test_what_only_looks_like_an_array_is_refused():
    q, k, v = inputs_for()
    for attend in (attnc.attention, attnc.describe):
        with pytest.raises(TypeError, match="mask is a CausalBias"):
            attend(q, k, v, mask=causal_lower_right(9, 16))
    with pytest.raises(TypeError, match="mask is a CausalBias"):
        MultiHeadAttention(32, 2)(q[0], mask=causal_lower_right(9, 9))
    with pytest.raises(TypeError, match="k is a masked array"):
        attnc.attention(q.numpy(), np.ma.masked_less(k.numpy(), 0), v.numpy())
    with pytest.raises(TypeError, match="q is sparse or nested"):
        attnc.attention(torch.nested.as_nested_tensor(q, layout=torch.jagged), k, v)


LAYER = attnc.Layer(normal(96, 32) / 6, normal(32, 32), 2)
DIRECT = {
    "weights": lambda x: attnc.attention_weights(x, x),
    "statistics": lambda x: attnc.attention_statistics(x, x).entropy,
    "merge": lambda x: attnc.merge([x, 2 * x], [x[..., 0], x[..., 1]])[0],
    "backward": lambda x: attnc.attention_backward(x, x, x, x, x / 2, x[..., 0] + 9).q,
    "layer": lambda x: LAYER(x[0]),
}


@pytest.mark.parametrize("name", DIRECT)
def test_what_is_no_operator_runs_outside_the_graph_or_is_refused(name):
    call, (x, y) = DIRECT[name], torch.randn(2, 1, 2, 9, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = torch.compile(lambda x: call(x + 1) * 2, backend="aot_eager")
        assert all(torch.equal(compiled(each), call(each + 1) * 2) for each in (x, y))
    for misuse in (
        lambda: make_fx(call)(x),
        lambda: make_fx(call, tracing_mode="fake")(x),
        lambda: torch.vmap(call)(x[None]),
        lambda: torch.func.functionalize(call)(x),
        lambda: call(TwoTensor(x, x.clone())),
    ):
        with pytest.raises(TypeError, match="this call reads memory directly"):
            misuse()


def test_a_param_alone_may_be_mapped_or_of_a_subclass(spec):
    kernels, inputs, biases = attnc.compile(spec), inputs_for(), torch.randn(2, 4, 4)

    def attend(bias):
        return kernels.attention(*inputs, **PARAMS | {"bias": bias})

    expected = torch.stack(list(map(attend, biases)))
    assert torch.equal(torch.vmap(attend)(biases), expected)
    assert torch.equal(attend(TwoTensor(*map(torch.clone, biases))).b, expected[1])
    gradient = torch.func.grad(lambda bias: attend(bias).sin().sum())
    assert torch.equal(torch.vmap(gradient)(biases), torch.stack(list(map(gradient, biases))))
