"""NumPy and PyTorch arrays: checked, passed without a copy where they can be, and allocated."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ._gpu import on_gpu
from ._tensors import (
    is_watched,
    may_have_tangents,
    needs_gradient,
    refuse_gradient,
    require_readable,
    torch_of,
)

Array = TypeVar("Array", bound=Any)
"""A numpy.ndarray or a torch.Tensor. Results are of the kind of the first argument."""

Shape = Sequence[int | None] | None
"""None is any extent, or any shape at all."""

FLOATS = ("float32", "float16", "bfloat16")


@functools.cache
def type_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def checked(
    x: Array, name: str, types: Sequence[str], ranks: Sequence[int], gpu: Any = None
) -> Array:
    """`x`, or a copy if its last stride is not 1. Raises for whatever a copy would not mend.

    It must be on the device of the CUDA tensor `gpu`, or if that is None, on the CPU.
    """
    require_array(x, name, types, ranks, gpu)
    if x.ndim == 0:
        x = x.reshape(1)
    return x if is_usable(x, (1,)) else broadcast(_dense_copy(compact(x, but_last=True)), x.shape)


def checked_mask(x: Array, name: str, gpu: Any = None) -> Array:
    """As `checked`, but a mask may be broadcast along its last axis too."""
    require_array(x, name, ("bool", *FLOATS, "float64"), range(5), gpu)
    if x.ndim == 0:
        x = x.reshape(1)
    return x if is_usable(x, (1, 0)) else broadcast(_dense_copy(compact(x)), x.shape)


def require_array(x: Any, name: str, types: Sequence[str], ranks: Sequence[int], gpu: Any) -> None:
    if not isinstance(x, np.ndarray) or gpu is not None:
        _require_tensor(x, name, gpu)
    elif type(x) is not np.ndarray:
        _refuse_masked(x, name)
    if type_name(x.dtype) not in types:
        raise TypeError(f"{name} has type {type_name(x.dtype)}; it must be {' or '.join(types)}")
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} has shape {list(x.shape)}; it must have {wanted} dimensions")


def _refuse_masked(x: Any, name: str) -> None:
    if np.ma.is_masked(x):
        raise TypeError(f"{name} is a masked array, whose hidden values would be read; fill them")


def is_usable(x: Any, last_strides: tuple[int, ...]) -> bool:
    if isinstance(x, np.ndarray):
        return x.strides[-1] / x.itemsize in last_strides and x.flags.aligned and x.dtype.isnative
    # PyTorch negates some tensors lazily, and passes some zero gradients without any memory.
    return x.stride(-1) in last_strides and not x.is_neg() and not x._is_zerotensor()


def _dense_copy(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return cast(Array, np.array(x, dtype=x.dtype.newbyteorder("="), order="C"))
    return cast(Array, x.new_empty(x.shape).copy_(x))


def compact(x: Array, *, but_last: bool = False) -> Array:
    """With one entry along each broadcast axis, which a copy would otherwise spell out."""
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    axes = [slice(1) if stride == 0 else slice(None) for stride in strides]
    return x[tuple(axes[:-1] if but_last else axes)]  # type: ignore[no-any-return]


def broadcast(x: Array, shape: Sequence[int]) -> Array:
    return cast(Array, np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else x.expand(shape))


def _require_tensor(x: Any, name: str, gpu: Any = None) -> None:
    if gpu is not None:
        if on_gpu(x) is None or x.get_device() != gpu.get_device():
            raise ValueError(
                f"{name} must be a tensor on cuda:{gpu.get_device()}, like the first argument"
            )
    elif torch_of(x) is None:
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a NumPy array or a tensor")
    elif not x.is_cpu:
        raise ValueError(f"{name} is on the device '{x.device}', but this call runs on the CPU")
    require_readable(x, name)


def contiguous(x: Any) -> Any:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def export(x: Any) -> object:
    """What the native module takes. A tensor's own __dlpack__ is ten times slower than this."""
    if not isinstance(x, np.ndarray):
        return sys.modules["torch"].utils.dlpack.to_dlpack(x)
    return x.view(np.uint16) if x.dtype.kind == "V" else x


def are_plain(q: Any, k: Any, v: Any, out: Any) -> bool:
    """Whether unchecked arrays lack every property that DLPack would lose. `out` may be None."""
    kind = type(q)
    if type(k) is not kind or type(v) is not kind or not (out is None or type(out) is kind):
        return False
    if kind is np.ndarray:
        return out is None or bool(out.flags.writeable)
    torch = sys.modules.get("torch")
    if torch is None or kind is not torch.Tensor or is_watched(torch) or may_have_tangents(torch):
        return False
    if not q.is_cpu or q.requires_grad or k.requires_grad or v.requires_grad:
        return False
    if out is not None and (out.requires_grad or out.is_neg()):
        return False
    return not (q.is_neg() or k.is_neg() or v.is_neg())


def are_plain_params(q: Any, values: Iterable[Any]) -> bool:
    """Likewise. Each must be a number, or a tensor if `q` is one."""
    torch = torch_of(q)
    return all(
        type(x) in (int, float)
        or (
            torch
            and type(x) in (torch.Tensor, torch.nn.Parameter)
            and not (needs_gradient(x) or x.is_neg())
        )
        for x in values
    )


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


def workspace_beside(tensor: Any) -> Callable[[int], object]:
    """Allocates bytes on a CUDA tensor's device, from PyTorch's own pool."""
    return lambda size: export(empty(tensor, [size // 4 + 1], float32=True))


def _require_shape(x: Any, name: str, shape: Shape) -> None:
    if shape is None:
        return
    if x.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{wanted}]")


def _holds_booleans(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(type(each) is not int and _holds_booleans(each) for each in value)
    if isinstance(value, np.ndarray):
        return bool(value.dtype == np.bool_)
    torch = torch_of(value)
    return isinstance(value, (bool, np.bool_)) if torch is None else value.dtype == torch.bool


def refuse_booleans(value: Any, name: str) -> None:
    """Booleans select by position, so reading them as 0 and 1 would select something else."""
    if _holds_booleans(value):
        raise TypeError(f"{name} holds booleans; it must hold numbers, such as nonzero() gives")


def list_field(
    value: Any, name: str, dtype: str, shape: Shape, gpu: Any, *, booleans: bool = False
) -> Any:
    """As `small_array`, but on the device of `gpu`. What is there already is never waited for."""
    if gpu is None:
        return small_array(value, name, dtype, shape, booleans=booleans)
    wanted = getattr(sys.modules["torch"], dtype)
    if on_gpu(value) is None:
        return gpu.new_tensor(
            small_array(value, name, dtype, shape, booleans=booleans), dtype=wanted
        )
    _require_tensor(value, name, gpu)
    _require_shape(value, name, shape)
    if not booleans:
        refuse_booleans(value, name)
    if dtype == "int32" and value.dtype != wanted:
        if value.is_floating_point():
            raise TypeError(f"{name} has type {type_name(value.dtype)}; it must hold integers")
        value = value.long().clamp(-(2**31), 2**31 - 1)  # Wrapping could make a bad index good.
    return value.detach().to(wanted).contiguous()


def fetched(value: Any, name: str) -> Any:
    """Waits for a small CUDA tensor, and gives its values. Anything else stays as it is."""
    if on_gpu(value) is None:
        return value
    _require_tensor(value, name, value)
    return value.tolist()


def small_array(value: Any, name: str, dtype: str, shape: Shape, *, booleans: bool = False) -> Any:
    """A dense int32 or float32 copy of a list or an array. `booleans` lets those be 0 and 1."""
    if torch_of(value) is not None:
        _require_tensor(value, name)
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        _refuse_masked(value, name)
    refuse_gradient(value, name)
    if not booleans:
        refuse_booleans(value, name)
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
    if isinstance(value, (list, tuple, torch.nn.ParameterList)) and len(value) > 0:
        return torch.stack([stacked(each).float() for each in value])
    return torch.as_tensor(value)
