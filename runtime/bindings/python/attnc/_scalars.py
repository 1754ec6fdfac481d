"""Numbers and flags, checked."""

import operator
from typing import Any

import numpy as np

from ._tensors import refuse_gradient, torch_of


def _is_boolean(value: Any) -> bool:
    torch = torch_of(value)
    return isinstance(value, (bool, np.bool_)) if torch is None else value.dtype == torch.bool


def integer(value: Any, name: str, low: int = -(2**31), high: int = 2**31 - 1) -> int:
    if type(value) is not int and _is_boolean(value):
        raise TypeError(f"{name} is {value!r}; it must be an integer, and not a boolean")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}; it must be from {low} to {high}")
    return number


def real(value: Any, name: str) -> float:
    # A tolerance looks like a switch, and True would be the loosest there is.
    is_switch = name == "tolerance" and isinstance(value, (bool, np.bool_))
    if is_switch or not (isinstance(value, (int, float)) or hasattr(value, "__float__")):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    refuse_gradient(value, name)
    return float(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def item_of(value: Any) -> Any:
    """The number in a tensor of one element. Anything else stays as it is."""
    return value.item() if torch_of(value) and value.numel() == 1 else value


def counted(value: Any, name: str, is_flag: bool) -> int:
    """A spec counts a condition as 0 or 1, so its integers may be given as booleans."""
    number = value if type(value) is int else item_of(value)
    return int(flag(number, name)) if is_flag or type(number) is bool else integer(number, name)
