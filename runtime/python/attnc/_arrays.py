"""NumPy and PyTorch arrays: checked, passed without a copy where they can be, and allocated."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ._gpu import on_gpu

Array = TypeVar("Array", bound=Any)
"""A numpy.ndarray or a torch.Tensor. Results are of the kind of the first argument."""

FLOATS = ("float32", "float16", "bfloat16")


def torch_of(x: object) -> Any:
    """The torch module if `x` is a tensor, or else None. A tensor means it is already imported."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(x, torch.Tensor) else None


@functools.cache
def type_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def checked(
    x: Array, name: str, types: Sequence[str], ranks: Sequence[int], gpu: Any = None
) -> Array:
    """`x`, or a copy if its last stride is not 1. Raises for whatever a copy would not mend.

    It must be on the device of the CUDA tensor `gpu`, or if that is None, on the CPU.
    """
    torch = None if isinstance(x, np.ndarray) and gpu is None else _require_tensor(x, name, gpu)
    if type_name(x.dtype) not in types:
        raise TypeError(f"{name} has type {type_name(x.dtype)}; it must be {' or '.join(types)}")
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} has shape {list(x.shape)}; it must have {wanted} dimensions")
    if x.ndim == 0:
        return x.reshape(1)  # type: ignore[no-any-return]
    if torch is not None:
        if x.stride(-1) != 1 or x.is_neg():
            x = _compact(x).clone(memory_format=torch.contiguous_format).expand(x.shape)
        return x
    if x.strides[-1] == x.itemsize and x.flags.aligned and x.dtype.isnative:
        return x
    copy = np.array(_compact(x), dtype=x.dtype.newbyteorder("="), order="C")
    return np.broadcast_to(copy, x.shape)  # type: ignore[return-value]


def _compact(x: Any) -> Any:
    """Without its broadcast leading axes, which a copy would spell out."""
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in strides[:-1])]


def _require_tensor(x: Any, name: str, gpu: Any = None) -> Any:
    torch = torch_of(x)
    if gpu is not None:
        if on_gpu(x) is None or x.get_device() != gpu.get_device():
            raise ValueError(
                f"{name} must be a tensor on cuda:{gpu.get_device()}, like the first argument"
            )
    elif torch is None:
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a NumPy array or a tensor")
    elif not x.is_cpu:
        raise ValueError(f"{name} is on the device '{x.device}', but this call runs on the CPU")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a dense tensor")
    refuse_gradient(x, name)
    refuse_tangent(x, name)
    return torch


def refuse_gradient(x: Any, name: str) -> None:
    if any(map(needs_gradient, x if isinstance(x, list | tuple) else [x])):
        raise ValueError(
            f"{name} requires a gradient, which this call cannot give; "
            "detach it, or use torch.no_grad()"
        )


def _has_tangent(x: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(x).tangent is not None


def refuse_tangent(x: Any, name: str) -> None:
    if _has_tangent(x):
        raise NotImplementedError(f"{name} has a tangent, but attnc has no forward-mode AD")


def export(x: Any) -> object:
    """What the native module takes. A tensor's own __dlpack__ is ten times slower than this."""
    if not isinstance(x, np.ndarray):
        return sys.modules["torch"].utils.dlpack.to_dlpack(x)
    return x.view(np.uint16) if x.dtype.kind == "V" else x


def export_plain(q: Any, k: Any, v: Any) -> tuple[object, object, object] | None:
    """Likewise for three unchecked arrays, unless they have a property that DLPack would lose."""
    kind = type(q)
    if type(k) is not kind or type(v) is not kind:
        return None
    if kind is np.ndarray:
        return q, k, v
    torch = sys.modules.get("torch")
    if torch is None or kind is not torch.Tensor or q.is_neg() or k.is_neg() or v.is_neg():
        return None
    if not q.is_cpu or q.requires_grad or k.requires_grad or v.requires_grad:
        return None
    if _has_tangent(q) or _has_tangent(k) or _has_tangent(v):
        return None
    to_dlpack = torch.utils.dlpack.to_dlpack
    return to_dlpack(q), to_dlpack(k), to_dlpack(v)


def empty(like: Array, shape: Sequence[int], *, float32: bool = False) -> Array:
    if isinstance(like, np.ndarray):
        return np.empty(shape, np.float32 if float32 else like.dtype)  # type: ignore[return-value]
    if float32:
        return like.new_empty(shape, dtype=sys.modules["torch"].float32)  # type: ignore[no-any-return]
    return like.new_empty(shape)  # type: ignore[no-any-return]


def empty_like(x: Array) -> Array:
    """`empty(x, x.shape)`, in half the time for the usual tensor."""
    if isinstance(x, np.ndarray) or not x.is_contiguous():
        return empty(x, x.shape)
    return sys.modules["torch"].empty_like(x)  # type: ignore[no-any-return]


def empty_stored_as(x: Array, dim: int, heads_inside: bool | None = None) -> Array:
    """[batch, heads, length, dim]. Like `x`, it may be stored as [batch, length, heads, dim]."""
    batch, heads, length, _ = x.shape
    if heads_inside is None:
        heads_inside = has_heads_inside(x)
    if not heads_inside:
        return empty(x, (batch, heads, length, dim))
    if isinstance(x, np.ndarray):
        return empty(x, (batch, length, heads, dim)).swapaxes(1, 2)
    # Not a view, which autograd would not let the caller change in place.
    strides = length * heads * dim, dim, heads * dim, 1
    return x.new_empty_strided((batch, heads, length, dim), strides)  # type: ignore[no-any-return]


def has_heads_inside(x: Any) -> bool:
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    return bool(strides[1] < strides[2])


def needs_gradient(x: Any) -> bool:
    return getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


def workspace_beside(tensor: Any) -> Callable[[int], object]:
    """Allocates bytes on a CUDA tensor's device, from PyTorch's own pool."""
    return lambda size: export(empty(tensor, [size // 4 + 1], float32=True))


def _require_shape(x: Any, name: str, shape: Sequence[int | None]) -> None:
    if x.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{wanted}]")


def list_field(value: Any, name: str, dtype: str, shape: Sequence[int | None], gpu: Any) -> Any:
    """As `small_array`, but on the device of `gpu`. What is there already is never waited for."""
    if gpu is None:
        return small_array(value, name, dtype, shape)
    wanted = getattr(sys.modules["torch"], dtype)
    if on_gpu(value) is None:
        return gpu.new_tensor(small_array(value, name, dtype, shape), dtype=wanted)
    _require_tensor(value, name, gpu)
    _require_shape(value, name, shape)
    if dtype == "int32" and value.dtype != wanted:
        if value.is_floating_point():
            raise TypeError(f"{name} has type {type_name(value.dtype)}; it must hold integers")
        value = value.long().clamp(-(2**31), 2**31 - 1)  # Wrapping could make a bad index good.
    return value.detach().to(wanted).contiguous()


def small_array(value: Any, name: str, dtype: str, shape: Sequence[int | None]) -> Any:
    """A dense int32 or float32 copy of a list or an array. None in `shape` is any extent."""
    if torch_of(value) is not None:
        _require_tensor(value, name)
        value = (value.float() if value.is_floating_point() else value).detach().numpy()
    refuse_gradient(value, name)
    array = np.asarray(value)
    if array.dtype.kind not in ("iub" if dtype == "int32" else "iufV") and array.size > 0:
        wanted = "integers" if dtype == "int32" else "numbers"
        raise TypeError(f"{name} has type {array.dtype}; it must hold {wanted}")
    _require_shape(array, name, shape)
    # Always a copy: another thread must not change an index after it has been checked.
    converted = np.array(array, dtype=dtype, order="C")
    if dtype == "int32" and array.dtype != np.int32 and not np.array_equal(converted, array):
        raise ValueError(f"{name} has a value that does not fit in 32 bits")
    return converted


def stacked(value: Any) -> Any:
    """A tensor of any nested lists, which keeps the gradients of tensors among them."""
    torch = sys.modules["torch"]
    if isinstance(value, list | tuple | torch.nn.ParameterList) and len(value) > 0:
        return torch.stack([stacked(each).float() for each in value])
    return torch.as_tensor(value)
