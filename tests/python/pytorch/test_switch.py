"""attnc.torch.enable: PyTorch's own functions and modules, against themselves without it."""

import copy
import functools
import itertools
import sys
import threading

import pytest
import torch
from torch import nn
from torch.func import grad, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnc.torch
from attnc.torch import disable, enable
from attnc.torch.__main__ import main
from support import BUILD, ROOT, error, run

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*nested tensors is in prototype", "ignore:.*performance drop", "error:(?s).*Overriding"
)

ENVIRONMENT = {
    "PYTHONPATH": f"{BUILD / 'python'}:{ROOT / 'tests' / 'python'}",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    yield
    disable()


def tensors(*shapes, **options):
    return [torch.randn(shape, **options) for shape in shapes]


def qkv(shape=(2, 4, 40, 16), **options):
    return tensors(shape, shape, shape, **options)


def exact(*arguments, **options):
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in arguments]
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*wide, **options).to(arguments[0].dtype)


def assert_same_with_gradients(actual, expected, inputs):
    assert error(actual, expected) < 1e-5
    d_out = torch.randn(expected.shape)
    ours, theirs = (torch.autograd.grad(y, inputs, d_out) for y in (actual, expected))
    assert max(map(error, ours, theirs)) < 1e-5


def assert_counts(calls, taken, declined=None):
    assert (calls.taken, calls.declined) == (taken, declined or {})


CALLS = {
    "plain": ([(2, 4, 9, 16)] * 3, {}),
    "causal": ([(2, 4, 9, 16), (2, 4, 20, 16), (2, 4, 20, 16)], {"is_causal": True, "scale": 0.3}),
    "grouped": ([(2, 4, 9, 16), (2, 2, 7, 16), (2, 2, 7, 16)], {"enable_gqa": True}),
    "bias": ([(2, 4, 9, 16)] * 3 + [(1, 4, 9, 9)], {}),
    "bias of rank 3": ([(2, 4, 9, 16)] * 3 + [(4, 9, 9)], {}),
    "rank 2": ([(9, 16)] * 3, {}),
    "rank 3": ([(3, 9, 16)] * 3 + [(3, 9, 9)], {}),
    "rank 5": ([(2, 3, 4, 9, 16)] * 3 + [(2, 1, 4, 9, 9)], {}),
    "broadcast": ([(1, 4, 9, 16), (3, 1, 7, 16), (3, 1, 7, 16)], {}),
    "one key head": ([(2, 4, 9, 16), (2, 1, 7, 16), (2, 1, 7, 16)], {}),
    "wider values": ([(2, 4, 9, 16), (2, 4, 7, 16), (2, 4, 7, 24)], {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_taken_with_its_gradients(name):
    shapes, options = CALLS[name]
    inputs = tensors(*shapes, requires_grad=True)
    with enable() as calls:
        out = sdpa(*inputs, **options)
        with torch.inference_mode():
            assert torch.equal(sdpa(*inputs, **options), out)
    assert_counts(calls, 2)
    assert torch.equal(out, attnc.torch.scaled_dot_product_attention(*inputs, **options))
    assert_same_with_gradients(out, exact(*inputs, **options), inputs)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("trains", [False, True])
def test_the_result_has_pytorchs_strides(name, dropout, trains):
    shapes, options = CALLS[name]
    q, *others = tensors(*shapes, requires_grad=trains)
    last = q.dim() - 1
    orders = [(*order, last) for order in itertools.permutations(range(last))][:6]
    orders.append((last, *range(last)))
    queries = [torch.empty_permuted(q.shape, order).copy_(q) for order in orders]
    for query in [*queries, queries[-2][:1].expand_as(q)]:
        expected = sdpa(query, *others, dropout_p=dropout, **options)
        with enable() as calls:
            out = sdpa(query, *others, dropout_p=dropout, **options)
        assert_counts(calls, 1)
        assert out.stride() == expected.stride()
        assert dropout or error(out, expected) < 1e-5


def test_masks_and_autocast():
    q, k, v = qkv()
    mask = torch.rand(40, 40) < 0.5
    mask[3] = False
    lowest = torch.zeros(40, 40).masked_fill(~mask, torch.finfo(torch.float32).min)
    ways = [
        lambda: sdpa(q, k, v, mask),
        lambda: sdpa(q, k, v, lowest),
        lambda: sdpa(q[:, :, :5], k, v, causal_lower_right(5, 40)),
        lambda: torch.ops.aten.scaled_dot_product_attention(q, k, v),
    ]
    expected = [way() for way in ways]
    with enable() as calls:
        assert max(error(way(), y) for way, y in zip(ways, expected, strict=True)) < 1e-5
        with torch.autocast("cpu"):
            narrow = sdpa(q, k, v, mask)
    assert_counts(calls, 5)
    assert narrow.dtype == torch.bfloat16
    assert error(narrow, expected[0]) < 1e-2


@pytest.mark.parametrize("shape", [(2, 4, 9, 16), (4, 9, 16)])
@pytest.mark.parametrize("is_from_inference", [False, True])
def test_a_boolean_mask_may_change_before_the_backward_pass(shape, is_from_inference):
    inputs = qkv(shape, requires_grad=True)
    with torch.inference_mode(is_from_inference):
        mask = torch.rand(9, 9) < 0.7
    expected = exact(*inputs, mask)
    with enable() as calls:
        out = sdpa(*inputs, mask.expand(*shape[:-1], 9))
    with torch.inference_mode(is_from_inference):
        mask.fill_(True)
    assert_counts(calls, 1)
    assert_same_with_gradients(out, expected, inputs)


@pytest.mark.parametrize(("width", "dropout"), [(16, 1e-9), (24, 0)])
def test_a_result_that_pytorch_does_not_save_may_change_in_place(width, dropout):
    inputs = tensors((2, 4, 9, 16), (2, 4, 7, 16), (2, 4, 7, width), requires_grad=True)
    expected = sdpa(*inputs, dropout_p=dropout).mul_(2)
    with enable() as calls:
        out = sdpa(*inputs, dropout_p=dropout).mul_(2)
    assert_counts(calls, 1)
    assert_same_with_gradients(out, expected, inputs)


def test_a_row_of_the_lowest_number_has_the_exact_gradients():
    inputs, mask = qkv(requires_grad=True), torch.zeros(40, 40)
    mask[3] = torch.finfo(torch.float32).min
    expected = exact(*inputs, mask)
    with enable():
        assert_same_with_gradients(sdpa(*inputs, mask), expected, inputs)


def test_dropout_follows_the_generator():
    q, k, _ = qkv()
    results = []
    with enable() as calls:
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            results.append(sdpa(q, k, torch.eye(40).expand(2, 4, 40, 40), dropout_p=0.25))
    assert_counts(calls, 3)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert (results[0] == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = tensors((3, 2, 16), (8, 2, 16), requires_grad=True)
    x = torch.nested.as_nested_tensor(parts, layout=layout).transpose(1, 2)
    with enable() as calls:
        out = sdpa(x, x, x).transpose(1, 2)
    assert_counts(calls, 1)
    expected = [exact(*[part.transpose(0, 1)] * 3).transpose(0, 1) for part in parts]
    assert_same_with_gradients(torch.cat(out.unbind()), torch.cat(expected), parts)


class Wrapped(torch.Tensor):
    """A subclass that, like most, knows only PyTorch's operators."""

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator.namespace == "aten"
        return operator(*(getattr(x, "inner", x) for x in args), **(kwargs or {}))


def under_math(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*inputs)


def flops(*inputs):
    with FlopCounterMode(display=False) as counter:
        sdpa(*inputs, dropout_p=0.5)
    return torch.tensor(counter.get_total_flops())


DECLINED = {
    "float64": lambda *inputs: sdpa(*(x.double() for x in inputs)),
    "head dimension over 576": lambda *inputs: sdpa(*(x.repeat(1, 1, 1, 37) for x in inputs)),
    "forward mode": lambda q, k, v: jvp(lambda x: sdpa(x, k, v[..., :8]), (q,), (k,))[1],
    "device meta": lambda *inputs: torch.tensor(sdpa(*(x.to("meta") for x in inputs)).shape),
    "sdpa_kernel": under_math,
    "tensor subclass": lambda *inputs: sdpa(*map(Wrapped, inputs)),
    "counting FLOPs": flops,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_attnc_lacks_is_pytorchs(reason):
    inputs = qkv()
    with enable() as calls:
        out = DECLINED[reason](*inputs)
    assert_counts(calls, 0, {reason: 1})
    assert torch.equal(out, DECLINED[reason](*inputs))


def test_invalid_calls_raise_pytorchs_errors():
    q, k, v = qkv()
    for arguments, options in [
        ((q, k.half(), v), {}),
        ((q, k[..., :8], v), {}),
        ((q, k[:, :2], v[:, :2]), {}),
        ((q[0, 0, 0], k, v), {}),
        ((q, k, v, torch.ones(40, 7, dtype=torch.bool)), {}),
        ((q, k, v, torch.zeros(40, 40).half()), {}),
        ((q[0], k[0], v[0], torch.zeros(40, 40)), {"is_causal": True}),
        ((q, k, v), {"dropout_p": 1.5}),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            sdpa(*arguments, **options)
        with enable() as calls, pytest.raises(RuntimeError) as ours:
            sdpa(*arguments, **options)
        assert str(ours.value) == str(theirs.value)
        assert_counts(calls, 0, {"invalid arguments": 1})


def penalty(out, inputs):
    first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return sum(x.square().sum() for x in first)


@pytest.mark.parametrize("name", ["causal", "grouped", "rank 3"])
def test_second_derivatives_are_pytorchs(name):
    shapes, options = CALLS[name]
    inputs = tensors(*shapes, requires_grad=True)
    with enable() as calls:
        ours = torch.autograd.grad(penalty(sdpa(*inputs, **options), inputs), inputs)
    assert_counts(calls, 1, {"second derivative": 1})
    theirs = torch.autograd.grad(penalty(exact(*inputs, **options), inputs), inputs)
    assert max(map(error, ours, theirs)) < 1e-5


def test_a_second_derivative_drops_the_same_weights():
    q, k, v = inputs = qkv((2, 4, 9, 16), requires_grad=True)
    identity = torch.eye(9).expand(2, 4, 9, 9)
    with enable():
        torch.manual_seed(1)
        kept = sdpa(q, k, identity, dropout_p=0.5) != 0
        torch.manual_seed(1)
        out = sdpa(q, k, v, dropout_p=0.5)
    expected = (exact(q, k, identity) * kept * 2) @ v
    ours, theirs = (torch.autograd.grad(penalty(y, inputs), inputs) for y in (out, expected))
    assert max(map(error, ours, theirs)) < 1e-5


TRANSFORMS = {
    "vmap": lambda f, x: vmap(f)(x),
    "per-sample gradients": lambda f, x: vmap(grad(f))(x),
    "gradient of vmap": lambda f, x: grad(lambda x: vmap(f)(x).sum())(x),
    "jacrev twice": lambda f, x: jacrev(jacrev(f))(x),
    "batched jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "batched hessian": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    x = torch.randn(2, 3, 4)
    with enable() as calls:
        out = TRANSFORMS[name](lambda x: sdpa(x, x.cos(), x).sin().sum(), x)
    assert calls.taken == 1
    assert error(out, TRANSFORMS[name](lambda x: exact(x, x.cos(), x).sin().sum(), x)) < 1e-5


def encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options.get("norm_first"))


PADDING = torch.arange(9) >= torch.tensor([[9], [4], [1]])
AHEAD = torch.ones(9, 9, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"src_key_padding_mask": PADDING.flip(1)},
        {"mask": AHEAD},
        {"mask": AHEAD, "src_key_padding_mask": PADDING},
        {"mask": (torch.arange(12)[:, None, None] % 2 == 0) & AHEAD},
        {"mask": AHEAD * -3.0},
    ],
)
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoder_in_training_and_on_its_fast_path(masks, norm_first):
    model, x = encoder(norm_first=norm_first), torch.randn(3, 9, 32, requires_grad=True)
    with enable() as calls:
        out = model(x, **masks)
    assert_counts(calls, 2)
    assert_same_with_gradients(
        out, model(x, **masks), [x, model.layers[0].self_attn.in_proj_weight]
    )
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            with enable() as calls:
                out = model.eval()(x, **masks)
            assert_counts(calls, 2)
            assert error(out, model(x, **masks)) < 1e-5


@torch.no_grad()
def test_the_fast_path_leaves_what_attnc_lacks():
    module, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(3, 9, 32)
    wide, y = copy.deepcopy(module).double(), x.double()
    with enable() as calls:
        weights = module(x, x, x)[1]
        out, nothing = wide(y, y, y, need_weights=False)
        assert module(*[x[:0]] * 3, need_weights=False)[0].shape == (0, 9, 32)
        with torch.autocast("cpu"):
            narrow = module(x, x, x, need_weights=False)[0]
    assert_counts(calls, 2, {"attention weights": 1, "float64": 1})
    assert nothing is None
    assert torch.equal(weights, module(x, x, x)[1])
    assert torch.equal(out, wide(y, y, y, need_weights=False)[0])
    assert error(narrow, out) < 2e-2


def test_a_whole_transformer():
    model = nn.Transformer(32, 4, 1, 2, 48, dropout=0, batch_first=True)
    x, y = tensors((3, 9, 32), (3, 5, 32), requires_grad=True)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(5),
        "memory_key_padding_mask": PADDING,
    }
    with enable() as calls:
        out = model(x, y, **masks)
    assert_counts(calls, 5)
    assert_same_with_gradients(out, model(x, y, **masks), [x, y])


def hooks():
    """All that the switch changes."""
    names = ("scaled_dot_product_attention", "_native_multi_head_attention")
    tables = [
        torch._C._dispatch_dump(f"aten::{name}") for name in (*names, "_flash_attention_forward")
    ]
    checkpoints = sys.modules["torch.utils.checkpoint"]
    methods = checkpoints.CheckpointFunction.forward, checkpoints._CheckpointFrame.__init__
    return tables, methods, torch.compiler.config.cache_key_tag


def test_blocks_nest_and_leave_pytorch_as_it_was():
    inputs, before = qkv((1, 2, 64, 64)), hooks()
    theirs = sdpa(*inputs)
    plain, narrow = (
        attnc.torch.scaled_dot_product_attention(*inputs, arithmetic=each) for each in (None, "i16")
    )
    assert not torch.equal(plain, narrow)
    outer = enable()
    with pytest.raises(KeyError), enable(arithmetic="i16") as inner:
        assert torch.equal(sdpa(*inputs), narrow)
        raise KeyError
    assert torch.equal(sdpa(*inputs), plain)
    with enable():
        disable()
        assert hooks() == before
    assert torch.equal(sdpa(*inputs), theirs)
    assert (outer.taken, inner.taken, hooks()) == (2, 1, before)
    with pytest.raises(ValueError, match="arithmetic is 'i4'"):
        enable(arithmetic="i4")
    assert hooks() == before


def test_a_tolerance_reaches_decode():
    q, k, v = tensors((1, 2, 1, 64), (1, 2, 4096, 64), (1, 2, 4096, 64))
    q *= 4
    with enable(tolerance=0.05):
        out = sdpa(q, k, v)
    assert torch.equal(out, attnc.attention(q, k, v, tolerance=0.05))
    assert not torch.equal(out, attnc.attention(q, k, v))
    with pytest.raises(ValueError, match="tolerance is 2; it must be from 0 to 1"):
        enable(tolerance=2)


def test_threads_attend_while_the_switch_turns():
    inputs, before = qkv(), hooks()
    expected, errors = sdpa(*inputs), []

    def work(count):
        for _ in range(count):
            errors.append(error(sdpa(*inputs), expected))

    def start(count):
        threads = [threading.Thread(target=work, args=[count]) for _ in range(4)]
        for thread in threads:
            thread.start()
        return threads

    with enable() as calls:
        for thread in start(50):
            thread.join()
    assert_counts(calls, 200)
    threads = start(200)
    while any(thread.is_alive() for thread in threads):
        with enable():
            work(1)
    assert len(errors) >= 1000
    assert max(errors) < 1e-5
    enable().remove()
    assert hooks() == before


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_on", [(True, False), (True, True), (False, True)])
def test_a_checkpoint_repeats_the_attention_of_its_first_run(reentrant, is_on):
    inputs = qkv(requires_grad=True)
    attend = functools.partial(sdpa, dropout_p=0.5)

    def gradients(function, forward_is_on, backward_is_on):
        torch.manual_seed(1)
        (enable if forward_is_on else disable)()
        out = function(*inputs)
        (enable if backward_is_on else disable)()
        out.sin().sum().backward()
        results = [x.grad for x in inputs]
        for x in inputs:
            x.grad = None
        return results

    saving = functools.partial(checkpoint, attend, use_reentrant=reentrant)
    assert all(map(torch.equal, gradients(saving, *is_on), gradients(attend, is_on[0], False)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiled_graph_is_counted_and_takes_the_options_of_each_run(mode):
    inputs = qkv((2, 64, 2, 64), requires_grad=True)

    def attend(*inputs):
        return (
            sdpa(*(x.transpose(1, 2) for x in inputs), is_causal=True).transpose(1, 2).view(2, -1)
        )

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with mode():
        compiled(*inputs)  # This leaves PyTorch's own choice of kernels in its caches.
        torch.compiler.reset()
        with enable(arithmetic="i16") as calls:
            narrow = [compiled(*inputs) for _ in range(3)]
            assert_counts(calls, 3)
            assert torch.equal(narrow[0], attend(*inputs))
        out, expected = compiled(*inputs), attend(*inputs)
    assert error(out, expected) < 1e-5 < error(narrow[0], expected)
    if out.requires_grad:
        assert_same_with_gradients(out, expected, inputs)


def test_an_exported_program_has_only_pytorchs_operators():
    x = torch.randn(3, 9, 32)
    with enable() as calls:
        program = torch.export.export(nn.TransformerEncoderLayer(32, 4, 48, dropout=0), (x,))
        assert "attnc" not in program.graph_module.code
        assert (
            "attnc"
            not in torch.fx.experimental.proxy_tensor.make_fx(lambda x: sdpa(x, x, x))(x).code
        )
        assert calls.taken == 0
        program.module()(x)
    assert calls.taken == 1


@pytest.mark.skipif(
    not hasattr(nn.attention, "register_flash_attention_impl"), reason="PyTorch has no such list"
)
def test_pytorchs_list_of_implementations_turns_the_switch():
    inputs = qkv()
    theirs = sdpa(*inputs)
    nn.attention.activate_flash_attention_impl("attnc")
    ours = sdpa(*inputs)
    nn.attention.restore_flash_attention_impl()
    assert torch.equal(ours, attnc.torch.scaled_dot_product_attention(*inputs))
    assert not torch.equal(ours, theirs)
    assert torch.equal(sdpa(*inputs), theirs)


PROGRAM = """
import multiprocessing, os, subprocess, sys

assert "torch" not in sys.modules or __name__ != "__main__"
import torch

def work(dtype):
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 5, 8, dtype=dtype))

if __name__ == "__main__":
    print(sys.argv[1:], os.environ["OWN_STARTUP"], sys.flags.dont_write_bytecode)
    work(torch.float32)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(work, [torch.float32, torch.float32, torch.float64])
    subprocess.check_call([sys.executable, "-c", "import sys; assert 'torch' not in sys.modules"])
    sys.exit(3)
"""


def test_the_command_runs_a_program_and_its_workers(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_STARTUP'] = 'ran'")
    env = ENVIRONMENT | {"PYTHONPATH": f"{BUILD / 'python'}:{tmp_path}"}
    command = sys.executable, "-Bm", "attnc.torch", "program.py", "-m", "--", "--arithmetic"
    assert run(*command, cwd=tmp_path, env=env, status=3, timeout=300).splitlines() == [
        "['-m', '--', '--arithmetic'] ran 1",
        "attnc: 5 calls taken, 2 declined (float64: 2)",
    ]


def test_the_command_runs_a_module_with_an_arithmetic(tmp_path):
    (tmp_path / "narrow.py").write_text(
        "import attnc.torch, torch\n"
        "q = torch.randn(1, 1, 64, 64)\n"
        "out = attnc.torch.scaled_dot_product_attention(q, q, q, arithmetic='i16')\n"
        "assert torch.equal(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))"
    )
    command = (
        sys.executable,
        "-m",
        "attnc.torch",
        "--arithmetic=i16",
        "--tolerance=0",
        "-m",
        "narrow",
    )
    assert run(*command, cwd=tmp_path, env=ENVIRONMENT) == "attnc: 1 calls taken, 0 declined\n"


def test_the_command_says_where_pythons_flags_go(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["attnc.torch", "-u", "program.py"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "-u; Python's own flags go before" in capsys.readouterr().err


def test_a_part_of_pytorchs_own_samples():
    script = ROOT / "tests" / "python" / "pytorch" / "opinfo.py"
    assert "60 samples agree" in run(sys.executable, script, "--count", 60, env=ENVIRONMENT)
