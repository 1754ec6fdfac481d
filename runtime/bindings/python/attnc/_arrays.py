"""NumPy and PyTorch arrays: checked, passed without a copy where they can be, and allocated."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ._gpu import on_gpu
from ._tensors import (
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


def checked_heads(x: Array, name: str, gpu: Any) -> Array:
    return checked(x, name, FLOATS, [4], gpu)


def checked_column(x: Array, name: str, gpu: Any) -> Array:
    return checked(x, name, ["float32"], [3], gpu)


def checked_tokens(x: Array, name: str, gpu: Any) -> Any:
    return contiguous(checked(x, name, FLOATS, [2, 3], gpu))


def checked_mask(x: Array, name: str, gpu: Any = None) -> Array:
    """As `checked`, but a mask may be broadcast along its last axis too."""
    require_array(x, name, ("bool", *FLOATS, "float64"), range(5), gpu)
    if x.ndim == 0:
        x = x.reshape(1)
    return x if is_usable(x, (1, 0)) else broadcast(_dense_copy(compact(x)), x.shape)


def narrowed_mask(mask: Any, name: str, gpu: Any) -> Any:
    """As `checked_mask`, and in float32 if it is in float64."""
    mask = checked_mask(mask, name, gpu)
    if type_name(mask.dtype) != "float64":
        return mask
    # Finite values stay finite, because only -inf hides a key.
    wide, limit = compact(mask), float(np.finfo(np.float32).max)
    if torch_of(wide):
        narrow = wide.clip(-limit, limit).where(wide.isfinite(), wide).float().contiguous()
    else:
        narrow = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide).astype(np.float32, "C")
    return broadcast(narrow, mask.shape)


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


def empty(like: Array, shape: Sequence[int], *, float32: bool = False) -> Array:
    if isinstance(like, np.ndarray):
        return np.empty(shape, np.float32 if float32 else like.dtype.type)  # type: ignore[return-value]
    if float32:
        return like.new_empty(shape, dtype=sys.modules["torch"].float32)  # type: ignore[no-any-return]
    return like.new_empty(shape)  # type: ignore[no-any-return]


def empty_heads(like: Any, shape: Sequence[int], heads_inside: bool) -> Any:
    """[batch, heads, length, dim], which with `heads_inside` is stored with its length first."""
    batch, heads, length, dim = shape
    if isinstance(like, np.ndarray):
        if heads_inside:
            return np.empty((batch, length, heads, dim), like.dtype.type).swapaxes(1, 2)
        return np.empty(shape, like.dtype.type)
    # Autograd would not let the caller change a view in place.
    head, row = (dim, heads * dim) if heads_inside else (length * dim, dim)
    return like.new_empty_strided(shape, (heads * length * dim, head, row, 1))


def has_heads_inside(x: Any) -> bool:
    strides = x.strides if isinstance(x, np.ndarray) else x.stride()
    return bool(strides[1] < strides[2])


def empty_bytes(like: Any, size: int) -> Any:
    return empty(like, [size // 4 + 1], float32=True)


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
    value: Any, name: str, dtype: str, shape: Shape, gpu: Any, booleans: bool = False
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
