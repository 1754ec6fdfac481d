"""Keys and values as integers."""

import math
import sys
from typing import Any, Literal, overload

import numpy as np

from .. import _native
from .._arrays import FLOATS, Array, checked
from .._cache_types import BLOCK, BLOCK_BYTES, CODES
from .._tensors import refuse_tracer


def _empty(like: Any, width: int, dtype: str) -> Any:
    shape = (*like.shape[:-1], width)
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype)
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


@overload
def quantize(x: Array, dtype: Literal["q8_0", "q4_0"], *, threads: int | None = None) -> Array: ...
@overload
def quantize(
    x: Array, dtype: Literal["i8"], *, threads: int | None = None
) -> tuple[Array, Array]: ...
def quantize(x: Any, dtype: str, *, threads: int | None = None) -> Any:
    """Rounds the rows of x, [..., dim], for use as keys or values.

    "q8_0" and "q4_0" give ggml's blocks as uint8, [..., dim / 32 * 34] or [..., dim / 32 * 18].
    Pass them to attention with `cache_dtype`. "i8" gives int8 rows and a float32 scale for each.
    """
    if dtype not in ("q8_0", "q4_0", "i8"):
        raise ValueError(f"dtype is {dtype!r}; it must be 'q8_0', 'q4_0' or 'i8'")
    refuse_tracer(x, "x")
    x = checked(x, "x", FLOATS, range(1, 9))
    dim = x.shape[-1]
    if dtype == "i8":
        out, scales = _empty(x, dim, "int8"), _empty(x, 1, "float32")
    elif dim % BLOCK == 0:
        out, scales = _empty(x, dim // BLOCK * BLOCK_BYTES[dtype], "uint8"), None
    else:
        raise ValueError(f"x has a last extent of {dim}; {dtype} needs a multiple of {BLOCK}")

    def folded(array: Any) -> Any:
        if array is None or array.ndim <= 4:
            return array
        return array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])

    _native.quantize(folded(x), folded(out), folded(scales), CODES[dtype], {"threads": threads})
    return out if scales is None else (out, scales[..., 0])
