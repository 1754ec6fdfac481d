"""Multi-head attention, compiled ahead of time. Arrays are NumPy's or PyTorch's."""

import importlib
from types import ModuleType

from ._caches.cache import Cache
from ._caches.paged import PagedCache
from ._caches.quantize import quantize
from ._compile import compile  # noqa: A004
from ._gradients import Gradients
from ._kernels import STOCK, Kernels
from ._layers.config import Latent
from ._layers.layer import Layer
from ._layers.weights import LayerWeights
from ._native import version as __version__
from ._partial import merge
from ._statistics import Statistics

attention = STOCK.attention
attention_backward = STOCK.attention_backward
attention_weights = STOCK.attention_weights
attention_statistics = STOCK.attention_statistics
describe = STOCK.describe

__all__ = [
    "Cache",
    "Gradients",
    "Kernels",
    "Latent",
    "Layer",
    "LayerWeights",
    "PagedCache",
    "Statistics",
    "__version__",
    "attention",
    "attention_backward",
    "attention_statistics",
    "attention_weights",
    "compile",
    "describe",
    "merge",
    "quantize",
]


def __getattr__(name: str) -> ModuleType:
    # So that these need no import of their own, and their hosts are loaded only for them.
    if name in ("heads", "onnxruntime", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'attnc' has no attribute {name!r}")
