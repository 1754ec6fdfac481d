"""One call of attention, in the types that PyTorch's operators take."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays import checked_mask, compact, refuse_booleans, small_array
from ..._gradients import DIFFERENTIABLE, PARAM
from ..._library import Library, Values
from ..._options import OPTIONS, checked_seed, split_keywords, window_sides
from ..._scalars import flag, integer, real
from ..._tensors import refuse_gradient, require_dense

Call = dict[str, Any]
"""q, k, v, the library's key, the options that are given, and each param under PARAM + its name."""


def call_of(library: Library, q: Any, k: Any, v: Any, options: Values, params: Values) -> Call:
    """It copies what autograd would not notice a change in.

    Dynamo traces this, so it must not read a tensor or fix a symbolic number. The kernel checks
    those values when it runs.
    """
    call = {"q": _dense(q, "q"), "k": _dense(k, "k"), "v": _dense(v, "v"), "library": library.key}
    for name, value in split_keywords(options, ())[0].items():
        if value is not None:
            call[name] = _KINDS[OPTIONS[name]][1](value, name)
    for name, value in params.items():
        call[PARAM + name] = _param(value, name, *library.params[name])
    return call


def keywords_of(call: Call) -> tuple[Values, Values]:
    """The options and the params, as the native module takes them."""
    options = {name: x for name, x in call.items() if name in OPTIONS}
    return options, {name[len(PARAM) :]: x for name, x in call.items() if name.startswith(PARAM)}


def arguments_of(call: Call) -> Values:
    """The keywords of the operator, whose schema can have neither a mapping nor a union."""
    params = keywords_of(call)[1]
    arguments = {name: x for name, x in call.items() if not name.startswith(PARAM)}
    if isinstance(call.get("q_offset"), Tensor):
        arguments["q_offsets"] = arguments.pop("q_offset")
    return {**arguments, "params": list(params.values()), "param_names": " ".join(params)}


def call_from(names: Iterable[str], arguments: Sequence[Any]) -> Call:
    """The inverse of `arguments_of`. The dispatcher passes them by position, less any defaults."""
    call = {name: x for name, x in zip(names, arguments, strict=False) if x is not None}
    if "q_offsets" in call:
        call["q_offset"] = call.pop("q_offsets")
    params = zip(call.pop("param_names").split(), call.pop("params"), strict=True)
    return call | {PARAM + name: x for name, x in params}


def _dense(x: Tensor, name: str) -> Tensor:
    require_dense(x, name)
    return x


def _flag(value: Any, name: str) -> bool:
    return bool(value) if isinstance(value, torch.SymBool) else flag(value, name)


def _real(value: Any, name: str) -> Any:
    return value if isinstance(value, torch.SymFloat) else real(value, name)


def _integer(value: Any, name: str) -> Any:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    return integer(value, name, -(2**63), 2**63 - 1)


def _offset(value: Any, name: str) -> Any:
    is_one = isinstance(value, (int, torch.SymInt))
    return _integer(value, name) if is_one else _listed(value, name, "int32")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; it must be a string, or None")
    return value


def _seed(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, torch.SymInt) or (type(value) is int and 0 <= value < 2**63):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    return torch.tensor(checked_seed(value, name), dtype=torch.uint64)


def _array(array: Any, name: str) -> Tensor:
    """A NumPy array is copied, but what is broadcast stays so."""
    if isinstance(array, Tensor):
        return _dense(array, name)
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array)
    own = np.array(compact(checked_mask(array, name)), order="C")
    if own.dtype.kind == "V":  # NumPy has no bfloat16 of its own, so PyTorch does not know it.
        return torch.from_numpy(own.view(np.int16)).view(torch.bfloat16).expand(array.shape)
    return torch.from_numpy(own).expand(array.shape)


def _is_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_traced, value))
    return isinstance(value, (Tensor, torch.SymInt))


def _listed(value: Any, name: str, dtype: str, booleans: bool = False) -> Tensor:
    """A tensor with memory of its own, since the caller may refill a list for the next step."""
    refuse_gradient(value, name)
    if isinstance(value, Tensor):
        return _dense(value, name).clone()
    is_list = isinstance(value, (list, tuple))
    if is_list and not booleans:  # A tensor would hide those among numbers.
        refuse_booleans(value, name)
    if is_list and _is_traced(value):
        return torch.stack([_listed(each, name, dtype, booleans) for each in value])
    if isinstance(value, torch.SymInt):
        return torch.full((), value, device="cpu")
    if torch.compiler.is_dynamo_compiling():
        return torch.tensor(
            value, dtype=torch.float32 if dtype == "float32" else None, device="cpu"
        )
    return torch.from_numpy(small_array(value, name, dtype, None, booleans=booleans))


def _reals(value: Any, name: str) -> Tensor:
    is_learned = name in DIFFERENTIABLE and isinstance(value, Tensor)
    return _dense(value, name) if is_learned else _listed(value, name, "float32")


def _param(value: Any, name: str, dtype: str, rank: int) -> Tensor:
    if dtype == "float32" and isinstance(value, Tensor):
        return _dense(value, name).clone()  # Its gradient passes through the copy.
    if rank > 0 or isinstance(value, Tensor):
        return _listed(value, name, dtype, booleans=True)
    if dtype == "float32":
        return torch.full((), real(value, name), dtype=torch.float32, device="cpu")
    number = int(flag(value, name)) if dtype == "bool" or isinstance(value, bool) else value
    return torch.full((), _integer(number, name), dtype=torch.int64, device="cpu")


# For each kind of option, its type in the schema and the function that gives it that type.
_KINDS: Mapping[str, tuple[str, Callable[[Any, str], Any]]] = {
    "flag": ("bool", _flag),
    "real": ("float", _real),
    "integer": ("SymInt", _integer),
    "offset": ("SymInt", _offset),
    "window": ("SymInt[]", lambda x, name: [_integer(side, name) for side in window_sides(x)]),
    "text": ("str", _text),
    "seed": ("Tensor", _seed),
    "array": ("Tensor", _array),
    "int32": ("Tensor", lambda x, name: _listed(x, name, "int32")),
    "float32": ("Tensor", _reals),
}

PARAMETERS = {
    **{name: f"Tensor {name}" for name in "qkv"},
    "params": "Tensor[] params",
    "param_names": "str param_names",
    "library": "str library",
    **{name: f"{_KINDS[kind][0]}? {name}=None" for name, kind in OPTIONS.items()},
    "q_offsets": "Tensor? q_offsets=None",
}
"""The operator's, as its schema declares them."""
