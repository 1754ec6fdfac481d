"""Gates, pruning, statistics and sharding of one layer, from Python and the command."""

import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import attnc
from support import BUILD, ROOT, cli, error, normal, positions, qkv, reference_weights, run

X = normal(2, 30, 48)


def weights(convert=lambda x: x):
    arrays = [convert(x) for x in (normal(96, 48) / 7, normal(48, 48) / 7, normal(96), normal(48))]
    return attnc.LayerWeights(*arrays[:2], 6, kv_heads=3, qkv_bias=arrays[2], proj_bias=arrays[3])


def test_pruning_equals_gating_and_the_contributions_sum():
    whole = weights()
    pruned = whole.prune([3, 0]).prune([2])
    assert (pruned.kept_heads, pruned.kept_kv_heads) == ([1, 4, 5], [0, 2])
    assert pruned.qkv_weight.shape == ((3 + 2 * 2) * 8, 48)
    parts = whole.layer().contributions(X)
    assert error(parts.sum(2) + whole.proj_bias, whole.layer()(X)) < 1e-5
    expected = parts[:, :, [1, 4, 5]].sum(2) + whole.proj_bias
    assert error(pruned.layer()(X), expected) < 1e-5
    assert error(whole.layer(gates=[0, 1, 0, 0, 1, 1])(X), expected) < 1e-5


def test_a_cache_of_other_key_heads_is_refused():
    cache = weights().layer(gates=[1, 1, 0, 1, 0, 0]).cache(2, 30)
    with pytest.raises(ValueError, match="other heads or gates"):
        weights().layer(gates=[1, 0, 1, 1, 0, 0])(X, cache=cache)


def test_the_command_takes_wide_heads_and_spares_its_input(tmp_path):
    save_file({"qkv.weight": normal(96, 24), "proj.weight": normal(24, 48)}, tmp_path / "w")
    prune = "prune", "--weights", "w", "--heads", 6, "--kv-heads", 3, "--remove", 1, "-o"
    assert "the same file as --weights" in cli(*prune, "./w", cwd=tmp_path, status=2)
    assert "5 of 6 heads" in cli(*prune, "smaller", cwd=tmp_path)


def test_a_spec_sees_the_numbers_from_before_pruning(tmp_path):
    spec = tmp_path / "s.toml"
    spec.write_text("name = 's'\nhead_dim = 8\nscore = 's * h'\nmask = 'q - k <= 3 * h'")
    kernels = attnc.compile(spec)
    parts = weights().layer(kernels=kernels).contributions(X)
    left = weights().prune([0, 1, 3]).layer(kernels=kernels).contributions(X)
    assert error(left[:, :, [2, 4, 5]], parts[:, :, [2, 4, 5]]) < 1e-5
    assert not left[:, :, [0, 1, 3]].any()


def test_statistics():
    q, k, _ = qkv()
    i, j = positions(37, 53)
    p = reference_weights(q, k, visible=j <= i)
    found = attnc.attention_statistics(q, k, causal=True, keys=np.broadcast_to(i - 1, (2, 37, 1)))
    assert error(found.entropy, -(p * np.log(p + 1e-300)).sum(-1)) < 1e-5
    assert error(found.distance, (p * abs(i - j)).sum(-1)) < 1e-5
    assert error(found.key_weights[..., 0], p.diagonal(15, 2, 3)) < 1e-5

    w = weights()
    rows = (X @ w.qkv_weight.T + w.qkv_bias).reshape(2, 30, 12, 8).swapaxes(1, 2)
    expected = attnc.attention_statistics(rows[:, :6], rows[:, 6:9], causal=True).entropy
    entropy = w.prune([0]).layer().statistics(X).entropy
    assert np.isnan(entropy[:, 0]).all()
    assert error(entropy[:, 1:], expected[:, 1:]) < 1e-5
    ragged = w.layer().statistics(X.reshape(60, 48), starts=[0, 30, 60]).entropy
    assert error(ragged.reshape(6, 2, 30).swapaxes(0, 1), expected) < 1e-5


def test_statistics_of_32768_tokens_need_little_memory():
    code = """if True:
        import attnc, numpy as np
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        x = np.zeros((1, 1, 32768, 64), np.float32)
        x += 1
        before = peak()
        keys = np.zeros((1, 32768, 3), np.int32)
        entropy = attnc.attention_statistics(x, x, causal=True, keys=keys).entropy
        assert np.allclose(entropy, np.log(np.arange(1, 32769)), 1e-5, 1e-6)
        print(peak() - before)"""
    assert float(run(sys.executable, "-c", code, env={"PYTHONPATH": str(BUILD / "python")})) < 100


def test_python_and_the_command_read_each_others_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    weights().prune([0]).save(tmp_path / "a.safetensors")
    cli(
        "prune",
        "--weights",
        "a.safetensors",
        "--remove",
        "1,4",
        "-o",
        "b.safetensors",
        cwd=tmp_path,
    )
    expected = weights().prune([0, 1, 4])
    loaded = attnc.LayerWeights.load(tmp_path / "b.safetensors")
    assert loaded.kept_heads == [2, 3, 5]
    assert np.array_equal(loaded.layer()(X), expected.layer()(X))
    layer = "layer", "--weights", "b.safetensors", "--input", "x.npy", "-o", "y.npy"
    cli(*layer, cwd=tmp_path)
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected.layer()(X))
    assert 'heads is "6"; it is counted before' in cli(*layer, "--heads", 3, cwd=tmp_path, status=1)

    tensors = load_file(tmp_path / "b.safetensors")
    good = {
        "attnc_format": "1",
        "heads": "6",
        "kv_heads": "3",
        "head_dim": "8",
        "kept_heads": "2,3,5",
    }
    for change, words in [
        ({"attnc_format": "2"}, "attnc_format"),
        ({"kept_heads": "2,x,5"}, "2,x,5"),
        ({"kept_heads": "2,3,6"}, "kept_heads"),
        ({"kept_heads": "0,3,5"}, "'qkv.weight' has shape"),
    ]:
        save_file(tensors, tmp_path / "b.safetensors", good | change)
        assert words in cli(*layer, cwd=tmp_path, status=1)
        with pytest.raises(ValueError, match=words):
            attnc.LayerWeights.load(tmp_path / "b.safetensors")


def test_bf16_tensors_are_saved_as_they_are(tmp_path):
    pruned = weights(lambda x: torch.from_numpy(x).bfloat16()).prune([5])
    pruned.save(tmp_path / "w.safetensors")
    loaded = attnc.LayerWeights.load(tmp_path / "w.safetensors", "torch")
    assert torch.equal(loaded.proj_weight, pruned.proj_weight)


@pytest.mark.parametrize(
    ("heads", "words"),
    [([6], "from 0 to 5"), ([-1], "from 0 to 5"), ([2, 2], "twice"), (range(6), "every head")],
)
def test_bad_lists(heads, words):
    with pytest.raises(ValueError, match=words):
        weights().prune(heads)


def test_two_ranks(tmp_path):
    path = f"{BUILD / 'python'}:{ROOT / 'tests' / 'python'}"
    env = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    script = ROOT / "tests" / "python" / "pytorch" / "two_ranks.py"
    assert (
        run(sys.executable, script, tmp_path / "store", env=env, timeout=300).count("agrees") == 2
    )
