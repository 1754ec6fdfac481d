"""The arrays that attention writes: new ones, or the caller's `out`."""

import math
import sys
from typing import Any

import numpy as np

from ._arrays import empty, is_usable, require_array, type_name


def empty_lse(q: Any) -> Any:
    return empty(q, q.shape[:3], float32=True)


def empty_contributions(x: Any, heads: int) -> Any:
    return empty(x, (*x.shape[:-1], heads, x.shape[-1]), float32=True)


def clear_outside(out: Any, lse: Any, first: int, end: int) -> None:
    """Fills the rows of a ragged batch that belong to no sequence. `lse` may be None."""
    for result, value in ((out, 0), (lse, -math.inf)):
        if result is not None:
            result[:, :, :first] = result[:, :, end:] = value


def check_out(out: Any, q: Any, shape: tuple[int, ...]) -> None:
    """Raises unless `out` is of the result's kind, type and shape."""
    kind = np.ndarray if isinstance(q, np.ndarray) else sys.modules["torch"].Tensor
    if not isinstance(out, kind):
        raise TypeError(f"out is a {type(out).__name__}; it must be a {kind.__name__}, as q is")
    if out.dtype != q.dtype and (given := type_name(out.dtype)) != (wanted := type_name(q.dtype)):
        raise TypeError(f"out has type {given}; it must be {wanted}, as q is")
    if kind is not np.ndarray and out.device != q.device:
        raise ValueError(f"out is on {out.device}; it must be on {q.device}, as q is")
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(shape)}")
    if kind is np.ndarray and not out.flags.writeable:
        raise ValueError("out is read-only")


def is_writable(out: Any, gpu: Any) -> bool:
    """Whether the runtime can write to a checked `out` as it lies."""
    require_array(out, "out", [type_name(out.dtype)], [4], gpu)
    return is_usable(out, (1,))


def deliver(written: Any, out: Any) -> Any:
    """Returns the caller's `out`, with the values that were `written` to it or beside it."""
    if written is not out:
        out[...] = written
    elif not isinstance(out, np.ndarray):  # Autograd may have saved the old values.
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out
