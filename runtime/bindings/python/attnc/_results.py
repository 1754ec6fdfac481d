"""The arrays that attention writes: new ones, or the caller's `out`."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import empty, empty_stored_as, export, is_usable, require_array, type_name
from ._gpu import on_gpu

Fields = dict[str, Any]


def fill_unowned_rows(fields: Fields, result: Any, value: float) -> None:
    """The runtime writes only the rows of a ragged batch that belong to a sequence."""
    if result is None or (starts := fields.get("q_starts")) is None or len(starts) == 0:
        return
    first, end = (0, 0) if on_gpu(result) is not None else (starts[0], starts[-1])
    result[:, :, :first] = result[:, :, end:] = value


def check_out(out: Any, q: Any, value_dim: int) -> None:
    """Raises unless `out` is of the result's kind, type and shape."""
    kind = np.ndarray if isinstance(q, np.ndarray) else sys.modules["torch"].Tensor
    if not isinstance(out, kind):
        raise TypeError(f"out is a {type(out).__name__}; it must be a {kind.__name__}, as q is")
    if out.dtype != q.dtype:
        given, wanted = (str(x.dtype).removeprefix("torch.") for x in (out, q))
        raise TypeError(f"out has type {given}; it must be {wanted}, as q is")
    if kind is not np.ndarray and out.device != q.device:
        raise ValueError(f"out is on {out.device}; it must be on {q.device}, as q is")
    if tuple(out.shape) != (shape := (*q.shape[:3], value_dim)):
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(shape)}")
    if kind is np.ndarray and not out.flags.writeable:
        raise ValueError("out is read-only")


def mark_written(out: Any) -> None:
    """Autograd must notice that a tensor has changed, in case it has saved the old values."""
    if not isinstance(out, np.ndarray):
        sys.modules["torch"].autograd.graph.increment_version(out)


def write_results(
    run: Callable[[Fields], bool],
    inputs: Callable[[], Fields],
    q: Any,
    value_dim: int,
    given: Any,
    *,
    with_lse: bool,
    heads_inside: bool = False,
) -> tuple[Any, Any]:
    """The output and the log-sum-exp or None, which `run` writes from the fields of `inputs()`.

    The output is `given`, if that is not None. One that the runtime cannot write gets a copy.
    """
    lse = empty(q, q.shape[:3], float32=True) if with_lse else None

    def write(out: Any) -> bool:
        fields = inputs()
        if out is given and "q_starts" in fields and on_gpu(q) is not None:
            return False  # All of it would be cleared before the call is checked.
        fields["out"] = export(out)
        if lse is not None:
            fields["lse"] = export(lse[..., None])
        if on_gpu(q) is None and not run(fields):
            return False
        fill_unowned_rows(fields, out, 0)
        fill_unowned_rows(fields, lse, -math.inf)
        return on_gpu(q) is None or run(fields)

    if given is not None:
        check_out(given, q, value_dim)
        require_array(given, "out", [type_name(q.dtype)], [4], on_gpu(q))
        if is_usable(given, (1,)) and write(given):
            mark_written(given)
            return given, lse
    out = empty_stored_as(q, value_dim, heads_inside)
    write(out)
    if given is None:
        return out, lse
    given[...] = out
    return given, lse
