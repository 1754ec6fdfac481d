"""PyTorch and Transformers on attnc's kernels, for inference on the CPU."""

from ._attention import scaled_dot_product_attention
from ._module import MultiHeadAttention
from ._transformers import register_transformers

__all__ = ["MultiHeadAttention", "register_transformers", "scaled_dot_product_attention"]
