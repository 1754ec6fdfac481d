"""The module and pruning, once users have hooked, wrapped, parametrised or replaced a part."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from attnc.torch import MultiHeadAttention, fuse
from attnc.torch._fusion.weights import Packed
from support import error

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.* is deprecated", "ignore:attnc leaves a call"
)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return MultiHeadAttention(32, 4, bias=True).eval()


@pytest.fixture(params=["plain", "fused"])
def either(layer, request):
    if request.param == "fused":
        assert fuse(layer).fused == [""]
    return layer


X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))


def by_torch(layer, x):
    q, k, v = layer.qkv(x).unflatten(2, (3, len(layer.kept_heads), -1)).permute(2, 0, 3, 1, 4)
    heads = scaled_dot_product_attention(q, k, v, is_causal=True)
    return layer.proj(heads.transpose(1, 2).flatten(2))


def is_fused(layer):
    with torch.no_grad():
        layer(X)
    return isinstance(layer.qkv.weight, Packed)


class Adapted(nn.Linear):
    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.extra = nn.Linear(base.in_features, base.out_features)

    def forward(self, x):
        return super().forward(x) + self.extra(x)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not linear:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * linear(*args)


def with_forward(p):
    plain = p.forward
    p.forward = lambda x: 2 * plain(x)
    return p


def with_hook(p):
    p.register_forward_hook(lambda _module, _inputs, y: 2 * y)
    return p


def with_pre_hook(p):
    p.register_forward_pre_hook(lambda _module, inputs: inputs[0] + 1)
    return p


def with_adapter_in_a_hook(p):
    p.extra = nn.Linear(p.in_features, p.out_features)
    p.register_forward_hook(lambda module, inputs, y: y + module.extra(*inputs))
    return p


def with_tensor_subclass(p):
    p.weight = nn.Parameter(p.weight.detach().as_subclass(Doubling))
    return p


# Each maps a projection to what takes its place.
PRUNABLE = {"forward": with_forward, "hook": with_hook, "pre_hook": with_pre_hook}
UNPRUNABLE = {
    "adapter": Adapted,
    "adapter_in_a_hook": with_adapter_in_a_hook,
    "wrapper": lambda p: nn.Sequential(with_hook(p)),
    "weight_norm": parametrizations.weight_norm,
    "old_weight_norm": nn.utils.weight_norm,
    "spectral_norm": lambda p: parametrizations.spectral_norm(p).eval(),
    "masked_weight": lambda p: prune.l1_unstructured(p, "weight", 0.5),
    "masked_bias": lambda p: prune.l1_unstructured(p, "bias", 0.5),
    "tensor_subclass": with_tensor_subclass,
}
CHANGES = PRUNABLE | UNPRUNABLE
projections = pytest.mark.parametrize("name", ["qkv", "proj"])


@projections
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_projection_runs_with_and_without_gradients(either, name, change):
    layer = either
    with torch.no_grad():
        layer(X)
    setattr(layer, name, CHANGES[change](getattr(layer, name)))
    expected = by_torch(layer, X)
    assert error(layer(X), expected) < 1e-5
    with torch.no_grad():
        assert error(layer(X), expected) < 1e-5
        assert error(layer.head_outputs(X).sum(1) + layer.proj(0 * X), expected) < 1e-5


class DoublingFunctions(TorchFunctionMode):
    def __torch_function__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is linear else result


class DoublingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.ops.aten.addmm.default else result


@contextlib.contextmanager
def patched(owner, name):
    plain = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: 2 * plain(*args))
        yield


def global_hook():
    return nn.modules.module.register_module_forward_hook(
        lambda module, _inputs, y: 2 * y if isinstance(module, nn.Linear) else None
    )


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        global_hook,
        DoublingFunctions,
        DoublingOperators,
        pytest.param(lambda: patched(nn.Linear, "forward"), id="Linear.forward"),
        pytest.param(lambda: patched(nn.functional, "linear"), id="functional.linear"),
    ],
)
def test_a_change_to_every_linear_is_followed_while_it_lasts(either, change):
    layer = either
    plain = layer(X)
    with change():
        y, expected = layer(X), by_torch(layer, X)
    assert error(y, expected) < 1e-5 < error(y, plain)
    assert torch.equal(layer(X), plain)


def test_only_a_plain_layer_is_fused(layer):
    assert not is_fused(layer)
    fuse(layer)
    assert is_fused(layer)
    with layer.qkv.register_forward_hook(lambda *_: None):
        assert not is_fused(layer)
    layer.prune_heads([2])
    assert is_fused(layer.bfloat16())


@torch.no_grad()
def test_plain_projections_that_the_fused_layer_cannot_take(either):
    layer = either
    assert error(copy.deepcopy(layer).double()(X), by_torch(layer, X)) < 1e-5
    layer.proj = nn.Linear(32, 10)
    assert error(layer(X), by_torch(layer, X)) < 1e-5


@torch.no_grad()
def test_a_hook_does_not_change_which_types_are_taken(layer):
    expected = layer.bfloat16()(X)
    with_hook(layer.proj)
    assert error(layer(X), 2 * expected) < 1e-5


def test_backward_hooks_run_and_tangents_are_not_lost(layer):
    seen = []
    with layer.proj.register_full_backward_hook(lambda *_: seen.append(1)):
        layer.bfloat16()(X).sum().backward()
    assert seen == [1]
    with torch.no_grad(), forward_ad.dual_level():
        bias = forward_ad.make_dual(torch.zeros(32), torch.ones(32))
        y = torch.func.functional_call(layer, {"proj.bias": bias}, X)
        assert torch.equal(forward_ad.unpack_dual(y).tangent, torch.ones_like(X))


@torch.no_grad()
@pytest.mark.parametrize("change", ["hook", "adapter", "weight_norm"])
def test_torch_compile_follows_a_changed_projection(layer, change):
    torch.compiler.reset()
    layer.proj = CHANGES[change](layer.proj)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert error(compiled(X), by_torch(layer, X)) < 1e-5


@projections
@pytest.mark.parametrize("change", UNPRUNABLE)
def test_what_cannot_shrink_is_refused_and_nothing_changes(layer, name, change):
    smaller = copy.deepcopy(layer)
    smaller.prune_heads([1])
    setattr(layer, name, CHANGES[change](getattr(layer, name)))
    parameters, expected = list(layer.parameters()), layer(X)
    with pytest.raises(ValueError, match=f"^{name}.* first$"):
        layer.prune_heads([1])
    with pytest.raises(ValueError, match=f"^{name}.* first$"):
        layer.load_state_dict(smaller.state_dict())
    assert layer.kept_heads == [0, 1, 2, 3]
    assert all(a is b for a, b in zip(layer.parameters(), parameters, strict=True))
    assert torch.equal(layer(X), expected)


@pytest.mark.parametrize("change", PRUNABLE)
def test_pruning_keeps_hooks_and_frozen_parameters(layer, change):
    CHANGES[change](layer.qkv).weight.requires_grad_(False)
    expected = layer(X, head_gates=[1, 0, 1, 1])
    layer.prune_heads([1])
    assert error(layer(X), expected) < 1e-5
    assert [p.requires_grad for p in layer.parameters()] == [False, True, True, True]


def test_a_state_with_its_heads_out_of_order_is_refused(layer):
    state = layer.state_dict() | {"kept_heads": torch.tensor([1, 0, 2, 3])}
    with pytest.raises(ValueError, match="ascending"):
        layer.load_state_dict(state)


def test_conversion_keeps_the_state_of_each_parameter():
    source = nn.MultiheadAttention(32, 4, batch_first=True).half().eval()
    source.in_proj_weight.requires_grad_(False)
    source.out_proj.float().bias = None
    layer = MultiHeadAttention.from_torch(source)
    assert not layer.training
    for ours, theirs in zip(layer.parameters(), source.parameters(), strict=True):
        assert (ours.requires_grad, ours.dtype) == (theirs.requires_grad, theirs.dtype)
        assert torch.equal(ours, theirs)
        assert ours.data_ptr() != theirs.data_ptr()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_hook, "has hooks"),
        (with_forward, "a forward of its own"),
        (lambda source: nn.utils.weight_norm(source.out_proj), "out_proj.weight_g"),
        (lambda source: parametrizations.weight_norm(source, "in_proj_weight"), "parametrizations"),
    ],
)
def test_conversion_refuses_what_it_would_lose(change, words):
    source = nn.MultiheadAttention(32, 4)
    change(source)
    with pytest.raises(ValueError, match=words):
        MultiHeadAttention.from_torch(source)
