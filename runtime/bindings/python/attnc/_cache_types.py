"""The types that keys and values are stored in."""

from typing import Any

from ._arrays import FLOATS, Array, checked, type_name

CODES = {"f32": 1, "f16": 2, "bf16": 3, "i8": 4, "q8_0": 6, "q4_0": 7}
"""As attnc_dtype numbers them."""

BLOCK = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}

_ARRAY_TYPES = dict(zip(CODES, (*FLOATS, "int8", "uint8", "uint8"), strict=True))


def checked_cache_type(value: Any, name: str) -> str:
    if not isinstance(value, str) or value not in CODES:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(CODES)}")
    return value


def code_of(cache_dtype: Any) -> int:
    return CODES[checked_cache_type(cache_dtype, "cache_dtype")]


def checked_cache(x: Array, name: str, cache_dtype: str | None, gpu: Any = None) -> Array:
    """Keys or values, as `checked` returns them. Bytes must be whole blocks of `cache_dtype`."""
    if cache_dtype is None:
        if type_name(getattr(x, "dtype", None)) == "uint8":
            raise TypeError(f"{name} has type uint8; for blocks, pass cache_dtype='q8_0' or 'q4_0'")
        return checked(x, name, (*FLOATS, "int8"), (4,), gpu)
    x = checked(x, name, [_ARRAY_TYPES[checked_cache_type(cache_dtype, "cache_dtype")]], (4,), gpu)
    if x.shape[3] % BLOCK_BYTES.get(cache_dtype, 1) != 0:
        raise ValueError(
            f"{name} has rows of {x.shape[3]} bytes, which are not whole {cache_dtype} blocks of "
            f"{BLOCK_BYTES[cache_dtype]}"
        )
    return x


def width_of(x: Any, cache_dtype: str | None) -> Any:
    """How many components a row of keys or values has."""
    return (
        x.shape[3] // BLOCK_BYTES[cache_dtype] * BLOCK if cache_dtype in BLOCK_BYTES else x.shape[3]
    )
