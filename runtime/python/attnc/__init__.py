"""Multi-head attention, compiled ahead of time. Arrays are NumPy's or PyTorch's."""

import importlib
from types import ModuleType

from ._compile import compile  # noqa: A004
from ._kernels import STOCK, Kernels
from ._layer import Cache, Layer
from ._native import version as __version__
from ._partial import merge

attention = STOCK.attention
attention_weights = STOCK.attention_weights
describe = STOCK.describe

__all__ = [
    "Cache",
    "Kernels",
    "Layer",
    "__version__",
    "attention",
    "attention_weights",
    "compile",
    "describe",
    "merge",
]


def __getattr__(name: str) -> ModuleType:
    # So that attnc.torch needs no import of its own, and PyTorch is loaded only for it.
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module 'attnc' has no attribute {name!r}")
