"""attnc as an execution provider of ONNX Runtime, for models as they are."""

import ctypes
import functools
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime

from .._kernels import STOCK

__all__ = ["LIBRARY", "PROVIDER", "Report", "add_to", "inspect", "session"]

LIBRARY = Path(__file__).parent.parent / "lib" / "libonnxruntime-attnc.so"
"""The plug-in, which a program in any language may register."""

PROVIDER = "AttncExecutionProvider"

_Model = str | bytes | os.PathLike[str]
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)
_registering = threading.Lock()


@dataclass
class Report:
    """An attention goes by the name of its Softmax, or of its fused operator."""

    fused: list[str] = field(default_factory=list)
    """The attentions that run on attnc."""
    layers: list[str] = field(default_factory=list)
    """Those of them whose projections do too."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each other one is left to ONNX Runtime."""


@functools.cache
def _register() -> None:
    if not LIBRARY.exists():
        raise RuntimeError(
            f"this attnc has no {LIBRARY.name}, since it was built without ONNX Runtime's headers"
        )
    # From 1.23 on, the library itself says which release it needs.
    if not hasattr(onnxruntime, "OrtExternalInitializerInfo"):
        raise RuntimeError(
            f"attnc needs ONNX Runtime 1.24 or later, but this is {onnxruntime.__version__}"
        )
    if not _devices():
        onnxruntime.register_execution_provider_library(PROVIDER, str(LIBRARY))


def _devices() -> list[object]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def _prepare(arithmetic: str | None, threads: int = 0) -> dict[str, str]:
    """Registers the provider, and returns its options."""
    with _registering:
        _register()
    # ONNX Runtime may answer a later error by making the session without attnc.
    head = np.zeros((1, 1, 1, 1), np.float32)
    STOCK.describe(head, head, head, arithmetic=arithmetic)
    settings = {} if arithmetic is None else {"arithmetic": arithmetic}
    return settings | ({"threads": str(threads)} if threads > 0 else {})


def _require_options(options: object) -> None:
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"options is a {type(options).__name__}; it must be a SessionOptions")


def add_to(options: onnxruntime.SessionOptions, arithmetic: str | None = None) -> None:
    """Makes the sessions of `options` run attention on attnc. Give those no `providers`."""
    _require_options(options)
    settings = _prepare(arithmetic)
    options.add_provider_for_devices(_devices(), settings)


def session(
    model: _Model,
    options: onnxruntime.SessionOptions | None = None,
    arithmetic: str | None = None,
) -> onnxruntime.InferenceSession:
    """Returns a session that runs attention on attnc, and the rest on ONNX Runtime's CPU provider.

    `model` is a path or bytes. `arithmetic` permits a narrower one than f32, such as "i16".
    """
    if options is not None:
        _require_options(options)
    settings = _prepare(arithmetic, options.intra_op_num_threads if options else 0)
    providers: list[object] | None = [(PROVIDER, settings), "CPUExecutionProvider"]
    # Early releases take a plug-in only through the options, which cannot be copied.
    if PROVIDER not in onnxruntime.get_available_providers():
        options, providers = options or onnxruntime.SessionOptions(), None
        if options.has_providers():
            raise ValueError(
                f"with ONNX Runtime {onnxruntime.__version__}, each session needs new options"
            )
        options.add_provider_for_devices(_devices(), settings)
    # With its fallback, ONNX Runtime would answer an error by going on without attnc.
    return onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)


def inspect(model: _Model) -> Report:
    """Says what a session of `model` would run on attnc, and what it would leave and why."""
    found: dict[str, tuple[bytes | None, int]] = {}

    def note(name: bytes, reason: bytes | None, is_layer: int) -> None:
        found[name.decode(errors="replace")] = reason, is_layer

    _prepare(None)
    listen, listener = ctypes.CDLL(str(LIBRARY)).attnc_onnxruntime_listen, _Listener(note)
    listen(listener)
    try:
        session(model)
    finally:
        listen(None)
    return Report(
        fused=[name for name, (reason, _) in found.items() if reason is None],
        layers=[name for name, (_, is_layer) in found.items() if is_layer],
        left={name: why.decode(errors="replace") for name, (why, _) in found.items() if why},
    )
