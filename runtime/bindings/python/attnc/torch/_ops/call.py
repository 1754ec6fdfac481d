"""One call of attention, in the types that PyTorch's operators take."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arrays import checked_mask, compact, refuse_booleans, small_array
from ..._library import STOCK_LIBRARY, Library, Values
from ..._options import LISTS, OPTIONS, SCALARS, window_sides
from ..._scalars import flag, integer, real
from ..._tensors import refuse_gradient, require_dense


class Call(NamedTuple):
    """The arguments of `attnc::attention`. An option that has a field here reaches both passes.

    Exported programs hold these by position, so a new field goes last and has a default.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    seed: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    heads_inside: bool = False
    """Whether the output is stored as [batch, length, heads, dim]."""
    q_offset: int | None = 0
    """The default is PyTorch's: the first query lines up with the first key."""
    q_offsets: Tensor | None = None
    window: list[int] | None = None
    kv_lengths: Tensor | None = None
    alibi_slopes: Tensor | None = None
    q_starts: Tensor | None = None
    kv_starts: Tensor | None = None
    page_table: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    threads: int | None = None
    library: str = STOCK_LIBRARY.key
    param_names: str = ""
    """The names of `params`, with spaces between."""
    params: list[Tensor] | None = None
    arithmetic: str | None = None
    indices: Tensor | None = None
    cache_dtype: str | None = None
    mask_slopes: Tensor | None = None


_OPTIONS = [name for name in Call._fields if name in (*OPTIONS, "causal", "threads")]
_options_in = operator.attrgetter(*_OPTIONS)


def keywords_of(call: Call) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options and the params, as `Library` takes them."""
    options = dict(zip(_OPTIONS, _options_in(call), strict=True))
    if call.seed is not None:
        options["dropout_seed"] = call.seed
    if call.q_offsets is not None:
        options["q_offset"] = call.q_offsets
    if not call.params:
        return options, {}
    return options, dict(zip(call.param_names.split(), call.params, strict=True))


def call_of(library: Library, q: Any, k: Any, v: Any, options: Values, params: Values) -> Call:
    """The inverse of `keywords_of`. It copies what autograd would not notice a change in.

    Dynamo traces this, so it must not read a tensor or fix a symbolic number. The kernel checks
    those values when it runs.
    """
    fields: dict[str, Any] = {"q_offset": None}
    for name, value in options.items():
        if value is not None or name == "causal":
            field, converted = _field(name, value)
            fields[field] = converted
    return Call(
        _dense(q, "q"), _dense(k, "k"), _dense(v, "v"), **library_fields(library, params), **fields
    )


def library_fields(library: Library, params: Values) -> dict[str, Any]:
    """The fields of a `Call` that name its kernels and hold their params."""
    if not params:
        return {"library": library.key}
    for name in params:
        if name not in library.params:
            raise TypeError(f"params has {name!r}, which is not a param of the kernels")
    values = [_param(x, name, *library.params[name]) for name, x in params.items()]
    return {"library": library.key, "param_names": " ".join(params), "params": values}


def _field(name: str, value: Any) -> tuple[str, Any]:
    if name == "causal":
        return name, flag(value, name)
    if name in ("mask", "k_scales", "v_scales"):
        return name, _dense(value, name) if isinstance(value, Tensor) else _copied(value, name)
    if name == "sinks" and isinstance(value, Tensor):
        return name, _dense(value, name)
    if name in LISTS:
        return name, _listed(value, name, LISTS[name])
    if name == "q_offset" and not isinstance(value, (int, torch.SymInt)):
        return "q_offsets", _listed(value, name, "int32")
    if name in ("q_offset", "threads"):
        return name, _integer(value, name)
    if name == "window":
        return name, [_integer(side, name) for side in window_sides(value)]
    if name == "dropout_seed":
        return "seed", _seed(value)
    if name in ("scale", "softcap", "dropout"):
        return name, value if isinstance(value, torch.SymFloat) else real(value, name)
    return name, SCALARS[name](value, name)


def _dense(x: Tensor, name: str) -> Tensor:
    require_dense(x, name)
    return x


def _integer(value: Any, name: str) -> Any:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    return integer(value, name, -(2**63), 2**63 - 1)


def _seed(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, torch.SymInt) or (type(value) is int and 0 <= value < 2**63):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    return torch.tensor(SCALARS["dropout_seed"](value, "dropout_seed"), dtype=torch.uint64)


def _copied(array: Any, name: str) -> Tensor:
    """A tensor of a NumPy array. What is broadcast stays so."""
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
    if not booleans and isinstance(value, (list, tuple)):
        refuse_booleans(value, name)  # A tensor would hide those among numbers.
    if isinstance(value, (list, tuple)) and _is_traced(value):
        return torch.stack([_listed(each, name, dtype, booleans) for each in value])
    if isinstance(value, torch.SymInt):
        return torch.full((), value, device="cpu")
    if torch.compiler.is_dynamo_compiling():
        return torch.tensor(
            value, dtype=torch.float32 if dtype == "float32" else None, device="cpu"
        )
    return torch.from_numpy(small_array(value, name, dtype, None, booleans=booleans))


def _param(value: Any, name: str, dtype: str, rank: int) -> Tensor:
    if dtype == "float32" and isinstance(value, Tensor):
        return _dense(value, name).clone()  # Its gradient passes through the copy.
    if rank > 0 or isinstance(value, Tensor):
        return _listed(value, name, dtype, booleans=True)
    if dtype == "float32":
        return torch.full((), real(value, name), dtype=torch.float32, device="cpu")
    number = int(flag(value, name)) if dtype == "bool" or isinstance(value, bool) else value
    return torch.full((), _integer(number, name), dtype=torch.int64, device="cpu")
