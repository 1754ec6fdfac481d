"""What the callers of the attention operator share."""

from typing import Any

from torch import Tensor

from .._kernels import Kernels
from ._ops.operators import attention
from ._ops.seeds import draw_seed
from .._tensors import require_dense

__all__ = ["attention", "checked_kernels", "draw_seed", "options_of", "require_tensors"]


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


def options_of(
    mask: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> dict[str, Any]:
    """Causality is PyTorch's: the first query lines up with the first key."""
    options = {"mask": mask, "sinks": sinks, "causal": causal, "scale": scale, "softcap": softcap}
    if seed is not None:
        options |= {"dropout": dropout, "dropout_seed": int(seed)}
    return options | {"q_offset": 0}
