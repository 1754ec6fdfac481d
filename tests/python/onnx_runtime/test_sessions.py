"""The ways to a session, from Python and from C."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import attnc.onnxruntime
from graphs import Builder, assert_same, ours, quiet_options, theirs
from support import ROOT, error, normal, run, running_arithmetic
from test_chains import layer


@pytest.fixture(scope="module")
def model():
    g = Builder()
    return g.model(layer(g, g.input("x", normal(1, 1, 32), [None, None, 32])))


FEEDS = {"x": normal(3, 300, 32)}


def test_a_path_and_options_serve_many_sessions(model, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model)
    options = quiet_options()
    for given in (path, str(path), model):
        session = attnc.onnxruntime.session(given, options)
        assert session.get_providers()[0] == attnc.onnxruntime.PROVIDER
        assert_same(session.run(None, FEEDS), theirs(model, FEEDS))
    assert path.read_bytes() == model
    assert not options.has_providers()


def test_add_to_gives_the_bits_of_session(model):
    options = quiet_options()
    attnc.onnxruntime.add_to(options, arithmetic="i16")
    results = onnxruntime.InferenceSession(model, options).run(None, FEEDS)
    assert_same(results, ours(model, FEEDS, arithmetic="i16"), 0)


def test_an_arithmetic_is_used_only_in_the_session_that_asks(model):
    options = quiet_options()
    narrow, exact = (attnc.onnxruntime.session(model, options, each) for each in ("i16", None))
    assert_same(exact.run(None, FEEDS), ours(model, FEEDS), 0)
    difference = error(narrow.run(None, FEEDS)[0], exact.run(None, FEEDS)[0])
    assert difference < 2e-3
    assert (difference > 0) == (running_arithmetic("i16") == "i16")


def test_threads_and_overlapping_runs_change_no_bit(model):
    session = attnc.onnxruntime.session(model, quiet_options(threads=3))
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: session.run(None, FEEDS), range(8)):
            assert_same(results, ours(model, FEEDS), 0)


def test_a_session_may_share_a_packed_weight_but_not_replace_it(model):
    weight = next(x for x in onnx.load_from_string(model).graph.initializer if len(x.dims) == 2)

    def results(factor):
        options = quiet_options()
        array = onnx.numpy_helper.to_array(weight) * np.float32(factor)
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        options.add_initializer(weight.name, value)
        return attnc.onnxruntime.session(model, options).run(None, FEEDS)

    assert_same(results(1), ours(model, FEEDS), 0)
    with pytest.raises(Exception, match=f"add_initializer has replaced {weight.name}"):
        results(2)


def test_options_of_another_type_are_refused(model):
    with pytest.raises(TypeError, match="options is a str"):
        attnc.onnxruntime.session(model, "i16")


def test_an_empty_batch(model):
    assert ours(model, {"x": np.zeros((0, 5, 32), np.float32)})[0].shape == (0, 5, 32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arithmetic": "f8"}, "f8"),
        ({"threads": "2x"}, "positive"),
        ({"speed": "1"}, "no option speed"),
    ],
)
def test_a_wrong_option_is_refused(model, settings, message):
    attnc.onnxruntime.inspect(model)
    providers = [(attnc.onnxruntime.PROVIDER, settings)]
    with pytest.raises(Exception, match=message):
        onnxruntime.InferenceSession(model, providers=providers, enable_fallback=0)


def test_add_to_refuses_a_wrong_arithmetic_at_once():
    """ONNX Runtime would answer a later error by making the session without attnc."""
    with pytest.raises(ValueError, match="f8"):
        attnc.onnxruntime.add_to(quiet_options(), arithmetic="f8")


def test_a_runtime_that_is_too_old_gets_a_message():
    messages = []
    function, pointer = ctypes.CFUNCTYPE, ctypes.c_void_p
    create_status = function(pointer, ctypes.c_int, ctypes.c_char_p)(
        lambda _, text: messages.append(text) or 1
    )
    api = (pointer * 1)(ctypes.cast(create_status, pointer))
    version = ctypes.create_string_buffer(b"1.22.1")
    get_api = function(pointer, ctypes.c_uint32)(
        lambda n: ctypes.addressof(api) if n <= 22 else None
    )
    get_version = function(pointer)(lambda: ctypes.addressof(version))
    base = (pointer * 2)(ctypes.cast(get_api, pointer), ctypes.cast(get_version, pointer))
    library = ctypes.CDLL(str(attnc.onnxruntime.LIBRARY))
    assert library.CreateEpFactories(b"attnc", base, None, None, ctypes.c_size_t(0), None) == 1
    assert messages == [b"attnc needs ONNX Runtime 1.24 or later, but this is 1.22.1"]


def test_the_example_in_c_runs_on_the_install(model, prefix, tmp_path):
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    (tmp_path / "model.onnx").write_bytes(model)
    cache = (ROOT / "build/CMakeCache.txt").read_text()
    headers = cache.partition("ATTNC_ONNXRUNTIME_INCLUDE_DIR:PATH=")[2].partition("\n")[0]
    program = tmp_path / "example"
    run(
        "cc",
        "-Wall",
        "-Werror",
        ROOT / "examples/onnxruntime.c",
        "-isystem",
        headers,
        runtime,
        f"-Wl,-rpath,{tmp_path}",
        "-o",
        program,
    )
    (plugin,) = prefix.glob("lib*/libonnxruntime-attnc.so")
    printed = run(program, plugin, tmp_path / "model.onnx")
    assert "AttncExecutionProvider runs 1 of the model's attentions" in printed
