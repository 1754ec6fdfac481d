"""PyTorch and Transformers on attnc's kernels."""

from ._attention import scaled_dot_product_attention
from ._distributed import ShardedLayer, attention_over_shards
from ._module import MultiHeadAttention
from ._transformers import register_transformers

__all__ = [
    "MultiHeadAttention",
    "ShardedLayer",
    "attention_over_shards",
    "register_transformers",
    "scaled_dot_product_attention",
]
