"""What may be assumed about a projection, which users hook, wrap, parametrise and replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_linear: Callable[..., Tensor] = torch._C._nn.linear

# Libraries patch this method, perhaps before attnc is imported. PyTorch's own has its globals.
_FORWARD = nn.Linear.forward
_IS_PYTORCHS = getattr(_FORWARD, "__globals__", None) is vars(nn.modules.linear)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, f"_{kind}") for kind in _HOOKS)


def is_ordinary(tensor: object) -> bool:
    """Whether it is dense memory, and not a subclass that gives operators another meaning."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def linear_is_pytorchs() -> bool:
    return _IS_PYTORCHS and nn.Linear.forward is _FORWARD and nn.functional.linear is _linear


def is_plain(projection: nn.Module) -> bool:
    """Whether calling it would only apply its weight and bias, so that the call may be skipped."""
    return (
        type(projection) is nn.Linear
        and linear_is_pytorchs()
        and "forward" not in vars(projection)
        and not has_hooks(projection)
        and not any(getattr(module_globals, f"_global_{kind}") for kind in _HOOKS)
        and is_ordinary(projection.weight)
        and (projection.bias is None or is_ordinary(projection.bias))
    )


def is_intercepted(x: Tensor) -> bool:
    """Whether a mode or a transform would see PyTorch's products, but not into a fused layer."""
    return (
        has_torch_function((x,))
        or torch._C._are_functorch_transforms_active()
        or (not torch.compiler.is_compiling() and is_in_torch_dispatch_mode())
    )


def _linear_in_type_of_input(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class _WeightsFollowInput(TorchFunctionMode):
    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _linear and not kwargs:
            return _linear_in_type_of_input(*args)
        return func(*args, **(kwargs or {}))


def project(projection: Any, x: Tensor) -> Any:
    """`projection(x)`. As in the fused layer, the weights need not have the type of `x`."""
    if is_plain(projection):
        return _linear_in_type_of_input(x, projection.weight, projection.bias)
    if all(p.dtype == x.dtype or not p.is_floating_point() for p in projection.parameters()):
        return projection(x)
    with _WeightsFollowInput():
        return projection(x)


def project_rows(projection: Any, x: Tensor, rows: slice) -> Any:
    """Some of its outputs. Only a plain projection can be spared the rest."""
    if not is_plain(projection):
        return project(projection, x)[..., rows]
    bias = None if projection.bias is None else projection.bias[rows]
    return _linear_in_type_of_input(x, projection.weight[rows], bias)


def require_own_weights(projection: nn.Module, name: str) -> None:
    """Raises unless its weight and bias are ordinary parameters, which can be read and replaced."""
    own = dict(projection.named_parameters(recurse=False))
    for part in ("weight", "bias"):
        # Reading a parametrised tensor would run its computation, which may have a state.
        if parametrize.is_parametrized(projection, part) or (
            getattr(projection, part) is not own.get(part)
        ):
            raise ValueError(
                f"{name}.{part} is not a parameter, but is computed, as under weight_norm or a "
                "pruning mask; remove that first"
            )
        if (value := own.get(part)) is not None and not is_ordinary(value):
            raise ValueError(
                f"{name}.{part} is a {type(value).__name__} of layout {value.layout}; "
                "make it an ordinary dense tensor first"
            )


def require_no_adapter(projection: nn.Module, name: str, width: int) -> None:
    """Raises if another of its tensors has the heads' `width`, and so may have to shrink too."""
    for part, value in (*projection.named_parameters(), *projection.named_buffers()):
        if part not in ("weight", "bias") and width in value.shape:
            raise ValueError(f"{name} also has the tensor {part}; merge adapters first")


def parameter_like(old: Tensor, value: Tensor) -> nn.Parameter:
    """A parameter with its own dense copy of `value`, which trains if `old` does."""
    own = value.detach().to(old.dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(own, old.requires_grad)
