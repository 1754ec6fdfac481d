"""attnc.attention and its relatives, on NumPy and PyTorch arrays."""

import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import attnc
from support import BUILD, error, normal, positions, qkv, reference, reference_weights, run

P, J = positions(37, 53)
SLOPES = np.array([0.5, 0.25, 0.1, 0.0])


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"causal": True}, {"visible": J <= P}),
        ({"causal": True, "q_offset": -3}, {"visible": J <= P - 19}),
        (
            {"causal": True, "q_offset": [16, 0]},
            {"visible": np.stack([J <= P, J <= P - 16])[:, None]},
        ),
        ({"window": (5, None)}, {"visible": P - J <= 5}),
        ({"kv_lengths": np.array([0, 20])}, {"visible": np.stack([J < 0, J < 20])[:, None]}),
        ({"mask": (P + J) % 3 > 0}, {"visible": (P + J) % 3 > 0}),
        (
            {"mask": np.where(J < 9, -np.inf, J / 9)},
            {"visible": J >= 9, "adjust": lambda s: s + J / 9},
        ),
        ({"scale": 0}, {"scale": 0}),
        ({"softcap": 1.5}, {"adjust": lambda s: 1.5 * np.tanh(s / 1.5)}),
        ({"alibi_slopes": SLOPES}, {"adjust": lambda s: s - SLOPES[:, None, None] * abs(P - J)}),
    ],
)
def test_options(kind, options, meaning):
    q, k, v = map(kind, qkv())
    options = {n: kind(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    out = attnc.attention(q, k, v, **options)
    assert type(out) is type(q)
    assert error(out, reference(q, k, v, **meaning)) < 1e-5
    assert (
        error(attnc.attention_weights(q, k, **options), reference_weights(q, k, **meaning)) < 1e-5
    )


def test_sinks_and_the_log_sum_exp():
    q, k, v = qkv()
    sinks = np.array([0.0, 1.0, 4.0, -2.0])
    plain, lse = attnc.attention(q, k, v, return_lse=True)
    assert error(lse, np.log(np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) / 8.0).sum(-1))) < 1e-5
    share = 1 / (1 + np.exp(sinks[:, None] - lse))
    assert error(attnc.attention(q, k, v, sinks=sinks), plain * share[..., None]) < 1e-5


def test_weights_of_chosen_heads_and_rows():
    q, k, _ = qkv()
    weights = attnc.attention_weights(q, k, causal=True, heads=[3, 0], rows=[36, 2, 5])
    assert error(weights, reference_weights(q, k, J <= P)[:, [3, 0]][:, :, [36, 2, 5]]) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_half_types(dtype, tolerance):
    q, k, v = (torch.from_numpy(x).to(dtype) for x in qkv())
    out = attnc.attention(q, k, v)
    assert out.dtype == dtype
    assert error(out, reference(q, k, v)) < tolerance


def test_numpy_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    q, k, v = (x.astype(bfloat16) for x in qkv())
    out = attnc.attention(q, k, v)
    assert out.dtype == bfloat16
    assert error(out, reference(q, k, v)) < 8e-3


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "view",
    [
        read_only,
        np.asfortranarray,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
        lambda x: x.repeat(2, -1)[..., ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: torch.from_numpy(np.asfortranarray(x)),
    ],
)
def test_any_memory_gives_the_same_bits(view):
    assert np.array_equal(attnc.attention(*map(view, qkv())), attnc.attention(*qkv()))


def test_strided_views_are_not_copied():
    packed = normal(1, 4000, 3, 2, 64)
    q, k, v = (packed[:, :, i].swapaxes(1, 2) for i in range(3))
    tracemalloc.start()
    attnc.attention(q[:, :, :1], k, v)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < k.nbytes / 100


def test_empty_inputs():
    assert attnc.attention(*qkv(batch=0)).shape == (0, 4, 37, 64)
    assert attnc.attention(*map(torch.from_numpy, qkv(queries=0))).shape == (2, 4, 0, 64)
    assert not attnc.attention(*qkv(keys=0)).any()


Q, K, V = qkv()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": Q[0]}, ValueError, "q has shape"),
        ({"k": K.astype(np.float64)}, TypeError, "k has type float64"),
        ({"k": K.astype(np.uint16)}, TypeError, "k has type uint16"),
        ({"tolerance": 2}, ValueError, "tolerance is 2; it must be from 0 to 1"),
        ({"v": V.tolist()}, TypeError, "v is a list"),
        ({"v": V[:, :, 1:]}, ValueError, "v has shape"),
        ({"q": torch.empty(Q.shape, device="meta")}, ValueError, "q is on the device 'meta'"),
        ({"q": torch.ones(Q.shape, requires_grad=True)}, TypeError, "for autograd it must be a"),
        ({"mask": np.ones((37, 53), np.int64)}, TypeError, "mask has type int64"),
        ({"mask": np.ones((37, 52), bool)}, ValueError, "does not broadcast"),
        ({"kv_lengths": [1]}, ValueError, r"kv_lengths has shape \[1\]"),
        ({"kv_lengths": [1.5, 2]}, TypeError, "kv_lengths"),
        ({"kv_lengths": [1, 2**32]}, ValueError, "32 bits"),
        ({"sinks": [0.0]}, ValueError, "sinks"),
        ({"window": 5}, TypeError, "window"),
        ({"scale": "big"}, TypeError, "scale"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"causal": "no"}, TypeError, "causal"),
        ({"threads": 0}, ValueError, "threads"),
        ({"casual": True}, TypeError, "casual"),
        ({"casual": None}, TypeError, "casual"),
        ({"page_table": [[0], [0, 1]], "kv_lengths": [1, 1]}, ValueError, "shape"),
        ({"kv_lengths": torch.tensor([1, 2**32])}, ValueError, "32 bits"),
        ({"q_starts": []}, ValueError, "q_starts is empty"),
    ],
)
def test_bad_arguments_are_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        attnc.attention(**{"q": Q, "k": K, "v": V, **changes})


def test_describe_says_which_kernel():
    assert "general kernel" in attnc.describe(*qkv(dim=40))
    assert "head dimension 64" in attnc.describe(*qkv())


def test_the_gil_is_released():
    arrays = qkv(queries=2000, keys=2000)
    thread = threading.Thread(target=attnc.attention, args=arrays, kwargs={"threads": 1})
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread runs again only when the other lets it
    try:
        thread.start()
        inside = sys._current_frames().get(thread.ident)
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert inside is not None


def test_importing_attnc_does_not_import_torch():
    code = "import attnc, sys; assert 'torch' not in sys.modules; attnc.torch.MultiHeadAttention"
    run(sys.executable, "-c", code, env={"PYTHONPATH": str(BUILD / "python")})


def test_memory_at_32768_tokens():
    code = """if True:
        import attnc, numpy as np, resource
        x = np.random.default_rng(0).standard_normal((1, 1, 32768, 64), np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        out = attnc.attention(x, x, x, causal=True)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 - out.nbytes)"""
    # Through a shell's fork, because a child inherits the peak of the process that execs it.
    extra = run(
        "sh",
        "-c",
        '"$@"; true',
        "sh",
        sys.executable,
        "-c",
        code,
        env={"PYTHONPATH": str(BUILD / "python")},
    )
    assert int(extra) < 64e6
