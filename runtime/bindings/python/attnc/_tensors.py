"""Whether a PyTorch tensor may be read as memory. This module never imports PyTorch."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from . import _native


def torch_of(x: object) -> Any:
    """The torch module if `x` is a tensor, or else None. A tensor means it is already imported."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(x, torch.Tensor) else None


def is_causal_bias(x: object) -> bool:
    """Whether `causal_lower_right` or `causal_upper_left` made it. Its memory holds no mask."""
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and isinstance(x, bias.CausalBias)


def require_dense(x: Any, name: str) -> None:
    torch = sys.modules["torch"]
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a dense tensor")
    if type(x) is not torch.Tensor and is_causal_bias(x):
        raise TypeError(
            f"{name} is a CausalBias, which only scaled_dot_product_attention takes; "
            "pass causal=True"
        )


def _not_an_operator(cause: str) -> TypeError:
    return TypeError(
        f"{cause}, but this call reads memory directly; attnc.attention and attnc.torch's "
        "attention and module are PyTorch operators, and take such tensors"
    )


def require_readable(x: Any, name: str) -> None:
    """Raises unless the tensor's memory holds its values, and no autograd would miss the read."""
    torch = sys.modules["torch"]
    if type(x) is not torch.Tensor or x.layout is not torch.strided or x.is_nested:
        require_dense(x, name)
        if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise _not_an_operator(f"{name} is a {type(x).__name__}, with operators of its own")
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        raise _not_an_operator(f"{name} comes from a torch.func transform")
    if x.requires_grad and torch.is_grad_enabled():
        refuse_gradient(x, name)
    if may_have_tangents(torch) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but attnc has no forward-mode AD")


def refuse_tracer(x: Any, name: str) -> None:
    """A tracer would record an empty result. Dynamo instead ends its graph at a native call."""
    if (torch := torch_of(x)) is None or torch.compiler.is_dynamo_compiling():
        return
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if _native.needs_dispatcher(()) and (torch.jit.is_tracing() or (fx and fx.get_proxy_mode())):
        raise _not_an_operator(f"a tracer is recording what is done with {name}")


def needs_gradient(x: Any) -> bool:
    return (torch := torch_of(x)) is not None and x.requires_grad and torch.is_grad_enabled()


def is_differentiated(torch: Any, values: Iterable[Any]) -> bool:
    """Whether autograd may follow any of the values, in either mode."""
    return may_have_tangents(torch) or (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*values)
    )


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return contextlib.nullcontext() if torch is None else torch.no_grad()


def refuse_gradient(x: Any, name: str) -> None:
    if any(map(needs_gradient, x if isinstance(x, (list, tuple)) else [x])):
        raise ValueError(
            f"{name} requires a gradient, which this call cannot give; "
            "detach it, or use torch.no_grad()"
        )


def may_have_tangents(torch: Any) -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)
