"""What the Python tests share: the command, and a reference in NumPy."""

import os
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
COMMAND = BUILD / "bin" / "attnc"
STAND_IN = BUILD / "stand-in" / "libcuda.so.1"
EMULATED = {"LD_LIBRARY_PATH": str(STAND_IN.parent), "STAND_IN_SHARES_ALL_MEMORY": "1"}
NO_CACHE = {"ATTNC_CACHE_DIR": ""}
SPECS = ROOT / "examples" / "specs"


def run(*command, status=0, env=None, **options):
    """Runs a program, checks its exit status, and returns what it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def cli(*arguments, **options):
    return run(COMMAND, *arguments, **options)


def normal(*shape, seed=None):
    return np.random.default_rng(shape if seed is None else seed).standard_normal(shape, np.float32)


def qkv(batch=2, heads=4, kv_heads=2, queries=37, keys=53, dim=64):
    return (
        normal(batch, heads, queries, dim, seed=1),
        normal(batch, kv_heads, keys, dim, seed=2),
        normal(batch, kv_heads, keys, dim, seed=3),
    )


def as_f64(x):
    return x.detach().double().numpy() if hasattr(x, "detach") else np.asarray(x, np.float64)


def error(actual, expected):
    """Relative L2."""
    actual, expected = as_f64(actual), as_f64(expected)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def reference_weights(q, k, visible=True, adjust=lambda s: s, scale=None):
    q, k = as_f64(q), as_f64(k).repeat(q.shape[1] // k.shape[1], axis=1)
    scores = adjust(q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale))
    terms = np.where(visible, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    return terms / np.maximum(terms.sum(-1, keepdims=True), 1e-300)


def reference(q, k, v, **options):
    return reference_weights(q, k, **options) @ as_f64(v).repeat(q.shape[1] // v.shape[1], axis=1)


def positions(queries, keys):
    """A column of the queries' default positions, and a row of the keys'."""
    return np.arange(keys - queries, keys)[:, None], np.arange(keys)[None, :]


def running_arithmetic(permitted):
    """The one that this CPU takes for many rows."""
    import attnc  # noqa: PLC0415

    return attnc.describe(*qkv(), arithmetic=permitted).rpartition("arithmetic=")[2]
