"""Signal handlers run during a long call, so Ctrl-C ends it."""

import signal

import numpy as np
import pytest
import torch

import attnc
from support import normal

# Each of these calls would take many minutes, while its broadcast inputs take no memory.
QUERIES = np.broadcast_to(np.float32(1), (1, 1, 10**7, 1))
KEYS = np.broadcast_to(np.float32(1), (1, 1, 10**5, 1))


@pytest.fixture
def on_alarm():
    def start(handler):
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, 0.3)

    previous = signal.getsignal(signal.SIGALRM)
    yield start
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "call",
    [
        lambda: attnc.attention(QUERIES, KEYS, KEYS),
        lambda: attnc.attention(QUERIES, KEYS, KEYS, softcap=5.0, threads=2),
        lambda: attnc.attention(*(torch.ones(1).expand(x.shape) for x in (QUERIES, KEYS, KEYS))),
        lambda: attnc.attention_backward(
            QUERIES, QUERIES, KEYS, KEYS, QUERIES.copy(), QUERIES[..., 0].copy()
        ),
    ],
)
def test_an_exception_from_a_handler_ends_the_call(on_alarm, call):
    on_alarm(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        call()


def test_an_interrupted_layer_leaves_its_cache_as_it_was(on_alarm):
    layer = attnc.Layer(normal(12, 4), normal(4, 4), heads=1)
    cache = layer.cache(batch=1, capacity=10**6)
    x = normal(1, 3, 4)
    on_alarm(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        layer(np.ones((1, 10**6, 4), np.float32), cache=cache)
    np.testing.assert_allclose(layer(x, cache=cache), layer(x), rtol=1e-5)


def test_a_handler_that_uses_the_cache_of_its_call_gets_an_error(on_alarm):
    layer = attnc.Layer(normal(12, 4), normal(4, 4), heads=1)
    cache, x = layer.cache(batch=1, capacity=10**6), np.ones((1, 10**6, 4), np.float32)
    on_alarm(lambda: cache.lengths)
    with pytest.raises(RuntimeError, match="in use by the call"):
        layer(x, cache=cache)
    assert cache.lengths == [0]


def test_a_handler_may_call_attnc(on_alarm):
    layer = attnc.Layer(normal(12, 4), normal(4, 4), heads=1)
    long, short = normal(1, 60_000, 4), normal(1, 500, 4)
    expected, inner = (layer(long), layer(short)), []
    on_alarm(lambda: inner.append(layer(short)))
    outer = layer(long)
    while not inner:
        signal.pause()
    np.testing.assert_array_equal(outer, expected[0])
    np.testing.assert_array_equal(inner[0], expected[1])
