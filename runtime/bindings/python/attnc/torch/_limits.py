"""The attention that PyTorch can compute and attnc cannot. A host leaves it to PyTorch."""

import torch
from torch import Tensor

from .._native import max_head_dim
from .._tensors import may_have_tangents

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def shortfall_of(dtype: torch.dtype, dim: int) -> str | None:
    """Names what attnc lacks for a call of this type and head dimension, if anything."""
    if dtype not in _FLOATS:
        return str(dtype).removeprefix("torch.")
    if dim > max_head_dim:
        return f"head dimension over {max_head_dim}"
    return "forward mode" if may_have_tangents(torch) else None


def shortfall(query: Tensor, value: Tensor) -> str | None:
    return shortfall_of(value.dtype, max(query.size(-1), value.size(-1)))
