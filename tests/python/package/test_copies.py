"""Copies, pickles and forked children."""

import copy
import pickle
import sys

import numpy as np
import pytest
import torch

import attnc
from support import BUILD, SPECS, normal, qkv, run

ENV = {"PYTHONPATH": str(BUILD / "python")}
X = normal(2, 9, 48)
DOC = np.arange(53) // 4


def pickled(x):
    return pickle.loads(pickle.dumps(x))


copiers = pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, pickled])


def arrays():
    return normal(96, 48) / 7, normal(48, 48) / 7, normal(96), normal(48)


def documents_layer():
    kernels = attnc.compile(SPECS / "documents.toml")
    return attnc.Layer(normal(192, 48) / 7, normal(48, 64), 1, head_dim=64, kernels=kernels)


@copiers
@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16, torch.bfloat16])
def test_a_copied_layer_gives_the_same_bits(copied, dtype):
    given = [a if dtype is None else torch.from_numpy(a).to(dtype) for a in arrays()]
    weights = attnc.LayerWeights(*given[:2], 6, kv_heads=3, qkv_bias=given[2], proj_bias=given[3])
    weights = copied(weights.prune([1]))
    layer = weights.layer(
        gates=[1, 1, 0, 0, 0.5, 2], scale=0.2, rotary="interleaved", rotary_frequencies=[1, 2, 3, 4]
    )
    layer.notes = ["mine"]
    weights.qkv_weight[:] = 0  # The layer has its own weights, and so must a copy.
    twin = copied(layer)
    assert np.array_equal(twin(X), layer(X))
    assert np.array_equal(pickled(twin).contributions(X), layer.contributions(X))
    assert twin.notes == ["mine"]
    assert (twin.notes is layer.notes) == (copied is copy.copy)


@copiers
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i8"])
def test_a_copied_cache_goes_its_own_way(copied, dtype):
    layer = attnc.Layer(*arrays()[:2], 6, kv_heads=3, rotary="halves")

    def prompted():
        cache = layer.cache(2, 5000, dtype)
        layer(X[0], starts=[0, 2, 9], cache=cache)
        return cache

    cache = prompted()
    assert len(pickle.dumps(cache)) < 3000
    twin = copied(cache)
    for each, x in ((twin, X[:, :3]), (cache, X[:, 3:4])):
        assert np.array_equal(layer(x, cache=each), layer(x, cache=prompted()))
    assert (twin.lengths, cache.lengths) == ([5, 10], [3, 8])


@copiers
def test_copied_kernels_and_functions_are_the_same_ones(copied):
    kernels = attnc.compile(SPECS / "documents.toml")
    assert copied(kernels) is kernels
    assert copied(kernels.attention) == kernels.attention
    for name in attnc.__all__:
        assert copied(getattr(attnc, name)) == getattr(attnc, name)


def test_a_cache_fits_its_layer_wherever_the_spec_is_compiled(tmp_path, monkeypatch):
    layer = documents_layer()
    cache = layer.cache(2, 53)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")  # Nothing needs to be generated again.
    assert np.array_equal(layer(X, cache=pickled(cache), doc=DOC), pickled(layer)(X, doc=DOC))


def test_another_process_needs_only_the_pickle(tmp_path):
    layer = documents_layer()
    cache = layer.cache(2, 53)
    layer(X, cache=cache, doc=DOC)
    attention = attnc.compile(SPECS / "documents.toml").attention
    (tmp_path / "in").write_bytes(pickle.dumps((layer, cache, X, attention, qkv(), DOC)))
    code = """if True:
        import pickle, sys
        layer, cache, x, attention, qkv, doc = pickle.load(open("in", "rb"))
        pickle.dump([layer(x, cache=cache, doc=doc), attention(*qkv, doc=doc)], open("out", "wb"))
        assert "torch" not in sys.modules"""
    run(sys.executable, "-c", code, cwd=tmp_path, env=ENV | {"ATTNC_CACHE_DIR": "empty"})
    y, out = pickle.loads((tmp_path / "out").read_bytes())
    assert np.array_equal(y, layer(X, cache=cache, doc=DOC))
    assert np.array_equal(out, attention(*qkv(), doc=DOC))


def test_a_forked_child_runs():
    code = """if True:
        import os, signal, torch
        torch.manual_seed(0)
        torch.set_num_threads(2)
        x = torch.randn(1, 8, 300, 64).exp().log()  # This starts OpenMP's threads.
        weights = torch.randn(192, 64) / 8, torch.randn(64, 64)

        def in_a_child(work):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if work() else 1)
            assert os.waitpid(child, 0)[1] == 0

        def attend():
            import attnc
            return attnc.attention(x, x, x).numpy().tobytes()

        in_a_child(attend)  # It imports attnc after the fork.

        import attnc
        out, layer = attend(), attnc.Layer(*weights, 2)
        y, cache = layer(x[0]).numpy(), layer.cache(8, 300)
        in_a_child(lambda: attend() == out)
        with cache._lock:  # As when another thread is in a call.
            in_a_child(lambda: (layer(x[0], cache=cache).numpy() == y).all())
        print("the parent goes on", attend() == out)"""
    assert "the parent goes on True" in run(sys.executable, "-c", code, env=ENV)
