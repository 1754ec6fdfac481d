"""A variant as the text of a spec, with params that are named after its variables."""

import collections
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..._kernels import KEYWORDS
from .tape import Symbol, Tape, untraceable
from .variant import Variant, record

_DEEPEST = 8

# The language's names, the keys that [params] refuses, and the words of C that Python allows.
_TAKEN = KEYWORDS | set(
    """s b h q k v true false abs min max exp exp2 log tanh sqrt floor row q_length kv_length
    inf size sigmoid log2 pow sin cos clamp score mask backward params auto bool case
    char const default delete do double enum export float int long new operator private
    public register short signed static struct switch template this union unsigned""".split()  # noqa: SIM905
)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _members(name: str, x: Any) -> dict[str, Any]:
    """What `x` may read, by name."""
    if isinstance(x, functools.partial):
        return {
            name: x.func,
            **inspect.signature(x.func).bind_partial(*x.args, **x.keywords).arguments,
        }
    if inspect.ismethod(x):
        return {name: x.__func__, "": x.__self__}
    if inspect.isfunction(x):
        used = {
            each: x.__globals__[each] for each in _names_in(x.__code__) if each in x.__globals__
        }
        defaults = {each.name: each.default for each in inspect.signature(x).parameters.values()}
        return used | defaults | dict(inspect.getclosurevars(x).nonlocals)
    items: dict[Any, Any] = {}
    if isinstance(x, torch.nn.Module):
        items = {**vars(x), **dict(x.named_buffers()), **dict(x.named_parameters())}
    elif isinstance(x, dict | list | tuple):
        items = x if isinstance(x, dict) else dict(enumerate(x))
    elif not inspect.ismodule(x) and not inspect.isclass(x):
        items = getattr(x, "__dict__", {})
    prefix = "" if name in ("", "self") else f"{name}_"
    call = (
        {"call": type(x).__call__} if callable(x) and inspect.isfunction(type(x).__call__) else {}
    )
    return call | {f"{prefix}{key}": value for key, value in items.items()}


def _variables(*functions: Any) -> dict[int, str]:
    """The nearest name of each tensor that the functions can reach, by the tensor's id."""
    names: dict[int, str] = {}
    seen: dict[int, Any] = {}
    queue = collections.deque(("", function, 0) for function in functions)
    while queue:
        name, x, depth = queue.popleft()
        if id(x) in seen or depth > _DEEPEST:
            continue
        seen[id(x)] = x
        if isinstance(x, Tensor):
            names[id(x)] = name
        else:
            queue.extend((*member, depth + 1) for member in _members(name, x).items())
    return names


def _identifier(name: str, taken: Sequence[str]) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_0123456789")[:48] or "param"
    while name in _TAKEN or name in taken:
        name += "_"
    return name


class _RecordVariables(TorchFunctionMode):
    """Puts `-slopes` on the tape too, so that the param is `slopes` and not its negation."""

    def __init__(self, tape: Tape, names: dict[int, str]) -> None:
        super().__init__()
        self._tape, self._names = tape, names

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = tree_leaves((args, kwargs))
        if any(type(each) is Symbol for each in leaves):
            return self._tape.call(function, args, kwargs)
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and any(id(each) in self._names for each in leaves):
            return self._tape.call(function, args, kwargs)
        return result


def to_spec(
    name: str,
    head_dim: int | Sequence[int] | str,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dtype: str | Sequence[str] | torch.dtype = "f32",
    backward: bool = False,
) -> str:
    """The spec of FlexAttention's two functions, for `attnc generate` or `attnc.compile`.

    Captured tensors are params, named after their variables. One without dimensions has its
    present value as its default. Python's numbers are constants.
    """
    variables = _variables(score_mod, mask_mod)
    tape = Tape(torch.device("cpu"), lifts=False)
    with _RecordVariables(tape, variables):
        recording = record(tape, score_mod, mask_mod)
    unnamed = {n: x for n, x in enumerate(tape.captured) if id(x) not in variables}
    variant = Variant(recording, {n: x.item() for n, x in unnamed.items() if x.dim() == 0})
    names: list[str] = []
    defaults = {}
    for n, x in enumerate(tape.captured):
        if n in unnamed and n in variant.used:
            raise untraceable(
                f"a tensor of shape {list(x.shape)} that has no name",
                "make it outside the function",
            )
        names.append(_identifier(variables.get(id(x), ""), names))
        if x.dim() == 0 and x.isfinite():
            defaults[n] = x.item()
        elif x.dim() == 0 and n in variant.used:
            raise ValueError(f"{names[-1]} is {x.item()}, but a param's default must be finite")
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    given = {"name": name, "head_dim": head_dim, "dtype": dtype} | (
        {"backward": True} if backward else {}
    )
    return variant.text({key: json.dumps(value) for key, value in given.items()}, names, defaults)
