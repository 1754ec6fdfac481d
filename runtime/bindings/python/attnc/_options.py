"""Keywords as options and params, and checks that native code and tracers share.

The native module has the table of options, in options.h.
"""

from collections.abc import Collection, Mapping
from typing import Any

from . import _native
from ._arrays import broadcast, list_field
from ._scalars import integer, item_of

OPTIONS = _native.attention_options
"""The kind of each of attention's options, by name. A spec's param of that name replaces it."""


def split_keywords(
    keywords: dict[str, Any], names: Collection[str], known: Collection[str] = OPTIONS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `known` options, and the params of these `names`. A mapping under `params` has more."""
    options, params = {}, {}
    for name, value in keywords.items():
        if name in known and name not in names:
            options[name] = value
        else:
            params[name] = value
    if not params:
        return options, params
    if isinstance(params.get("params"), Mapping):
        for name, value in params.pop("params").items():
            if name in params:
                raise TypeError(f"the param {name!r} is given both as a keyword and in params")
            params[name] = value
    for name in params:
        if name not in names:
            hint = f"; the spec's params are {', '.join(names)}" if names else ""
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    return options, params


def window_sides(window: Any) -> tuple[Any, Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), with None for no bound")
    left, right = window
    return -1 if left is None else left, -1 if right is None else right


def checked_seed(value: Any, name: str) -> int:
    return integer(item_of(value), name, 0, 2**64 - 1)


def checked_arithmetic(value: Any, name: str = "arithmetic") -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; it must be 'f32', 'bf16', 'i16', 'i8' or None")
    if value not in ("f32", "bf16", "i16", "i8"):
        raise ValueError(f"{name} is {value!r}; it must be 'f32', 'bf16', 'i16', 'i8' or None")
    return value


def chosen(value: Any, name: str, words: str) -> int:
    if not isinstance(value, str) or value not in (choices := words.split()):
        raise ValueError(f"{name} is {value!r}; it must be one of {words.replace(' ', ', ')}")
    return choices.index(value) + 1


def position_rows(positions: Any, batch: int, length: int, gpu: Any) -> Any:
    """[batch, length]. One row of them may serve every sequence."""
    given = list_field(positions, "positions", "int32", None, gpu)
    if given.shape not in ((batch, length), (length,), (1, length)):
        raise ValueError(f"positions has shape {list(given.shape)}; it must be {[batch, length]}")
    return broadcast(given, (batch, length))
