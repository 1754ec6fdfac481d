"""A variant as the text of a spec, with params that are named after its variables."""

import collections
import functools
import inspect
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ... import _command
from ..._kernels import KEYWORDS
from . import checks
from .aten import kind_of
from .steps import VARIABLES, untraceable
from .tape import Tape, leaves_of
from .terms import Bounds, Kind, bounds_of
from .variant import Variant, text_of

_DEEPEST = 8
_POSITIONS = 2**15
"""A spec's integers must stay within 32 bits for at least this many tokens."""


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


def _objection_to(text: str) -> str:
    """What the compiler finds wrong with the text of a spec, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.toml")
        # The compiler reads this key last. Its error stops the command before any kernel is made.
        spec.write_text(f"arithmetic = []\n{text}", encoding="utf-8")
        command: list[str | Path] = [_command.PROGRAM, "generate", spec, "-o", folder]
        done = subprocess.run(
            command, env=_command.environment(), capture_output=True, text=True, check=False
        )
    found = re.search(r"spec\.toml:(\d+):\d+: error: (.*)", done.stderr)
    if found is None:
        raise RuntimeError(f"the attnc command failed: {done.stderr.strip()}")
    return "" if found[1] == "1" else found[2]


@functools.cache
def _is_taken(name: str) -> bool:
    """Whether the compiler refuses a param of this name, or the language already has the name."""
    start = 'name = "x"\nhead_dim = 1\n'
    declared = (f"{start}[params]\n{name} = {value}" for value in ("0", '"i32[]"'))
    if name in (*KEYWORDS, "v", "params") or any(map(_objection_to, declared)):
        return True
    return not _objection_to(f'{start}mask = "{name}"').startswith("unknown name")


def _identifier(name: str, taken: Sequence[str]) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_0123456789")[:48] or "param"
    while name in taken or _is_taken(name):
        name += "_"
    return name


class _NamingTape(Tape):
    """It records `-slopes` too, so that the param is `slopes` and not its negation."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__(torch.device("cpu"), lifts=False)
        self._names = names

    def untraced(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = super().untraced(function, args, kwargs)
        is_named = any(id(x) in self._names for x in leaves_of((*args, *kwargs.values())))
        return self.call(function, args, kwargs) if is_named and torch.is_tensor(result) else result


def _require_32_bits(variant: Variant, captured: dict[int, Tensor]) -> None:
    """No Python runs beside a spec, so only the values that the tensors have now can be checked."""
    known: dict[int, Bounds] = dict.fromkeys(range(1, len(VARIABLES)), (0, _POSITIONS - 1))
    for n in variant.used:
        x = captured[n].detach()
        if x.dtype == torch.float64:
            checks.require_near_f32(x)
        elif kind_of(x.dtype) == Kind.INT and x.numel() > 0:
            known[n] = checks.range_of(x)
    for ends in bounds_of(variant.order, known).values():
        if any(checks.LARGEST < abs(end) < math.inf for end in ends):
            raise OverflowError(
                f"an integer in a score_mod or a mask_mod may reach {max(ends, key=abs)} within "
                f"{_POSITIONS} tokens, but those of a spec have 32 bits"
            )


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
    tape = _NamingTape(variables)
    recording = tape.record(score_mod, mask_mod)
    captured = dict(enumerate(tape.captured, len(VARIABLES)))
    unnamed = {n: x for n, x in captured.items() if id(x) not in variables}
    constants = {n: x.item() for n, x in unnamed.items() if x.dim() == 0}
    variant = Variant(recording, constants=constants)
    names = list(VARIABLES)
    defaults = {}
    for n, x in captured.items():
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
    _require_32_bits(variant, captured)
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    given = {"name": name, "head_dim": head_dim, "dtype": dtype} | (
        {"backward": True} if backward else {}
    )
    keys = {key: json.dumps(value) for key, value in given.items()}
    text = text_of(keys, variant.roots, variant.types, names, defaults)
    if objection := _objection_to(text):
        raise ValueError(f"the compiler refuses the spec: {objection}")
    return text
