"""Keyword options as the fields of the C API. The runtime checks what it can see for itself."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._arrays import broadcast, checked, checked_mask, compact, export, list_field, type_name
from ._cache_types import BLOCK_BYTES, CODES, checked_cache_type
from ._scalars import flag, integer, real
from ._tensors import torch_of

ParamTypes = Mapping[str, tuple[str, int]]


def window_sides(window: Any) -> list[Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), with None for no bound")
    return [-1 if side is None else side for side in window]


def checked_window(value: Any, name: str) -> tuple[int, ...]:
    return tuple(integer(side, name, -1, sys.maxsize) for side in window_sides(value))


def checked_softcap(value: Any, name: str) -> float:
    softcap = real(value, name)
    if np.float32(softcap) == 0:  # which the C API would take for "none"
        raise ValueError(f"softcap is {value}; it must be positive, or None")
    return softcap


def _seed(value: Any, name: str) -> int:
    return integer(
        value.item() if torch_of(value) and value.numel() == 1 else value, name, 0, 2**64 - 1
    )


def checked_arithmetic(value: Any, name: str = "arithmetic") -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; it must be 'f32', 'bf16', 'i16', 'i8' or None")
    if value not in ("f32", "bf16", "i16", "i8"):
        raise ValueError(f"{name} is {value!r}; it must be 'f32', 'bf16', 'i16', 'i8' or None")
    return value


SCALARS: dict[str, Callable[[Any, str], Any]] = {
    "scale": real,
    "window": checked_window,
    "softcap": checked_softcap,
    "dropout": real,
    "dropout_seed": _seed,
    "arithmetic": checked_arithmetic,
    "cache_dtype": checked_cache_type,
}
"""The options that become one field of the same name, with the function that checks each.

A new one also needs a field in `_ops.call.Call`, and a case in the native module's `set_option`.
"""

LISTS = {
    **dict.fromkeys(["kv_lengths", "q_starts", "kv_starts", "page_table", "indices"], "int32"),
    **dict.fromkeys(["alibi_slopes", "mask_slopes", "sinks"], "float32"),
}
OPTIONS = frozenset([*SCALARS, *LISTS, "q_offset", "mask", "k_scales", "v_scales"])
"""A spec's param of the same name replaces any of these."""


def mask_field(mask: Any, gpu: Any) -> object:
    mask = checked_mask(mask, "mask", gpu)
    if type_name(mask.dtype) != "float64":
        return export(mask)
    # Finite values stay finite, because only -inf hides a key.
    wide, limit = compact(mask), float(np.finfo(np.float32).max)
    if torch_of(wide):
        narrow = wide.clip(-limit, limit).where(wide.isfinite(), wide).float().contiguous()
    else:
        narrow = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide).astype(np.float32, "C")
    return export(broadcast(narrow, mask.shape))


def split_keywords(
    keywords: dict[str, Any], types: ParamTypes, known: frozenset[str] = OPTIONS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `known` options, and the spec's params. A mapping under `params` holds more of those."""
    if not types and known.issuperset(keywords):
        return keywords, {}
    options, params = {}, {}
    for name, value in keywords.items():
        if name in known and name not in types:
            options[name] = value
        else:
            params[name] = value
    if isinstance(params.get("params"), Mapping):
        for name, value in params.pop("params").items():
            if name in params:
                raise TypeError(f"the param {name!r} is given both as a keyword and in params")
            params[name] = value
    for name in params:
        if name not in types:
            hint = f"; the spec's params are {', '.join(types)}" if types else ""
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    return options, params


def param_fields(values: Mapping[str, Any], types: ParamTypes, gpu: Any) -> dict[str, Any]:
    """A spec counts a condition as 0 or 1, so its integers may be given as booleans."""
    fields: dict[str, Any] = {}
    for name, value in values.items():
        dtype, rank = types[name]
        if rank > 0:
            fields[name] = list_field(value, name, dtype, [None] * rank, gpu, booleans=True)
        elif dtype == "float32":
            fields[name] = float(np.float32(real(value, name)))
        else:
            number = value.item() if torch_of(value) and value.numel() == 1 else value
            is_flag = dtype == "bool" or isinstance(number, bool)
            fields[name] = int(flag(number, name)) if is_flag else integer(number, name)
    return fields


def add_options(
    fields: dict[str, Any], options: Mapping[str, Any], shape: Sequence[int], gpu: Any
) -> None:
    """Adds the options that are not None, for queries of this shape."""
    batch, heads = shape[0], shape[1]
    fields["causal"] = flag(options["causal"], "causal")
    if (starts := options.get("q_starts")) is not None:
        fields["q_starts"] = list_field(starts, "q_starts", "int32", [None], gpu)
        batch = fields["sequences"] = len(fields["q_starts"]) - 1
    for name, value in options.items():
        if value is None or name in ("q_starts", "causal", "threads"):
            continue
        if name == "cache_dtype":
            if value in BLOCK_BYTES:  # The arrays of any other type say so themselves.
                fields[name] = CODES[value]
        elif name in SCALARS:
            fields[name] = SCALARS[name](value, name)
        elif name == "indices":
            fields[name] = list_field(value, name, "int32", [shape[0], None, shape[2], None], gpu)
            if fields[name].shape[1] == 0:  # which the C API would take for "none"
                raise ValueError("indices has 0 heads, but it must have 1, or those of k")
        elif name == "mask":
            fields[name] = mask_field(value, gpu)
        elif name in ("alibi_slopes", "mask_slopes", "sinks"):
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
