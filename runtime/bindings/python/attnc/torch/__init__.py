"""PyTorch and Transformers on attnc's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from . import flash_attn
from ._attention import scaled_dot_product_attention
from ._distributed import ShardedLayer, attention_over_shards
from ._fusion.models import Report, fuse, unfuse
from ._module import MultiHeadAttention
from ._switch.control import Calls, disable, enable
from ._transformers import register_transformers

if TYPE_CHECKING:
    from ._flex.attention import flex_attention
    from ._flex.export import to_spec

__all__ = [
    "Calls",
    "MultiHeadAttention",
    "Report",
    "ShardedLayer",
    "attention_over_shards",
    "disable",
    "enable",
    "flash_attn",
    "flex_attention",
    "fuse",
    "register_transformers",
    "scaled_dot_product_attention",
    "to_spec",
    "unfuse",
]

# These import Dynamo, which takes as long again as PyTorch does.
_ON_FIRST_USE = {"flex_attention": "._flex.attention", "to_spec": "._flex.export"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_ON_FIRST_USE[name], __name__), name)
    return globals()[name]
