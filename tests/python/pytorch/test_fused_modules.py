"""PyTorch's attention module and attnc's give the same results fused as not."""

import copy

import pytest
import torch
from torch import nn

from attnc.torch import MultiHeadAttention, enable, fuse, unfuse
from support import error

pytestmark = pytest.mark.filterwarnings("error:attnc leaves a call", "ignore:.*nested tensors")

X, CONTEXT = torch.randn(2, 3, 7, 32, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(7) >= torch.tensor([[7], [4], [1]])
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pair(module, **options):
    for parameter in module.eval().parameters():
        parameter.normal_(std=0.2)
    fused = copy.deepcopy(module)
    report = fuse(fused, **options)
    assert report.fused
    assert not report.left
    return module, fused


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_module(batch_first):
    module, fused = pair(nn.MultiheadAttention(32, 4, batch_first=batch_first))
    x, context = (each if batch_first else each.transpose(0, 1) for each in (X, CONTEXT))
    masks = [
        {},
        {"key_padding_mask": PADDING},
        {"attn_mask": FUTURE, "is_causal": True},
        {"attn_mask": FUTURE, "key_padding_mask": PADDING},
        {"attn_mask": torch.randn(12, 7, 7), "key_padding_mask": -9.0 * PADDING},
    ]
    for source in (x, context, x):
        for options in masks:
            y, weights = fused(x, source, source, need_weights=False, **options)
            assert weights is None
            assert error(y, module(x, source, source, need_weights=False, **options)[0]) < 1e-5
    alone = X[1], X[0], X[0], PADDING[1], False
    assert error(fused(*alone)[0], module(*alone)[0]) < 1e-5
    apart = X[1], X[0], X[2], None, False
    with pytest.warns(UserWarning, match="different tensors"):
        assert error(fused(*apart)[0], module(*apart)[0]) < 1e-5
    with pytest.warns(UserWarning, match="need_weights"):
        assert error(fused(x, x, x)[1], module(x, x, x)[1]) < 1e-5


def test_keys_of_another_width_and_what_is_left():
    module, fused = pair(nn.MultiheadAttention(32, 4, bias=False, kdim=9, vdim=9, batch_first=True))
    call = X, *[CONTEXT[:, :5, :9]] * 2, None, False
    assert error(fused(*call)[0], module(*call)[0]) < 1e-5
    assert "add_bias_kv" in fuse(nn.MultiheadAttention(32, 4, add_bias_kv=True)).left[""]


@pytest.mark.parametrize("nested", [True, False])
def test_pytorchs_encoder_keeps_its_outputs_at_padding(nested):
    layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)
    encoder, fused = pair(nn.TransformerEncoder(layer, 2, nn.LayerNorm(32), nested))
    for options in ({}, {"src_key_padding_mask": PADDING}, {"mask": FUTURE}):
        fused.state_dict()
        for _ in range(2):
            assert error(fused(X, **options), encoder(X, **options)) < 1e-5
            assert type(fused.layers[0].self_attn.in_proj_weight) is not nn.Parameter
    compiled = torch.compile(fused, backend="eager")
    assert error(compiled(X), encoder(X)) < 1e-5
    unfuse(fused)
    assert [type(each) for each in fused.modules()] == [type(each) for each in encoder.modules()]
    assert not fused.layers[0].self_attn._forward_pre_hooks


def test_pytorchs_decoder_and_its_dropout():
    decoder, fused = pair(nn.TransformerDecoderLayer(32, 4, 16, batch_first=True))
    call = X, CONTEXT, FUTURE, None, PADDING, PADDING.flip(1)
    assert error(fused(*call), decoder(*call)) < 1e-5
    with torch.enable_grad(), pytest.raises(RuntimeError, match="unfuse"):
        fused.train()(*call)


@pytest.mark.parametrize("options", [{"kv_heads": 2, "rotary": "interleaved"}, {"bias": True}])
def test_attncs_module(options):
    module, fused = pair(MultiHeadAttention(32, 4, **options))
    last = {"positions": torch.arange(7) * 3} if module.rotary else {"context": CONTEXT}
    for each in (module, fused):
        each.prune_heads([1])
    calls = {}, {"mask": ~PADDING.flip(1)[:, None, None]}, {"causal": False, "mask": FUTURE}, last
    for call in calls:
        assert error(fused(X, **call), module(X, **call)) < 1e-5
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert error(compiled(X, **last), module(X, **last)) < 1e-5


def test_the_operator_that_the_module_runs_on_cuda():
    module = MultiHeadAttention(32, 4, bias=True, kv_heads=2)
    y = torch.ops.attnc.layer(X, *module.parameters(), FUTURE.T, 4, 2, True)
    assert error(y, module(X, mask=FUTURE.T)) < 1e-5


def test_a_narrow_switch_does_not_spoil_the_check():
    with enable("i8"):
        assert fuse(nn.MultiheadAttention(64, 1)).fused == [""]


def test_a_weight_may_start_at_any_byte():
    module, fused = pair(MultiHeadAttention(32, 4))
    file = bytearray(b"\0" + module.proj.weight.numpy(force=True).tobytes())
    fused.proj.weight.data = torch.frombuffer(file, dtype=torch.float32, offset=1).view(32, 32)
    assert error(fused(X), module(X)) < 1e-5


def test_skipped_padding_is_zeros():
    module, fused = pair(MultiHeadAttention(32, 4, bias=True), skip_padding=True)
    mask = ~PADDING[:, None, None]
    assert error(fused(X, mask=mask), module(X, mask=mask) * ~PADDING[..., None]) < 1e-5


@pytest.mark.parametrize(
    "options", [{"arithmetic": "f8"}, {"cache_dtype": "int4"}, {"tolerance": 2}]
)
def test_a_bad_option_changes_nothing(options):
    module = MultiHeadAttention(32, 4)
    with pytest.raises(ValueError, match=next(iter(options))):
        fuse(module, **options)
    assert type(module) is MultiHeadAttention
