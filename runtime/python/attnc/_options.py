"""Keyword options as the fields of the C API. The runtime checks what it can see for itself."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._arrays import FLOATS, checked, export, list_field, torch_of, type_name
from ._scalars import flag, integer, real

ParamTypes = Mapping[str, tuple[str, int]]


def mask_field(mask: Any, gpu: Any) -> object:
    mask = checked(mask, "mask", ("bool", *FLOATS, "float64"), range(5), gpu)
    if type_name(mask.dtype) != "float64":
        return export(mask)
    # Finite values stay finite, because only -inf hides a key.
    limit = float(np.finfo(np.float32).max)
    if torch_of(mask):
        return export(mask.clip(-limit, limit).where(mask.isfinite(), mask).float().contiguous())
    return np.where(np.isfinite(mask), mask.clip(-limit, limit), mask).astype(np.float32, "C")


def param_fields(values: Mapping[str, Any], types: ParamTypes, gpu: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if name not in types:
            known = f"; the spec's params are {', '.join(types)}" if types else ""
            raise TypeError(f"unexpected keyword argument {name!r}{known}")
        dtype, rank = types[name]
        if rank > 0:
            fields[name] = list_field(value, name, dtype, [None] * rank, gpu)
        elif dtype == "float32":
            fields[name] = float(np.float32(real(value, name)))
        else:
            fields[name] = integer(value, name) if dtype == "int32" else int(flag(value, name))
    return fields


def _window(window: Any) -> tuple[int, ...]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), with None for no bound")
    return tuple(
        -1 if side is None else integer(side, "window", -1, sys.maxsize) for side in window
    )


def _softcap(value: Any) -> float:
    softcap = real(value, "softcap")
    if np.float32(softcap) == 0:  # which the C API would take for "none"
        raise ValueError(f"softcap is {value}; it must be positive, or None")
    return softcap


def add_options(
    fields: dict[str, Any], options: Mapping[str, Any], batch: int, heads: int, gpu: Any
) -> None:
    """Adds the options that are not None."""
    if (starts := options.get("q_starts")) is not None:
        fields["q_starts"] = list_field(starts, "q_starts", "int32", [None], gpu)
        batch = fields["sequences"] = len(fields["q_starts"]) - 1
    for name, value in options.items():
        if value is None or name == "q_starts":
            continue
        if name in ("scale", "dropout"):
            fields[name] = real(value, name)
        elif name == "dropout_seed":
            fields[name] = integer(value, name, 0, 2**64 - 1)
        elif name == "softcap":
            fields[name] = _softcap(value)
        elif name == "window":
            fields[name] = _window(value)
        elif name == "mask":
            fields[name] = mask_field(value, gpu)
        elif name in ("alibi_slopes", "sinks"):
            fields[name] = list_field(value, name, "float32", [heads], gpu)
        elif name in ("k_scales", "v_scales"):
            fields[name] = export(checked(value, name, ["float32"], [3], gpu)[..., None])
        else:
            fields.update(_sequence_fields(name, value, batch, gpu))
    if fields.get("dropout") and "dropout_seed" not in fields:
        raise ValueError(
            "dropout needs a dropout_seed: a new one each step, the same in both passes"
        )


def _sequence_fields(name: str, value: Any, batch: int, gpu: Any) -> dict[str, Any]:
    if name == "page_table":
        table = list_field(value, name, "int32", [batch, None], gpu)
        # An empty tensor's address is null, which would say that there is no table.
        stored = (
            gpu.new_zeros(1, dtype=table.dtype) if gpu is not None and 0 in table.shape else table
        )
        return {name: stored, "pages_per_sequence": table.shape[1]}
    if name != "q_offset":
        return {name: list_field(value, name, "int32", [batch + (name == "kv_starts")], gpu)}
    if (value.ndim if torch_of(value) else np.ndim(value)) == 0:
        return {name: integer(value, name)}
    return {"q_offsets": list_field(value, name, "int32", [batch], gpu)}
