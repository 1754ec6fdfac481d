"""CUDA tensors from Python. PyTorch cannot use the stand-in driver, so these only claim to be."""

import contextlib
import copy
import ctypes
import pickle
import types

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import attnc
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
    with pytest.raises(ValueError, match="cache is not offered on CUDA"):
        layer.cache(1, 8)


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


def test_training_is_refused():
    q, k, v = map(on_gpu, qkv())
    with pytest.raises(ValueError, match="dropout is not offered on CUDA"):
        attnc.attention(q, k, v, dropout=0.1, dropout_seed=0)
    for attend in (attnc.attention, attnc.torch.scaled_dot_product_attention):
        out = attend(k.requires_grad_(), k, v)
        with pytest.raises(NotImplementedError, match="no backward pass on CUDA"):
            out.sum().backward()
