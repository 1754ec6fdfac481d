"""What the callers of the attention operator share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._kernels import Kernels
from .._tensors import needs_gradient, require_dense
from ._ops.seeds import draw_seed


def require_tensors(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
            raise ValueError(
                f"{name} is on the device '{tensor.device}'; attnc runs on the CPU and on CUDA"
            )
        require_dense(tensor, name)


def checked_kernels(kernels: Any) -> Kernels:
    if not isinstance(kernels, Kernels):
        raise TypeError(f"kernels is a {type(kernels).__name__}; it must come from attnc.compile")
    return kernels


def checked_params(kernels: Kernels, params: Mapping[str, Any]) -> dict[str, Any]:
    for name in params:
        if name not in kernels._library.params:
            raise TypeError(f"params has {name!r}, which is not a param of the kernels")
    return dict(params)


def dropout_options(dropout: float, *values: Any) -> dict[str, Any]:
    """The options for a call on these values, with a seed from PyTorch's generator."""
    return {
        "dropout": dropout,
        "dropout_seed": draw_seed(dropout, trains=any(map(needs_gradient, values))),
    }
