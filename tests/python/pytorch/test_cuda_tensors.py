"""CUDA tensors from Python. PyTorch cannot use the stand-in driver, so these only claim to be."""

import contextlib
import copy
import ctypes
import pickle
import types

import numpy as np
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import attnc
from attnc._library import STOCK_LIBRARY
from support import SPECS, STAND_IN, error, normal, positions, qkv, reference

STREAM = 0x5EED


class OnGpu(torch.Tensor):
    is_cuda = True
    is_cpu = False

    def get_device(self):
        return 1

    def new_empty(self, *args, **kwargs):  # A deep copy of a subclass needs this.
        return super().new_empty(*args, **kwargs).as_subclass(OnGpu)

    def numpy(self):
        raise AssertionError("this would wait for the GPU")


def on_gpu(x, dtype=None):
    return torch.as_tensor(x, dtype=dtype).as_subclass(OnGpu)


def on_host(x):
    return x.as_subclass(torch.Tensor)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    monkeypatch.setenv("STAND_IN_SHARES_ALL_MEMORY", "1")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    stream = types.SimpleNamespace(cuda_stream=STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return ctypes.CDLL(str(STAND_IN))  # Once it is loaded, the runtime finds it by its name.


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]
)
def test_attention_runs_on_the_current_stream(driver, dtype, tolerance):
    q, k, v = (on_gpu(x, dtype) for x in qkv())
    out = attnc.attention(q, k, v)
    assert out.is_cuda
    assert driver.stand_in_last_stream() == STREAM
    assert error(on_host(out), reference(*map(on_host, (q, k, v)))) < tolerance
    assert "sm_90" in attnc.describe(q, k, v)
    assert ("no tensor cores" in attnc.describe(q, k, v)) == (dtype == torch.float32)


@pytest.mark.parametrize("place", [lambda x: x, on_gpu])
def test_lists_may_be_on_either_side(place):
    lists = {"kv_lengths": [53, 20], "q_offset": [3, 9], "sinks": [0.5, 1.0, -1.0, 0.0]}
    mask = normal(37, 53).astype(np.float64)
    expected = attnc.attention(*qkv(), causal=True, mask=mask, return_lse=True, **lists)
    placed = {name: place(value) for name, value in lists.items()}
    actual = attnc.attention(
        *map(on_gpu, qkv()), causal=True, mask=on_gpu(mask), return_lse=True, **placed
    )
    for a, b in zip(actual, expected, strict=True):
        assert error(on_host(a), b) < 1e-5


def test_a_length_beyond_32_bits_does_not_wrap():
    out = attnc.attention(*map(on_gpu, qkv()), kv_lengths=on_gpu([5, 2**32 + 5]))
    assert on_host(out).isnan().all(dim=(1, 2, 3)).tolist() == [False, True]


def test_an_empty_page_table_is_still_a_table():
    table = np.zeros((2, 0), np.int32)
    out = on_host(attnc.attention(*map(on_gpu, qkv(keys=16)), page_table=table, kv_lengths=[0, 4]))
    assert (out[0] == 0).all()
    assert out[1].isnan().all()


def test_a_compiled_spec():
    kernels = attnc.compile(SPECS / "documents.toml", cuda=True)
    q, k, v = qkv(queries=53)
    doc = np.arange(53) // 20
    out = kernels.attention(*map(on_gpu, (q, k, v)), doc=doc)
    i, j = positions(53, 53)
    assert error(on_host(out), reference(q, k, v, visible=(doc[i] == doc[j]) & (j <= i))) < 1e-5


def test_a_deep_copy_of_a_layer_has_its_own_weights():
    weights, x = [on_gpu(normal(n, 64) / 8) for n in (192, 64)], on_gpu(normal(2, 9, 64))
    layer = attnc.Layer(*weights, 2)
    expected = on_host(layer(x))
    shallow, *deep = copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    weights[1].zero_()
    assert not on_host(shallow(x)).any()
    assert all(torch.equal(on_host(each(x)), expected) for each in deep)


def test_a_layer_keeps_its_weights_alive():
    weights = normal(192, 64) / 8, normal(64, 64) / 8
    parameters = [on_gpu(w).clone() for w in weights]
    storages = [StorageWeakRef(each.untyped_storage()) for each in parameters]
    layer = attnc.Layer(*parameters, 2)
    for each in parameters:
        each.data = each.data.half()
    assert not any(storage.expired() for storage in storages)
    x = normal(2, 9, 64)
    assert error(on_host(layer(on_gpu(x))), attnc.Layer(*weights, 2)(x)) < 1e-5


def test_a_layer_generates_through_its_cache():
    weights = [torch.from_numpy(normal(n, 64) / 8).half() for n in (192, 64)]
    x = torch.from_numpy(normal(2, 9, 64)).half()
    options = {"rotary": "halves", "gates": [0.5, 1.0]}
    norm = torch.full([32], 0.9)
    positions = torch.arange(5, 14)
    expected = attnc.Layer(*weights, 2, q_norm=norm, **options)(x.float(), positions=positions)
    layer = attnc.Layer(*map(on_gpu, weights), 2, q_norm=on_gpu(norm), **options)
    cache = layer.cache(2, 16, "f16")
    first = layer(on_gpu(x[:, :8]), cache=cache, positions=positions[:8])
    cache.reorder(on_gpu([1, 0]))
    last = layer(on_gpu(x[:, 8:].flip(0)), cache=cache, positions=on_gpu(positions[8:])).flip(0)
    assert cache.lengths == [9, 9]
    assert error(on_host(torch.cat([first, last], 1)), expected) < 1e-3
    with pytest.raises(ValueError, match="copying a cache is not offered on CUDA"):
        copy.deepcopy(cache)
    with pytest.raises((ValueError, NotImplementedError), match=r"q_norm .*grad"):
        attnc.Layer(*map(on_gpu, weights), 2, q_norm=on_gpu(norm).requires_grad_())


def test_longrope_never_mixes_its_factors_in_a_cache():
    weights, x = [normal(n, 64) / 8 for n in (192, 64)], normal(1, 9, 64)
    scaling = {"rope_type": "longrope", "factor": 4, "original_max_position_embeddings": 6}
    scaling |= {"short_factor": [1.0] * 16, "long_factor": [9.0] * 16}
    options = {"rotary": "halves", "rotary_scaling": scaling}
    expected = attnc.Layer(*weights, 2, **options)(x)
    layer = attnc.Layer(*map(on_gpu, weights), 2, **options)
    cache = layer.cache(1, 16)

    def run(begin, end):
        return on_host(layer(on_gpu(x[:, begin:end]), cache=cache))

    assert run(0, 6).isfinite().all()
    assert run(6, 7).isnan().all()
    assert cache.lengths == [6]
    cache.truncate(0, 0)
    assert error(torch.cat([run(0, 7), run(7, 9)], 1), expected) < 1e-5
    cache.truncate(0, 3)
    assert run(3, 4).isnan().all()
    assert error(run(3, 9), expected[:, 3:]) < 1e-5


def test_a_cross_layer_keeps_its_context():
    weights, x, context = (
        [normal(64, 64) / 8 * n for n in (1, 0.5, -1)],
        normal(2, 3, 64),
        normal(2, 7, 64),
    )
    expected = attnc.Layer(tuple(weights), weights[0], 2, cross=True)(x, context=context)
    layer = attnc.Layer(tuple(map(on_gpu, weights)), on_gpu(weights[0]), 2, cross=True)
    out = layer(on_gpu(x), context=layer.project_context(on_gpu(context)))
    assert error(on_host(out), expected) < 1e-5


def test_merge():
    q, k, v = map(on_gpu, qkv())
    parts = [
        attnc.attention(q, k[:, :, s], v[:, :, s], return_lse=True)
        for s in (slice(9), slice(9, None))
    ]
    out, _ = attnc.merge(*zip(*parts, strict=True))
    assert error(on_host(out), reference(*qkv())) < 1e-5


def test_mixed_devices_are_refused():
    q, k, v = map(torch.from_numpy, qkv())
    with pytest.raises(ValueError, match="k must be a tensor on cuda:1"):
        attnc.attention(on_gpu(q), k, on_gpu(v))
    with pytest.raises(ValueError, match="mask must be a tensor on cuda:1"):
        attnc.attention(*map(on_gpu, (q, k, v)), mask=normal(37, 53))
    with pytest.raises(ValueError, match=r"v is on the device .* runs on the CPU"):
        attnc.attention(q, k, on_gpu(v))
    with pytest.raises(ValueError, match=r"q is on the device .* runs on the CPU"):
        attnc.attention_weights(on_gpu(q), on_gpu(k))


def _gradients(loss, leaves):
    return [on_host(each) for each in torch.autograd.grad(loss.float().square().sum(), leaves)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_autograd_gives_the_cpus_gradients(driver, gpu_only, dtype, tolerance):
    def gradients():
        q, k, v, mask = (torch.from_numpy(x).to(dtype) for x in (*qkv(), normal(37, 53)))
        leaves = [x.requires_grad_() for x in (q, k, v, mask, torch.zeros(4))]
        options = {"causal": True, "dropout": 0.2, "dropout_seed": 7}
        return _gradients(attnc.attention(q, k, v, mask=mask, sinks=leaves[4], **options), leaves)

    on_the_cpu = gradients()
    gpu_only()
    for actual, expected in zip(gradients(), on_the_cpu, strict=True):
        assert error(actual, expected) < tolerance
    assert driver.stand_in_last_stream() == STREAM


@pytest.fixture
def gpu_only(monkeypatch):
    """Autograd and the dispatcher unwrap a subclass, so this marks the operators' tensors again."""
    calls = []
    native = STOCK_LIBRARY.native

    def marked(x):
        if isinstance(x, dict):
            return {name: marked(each) for name, each in x.items()}
        if isinstance(x, tuple):
            return tuple(map(marked, x))
        return on_gpu(x) if isinstance(x, torch.Tensor) and x.ndim > 1 else x

    def attend(*args):
        if not args[-1]:  # PyTorch has not seen the call yet.
            return None
        calls.append("forward")
        return tuple(map(on_host, native.attend(*marked(args))))

    def attend_backward(*args):
        calls.append("backward")
        return native.attend_backward(*marked(args))

    def start():
        marking = types.SimpleNamespace(attend=attend, attend_backward=attend_backward)
        monkeypatch.setattr(STOCK_LIBRARY, "native", marking)
        return calls

    return start


def _module():
    module, x = attnc.torch.MultiHeadAttention(64, 2, dropout=0.1), torch.randn(2, 20, 64)
    return module, lambda: module(x)


def _llama():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        num_attention_heads=2, num_key_value_heads=1, attention_dropout=0.1, **sizes
    )
    attnc.torch.register_transformers()
    model = transformers.AutoModel.from_config(config, attn_implementation="attnc").train()
    tokens, padding = torch.randint(50, (2, 20)), torch.arange(20) < torch.tensor([[20], [13]])
    return model, lambda: model(tokens, attention_mask=padding).last_hidden_state.cumsum(-1)


@pytest.mark.parametrize("make", [_module, _llama])
def test_models_train(gpu_only, make):
    def gradients():
        torch.manual_seed(0)
        model, run = make()
        return torch.cat([each.flatten() for each in _gradients(run(), list(model.parameters()))])

    expected = gradients()
    calls = gpu_only()
    assert error(gradients(), expected) < 1e-5
    assert calls == ["forward", "backward"]
