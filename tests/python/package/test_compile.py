"""attnc.compile, and the example specs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

import attnc
from support import BUILD, SPECS, error, normal, positions, qkv, reference, reference_weights, run

P, J = positions(300, 300)
DOC = np.repeat([0, 1, 2, 3], [70, 1, 130, 99])
BIAS = normal(4, 32)
BUCKETS = T5Attention._relative_position_bucket(torch.from_numpy(J - P)).numpy()

EXAMPLES = {
    "sliding_window": ({"span": 40}, {"visible": (J <= P) & ((P - J < 40) | (J < 4))}),
    "prefix_lm": (
        {"prefix": [0, 170]},
        {"visible": np.stack([J <= P, (J <= P) | (J < 170)])[:, None]},
    ),
    "documents": ({"doc": DOC}, {"visible": (J <= P) & (DOC[P] == DOC[J])}),
    "chunked": ({"chunk": 100}, {"visible": (J <= P) & (P // 100 == J // 100)}),
    "t5_bias": ({"bias": BIAS}, {"adjust": lambda s: s + BIAS[:, BUCKETS]}),
    "softcap": ({"cap": 2}, {"visible": J <= P, "adjust": lambda s: 2 * np.tanh(s / 2)}),
}


@pytest.mark.parametrize("spec", sorted(SPECS.glob("*.toml")), ids=lambda path: path.stem)
def test_example_spec(spec):
    params, meaning = EXAMPLES[spec.stem]
    kernels = attnc.compile(spec)
    q, k, v = qkv(queries=300, keys=300)
    expected = reference(q, k, v, **meaning)
    assert error(kernels.attention(q, k, v, **params), expected) < 1e-5
    assert error(kernels.attention(q[:, :, -2:], k, v, **params), expected[:, :, -2:]) < 1e-5
    assert (
        error(kernels.attention_weights(q, k, **params), reference_weights(q, k, **meaning)) < 1e-5
    )


def test_bad_params():
    kernels = attnc.compile(SPECS / "documents.toml")
    with pytest.raises(ValueError, match="'doc' of library 'documents' is not set"):
        kernels.attention(*qkv())
    with pytest.raises(TypeError, match="'docs'; the spec's params are doc"):
        kernels.attention(*qkv(), docs=DOC)
    with pytest.raises(TypeError, match="doc has type float64"):
        kernels.attention(*qkv(), doc=DOC / 2)
    with pytest.raises(ValueError, match="no kernel for head dimension 32; it has 64"):
        kernels.attention(*qkv(dim=32), doc=DOC)


def test_an_error_in_the_spec(tmp_path):
    spec = tmp_path / "bad.toml"
    spec.write_text('name = "bad"\nhead_dim = 8\nmask = "k < n"\n')
    with pytest.raises(ValueError, match=r"bad\.toml:3:13: error: unknown name 'n'"):
        attnc.compile(spec)
    with pytest.raises(FileNotFoundError):
        attnc.compile(tmp_path / "none.toml")


def test_the_cache_is_shared_follows_the_spec_and_mends_itself(tmp_path):
    spec = tmp_path / "a.toml"
    code = """if True:
        import attnc, numpy as np, sys
        x = np.ones((1, 1, 4, 8), np.float32)
        print((attnc.compile(sys.argv[1]).attention_weights(x, x) > 0).sum())"""
    env = {"PYTHONPATH": str(BUILD / "python"), "ATTNC_CACHE_DIR": str(tmp_path / "cache")}

    def visible_pairs(_=None, **more):
        return int(run(sys.executable, "-c", code, spec, env={**env, **more}))

    spec.write_text('name = "a"\nhead_dim = 8\nmask = "k <= q"')
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(visible_pairs, range(3))) == [10] * 3
    (library,) = (tmp_path / "cache").glob("*/liba.so")
    assert visible_pairs(CC="false") == 10  # which would fail, if it linked again
    library.write_bytes(library.read_bytes()[:5000])
    assert visible_pairs() == 10
    spec.write_text('name = "a"\nhead_dim = 8\nmask = "k == q"')
    assert visible_pairs() == 4


def test_a_param_that_a_keyword_would_hide_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "env cc")  # It may have arguments.
    (spec := tmp_path / "a.toml").write_text("name = 'a'\nhead_dim = 4\n[params]\ncausal = true")
    with pytest.raises(ValueError, match="param named 'causal'"):
        attnc.compile(spec)
