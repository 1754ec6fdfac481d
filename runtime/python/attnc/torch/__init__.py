"""PyTorch and Transformers on attnc's kernels."""

from ._attention import scaled_dot_product_attention
from ._distributed import ShardedLayer, attention_over_shards
from ._flex.attention import flex_attention
from ._flex.export import to_spec
from ._module import MultiHeadAttention
from ._transformers import register_transformers

__all__ = [
    "MultiHeadAttention",
    "ShardedLayer",
    "attention_over_shards",
    "flex_attention",
    "register_transformers",
    "scaled_dot_product_attention",
    "to_spec",
]
