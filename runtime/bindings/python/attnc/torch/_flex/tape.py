"""Records what a score_mod or a mask_mod does, quickly enough to do so at every call.

A function may read globals, attributes and closures, so only running it shows what it now computes.
It runs on stand-ins, which are meta tensors. PyTorch's tracer takes milliseconds, so that runs once
for each distinct tape, on a replay. Dynamo follows this file, so it guards what a function reads.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    guard_scalar,
    has_static_value,
    statically_known_true,
)
from torch.overrides import TorchFunctionMode

from . import unseen
from .blocks import Blocks
from .steps import (
    CONSTANT,
    INPUT,
    VARIABLES,
    Step,
    applied,
    element,
    is_position,
    is_whole_axis,
    list_of,
    spread,
    tuple_of,
    untraceable,
)

_VARIABLES = ((INPUT, torch.float32, ()), *[(INPUT, torch.int64, ())] * 4)
_META = torch.device("meta")
_MOST_NUMBERS = 32
_REALS, _INTEGERS = (float, torch.SymFloat), (int, torch.SymInt)

# These mean the same with a tensor in the place of a number, beside one of the wide types.
_LIFTING = frozenset("add sub mul div truediv radd rsub rmul lt le gt ge eq ne".split())  # noqa: SIM905
_WIDE = (torch.bool, torch.int32, torch.int64, torch.float32)
# So do these, but a constant makes their kernels faster.
_LIFTING_SYMBOLS = frozenset(
    "floordiv rfloordiv floor_divide mod remainder clamp clamp_min clamp_max where".split()  # noqa: SIM905
)
_AUGMENTED = frozenset(
    "iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)
_READING = frozenset(
    "__bool__ __int__ __float__ __index__ __array__ __contains__ item tolist numpy".split()  # noqa: SIM905
)


class Recording(NamedTuple):
    steps: tuple[Step, ...]
    score: int
    """The number of the step that gives it."""
    mask: int
    default_dtype: torch.dtype
    """What PyTorch divides integers in."""
    spans: tuple[int, ...]
    """Those of the blocks, whose table is the last input. Without blocks there are none."""


def leaves_of(values: Any) -> list[Any]:
    found = []
    for x in values:
        if isinstance(x, (list, tuple)):
            found.extend(leaves_of(x))
        elif type(x) is slice:
            found.extend((x.start, x.stop, x.step))
        else:
            found.append(x)
    return found


def _example(form: Step) -> Any:
    """A form is a step whose operands are forms, in the place of their numbers."""
    target, operands, rest = form
    if target == INPUT:
        return torch.empty(rest, dtype=operands, device=_META)
    if target == CONSTANT:
        return _META if isinstance(rest, torch.device) else rest
    return applied(target, [_example(each) for each in operands], rest)


@functools.lru_cache(maxsize=4096)
def _known_example(form: Step, _default_dtype: torch.dtype) -> Any:
    return _example(form)


def _is_liftable(x: Any) -> bool:
    if type(x) in _INTEGERS:
        return not statically_known_true(abs(x) >= 2**31)
    return type(x) in _REALS


class Tape(TorchFunctionMode):
    """With `lifts`, the numbers in sums, products and comparisons are inputs, as tensors are."""

    def __init__(self, device: torch.device, *, lifts: bool, beside: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.captured: list[Any] = []
        self._device = device
        self._steps: list[Step] = list(_VARIABLES)
        self._forms: list[Step] = list(_VARIABLES)
        self._traced: dict[Tensor, int] = {}
        self._inputs: dict[Tensor, int] = {}
        self._loose: dict[int, list[tuple[int, int]]] = {}
        """The axes of a step, as those of an input, if that has only been indexed so far."""
        self._pinned: set[tuple[int, int]] = set()
        """The axes whose extents matter. Any other may change, and the recording stays the same."""
        self._numbers_left = _MOST_NUMBERS if lifts else 0
        self._has_gradients = torch.is_grad_enabled()
        self._is_symbolic = torch.compiler.is_compiling()
        self._anchor: Tensor | None = None
        for x in beside:
            self._share_gradient_of(x)

    def record(self, score_mod: Any, mask_mod: Any, blocks: Blocks | None = None) -> Recording:
        score = 0 if score_mod is None else self._result("score_mod", score_mod, 0)
        mask = self._operand(True) if mask_mod is None else self._result("mask_mod", mask_mod, 1)
        if blocks is not None:
            self._input(blocks.table)
        steps = [self._with_extents(n, step) for n, step in enumerate(self._steps)]
        return Recording(
            tuple(steps),
            score,
            mask,
            torch.get_default_dtype(),
            blocks.spans if blocks is not None else (),
        )

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for x in leaves_of((*args, *kwargs.values())):
            if isinstance(x, Tensor) and (x in self._traced or self._is_stray(x)):
                return self.call(function, args, kwargs)
        return self.untraced(function, args, kwargs)

    def untraced(self, function: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo answers `score.device` by itself, with that of the stand-in.
        real = [
            self._device if isinstance(x, torch.device) and x == _META else x
            for x in (*args, *kwargs.values())
        ]
        return applied(function, real, tuple(kwargs))

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        full_name = function.__name__
        name = full_name.strip("_")
        if full_name in _READING:
            raise untraceable(
                f"{name}() of a traced value, as in `if`, `and`, `max` or the module math,",
                "Python does not know the value, so use torch.where, & and |, and tensors",
            )
        if name == "setitem" or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise untraceable(f"{name} in place")
        if name in _AUGMENTED:
            return self._assign(f"__{name[1:]}__", args, kwargs)
        if full_name == f"{name}_" and name not in ("and", "or"):
            return self._assign(name, args, kwargs)
        if name == "getitem":
            function = element
        given = (*args, *kwargs.values())
        lifted = self._lifted_type(name, given)
        operands = tuple([self._operand(each, lifted) for each in given])
        form = function, tuple([self._forms[n] for n in operands]), tuple(kwargs)
        try:
            if self._is_symbolic:
                example = _example(form)
            else:
                example = _known_example(form, torch.get_default_dtype())
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
            raise untraceable(f"{name}, which needs the values of its operands,") from None
        first = example[0] if isinstance(example, (tuple, list)) and len(example) > 0 else example
        if not isinstance(first, Tensor):
            return self._device if isinstance(example, torch.device) else example
        if self._has_gradients and not torch.is_grad_enabled():
            raise untraceable("an autograd.Function or no_grad", "its gradient would be another")
        if function is not element or not self._index_loosely(operands[0], *args):
            self._pin(operands)
        return self._stand_ins((function, operands, tuple(kwargs)), example)

    def _assign(self, name: str, args: Any, kwargs: Any) -> Tensor:
        """`x += y` makes `x` stand for the sum."""
        x = args[0]
        if not hasattr(Tensor, name):
            raise untraceable(f"{name} in place")
        result = self.call(getattr(Tensor, name), args, kwargs)
        is_wider = result.is_floating_point() or x.dtype == torch.bool != result.dtype
        if result.shape != x.shape or (is_wider and not x.is_floating_point()):
            raise untraceable(f"{name} in place, which would change its operand's type or shape,")
        result = self.call(Tensor.to, (result, x.dtype), {})
        self._bound(x, self._traced[result])
        return x if x.is_meta else result  # type: ignore[no-any-return]

    def _result(self, name: str, function: Any, first: int) -> int:
        variables = [self._stand_in(n) for n in range(first, len(VARIABLES))]
        with self:
            result = function(*variables)
        if result is None:
            raise TypeError(f"{name} returned None")
        number = self._operand(result)
        self._pin([number])
        return number

    def _lifted_type(self, name: str, given: Sequence[Any]) -> torch.dtype | None:
        """The type of the inputs that stand for this call's numbers, if any do."""
        if name not in _LIFTING and name not in _LIFTING_SYMBOLS:
            return None
        numbers = [x for x in given if type(x) in _REALS or type(x) in _INTEGERS]
        if not 0 < len(numbers) <= self._numbers_left or not all(map(_is_liftable, numbers)):
            return None
        if name in _LIFTING_SYMBOLS:
            if not self._is_symbolic or all(has_static_value(x) for x in numbers):
                return None
        elif len(given) != 2 or not isinstance(given[0], Tensor):
            return None
        types = [x.dtype for x in given if isinstance(x, Tensor)]
        if not all(each in _WIDE for each in types):
            return None
        if torch.float32 in types:
            return torch.float32
        if any(type(x) in _REALS for x in numbers):
            return torch.float32 if torch.get_default_dtype() == torch.float32 else None
        return torch.int32 if torch.int32 in types else torch.int64

    def _operand(self, x: Any, lifted: torch.dtype | None = None) -> int:
        if isinstance(x, Tensor):
            if (number := self._traced.get(x)) is not None:
                return number
            return self._operand(self._recovered(x)) if self._is_stray(x) else self._input(x)
        if lifted is not None and (type(x) in _REALS or type(x) in _INTEGERS):
            self._numbers_left -= 1
            self.captured.append(x)
            return self._append((INPUT, lifted, ()))
        if isinstance(x, (list, tuple)):
            return self._group(list_of if isinstance(x, list) else tuple_of, x)
        if type(x) is slice:
            return self._group(slice, (x.start, x.stop, x.step))
        if isinstance(x, (np.ndarray, np.generic)):
            if x.ndim > 0:
                raise untraceable("a NumPy array", "make it a tensor")
            x = x.item()
        if type(x) is str and x.split(":")[0] in ("cpu", "cuda"):
            x = _META
        if type(x) in _REALS or type(x) in _INTEGERS:
            x = guard_scalar(x)
        return self._append((CONSTANT, type(x), x))

    def _is_stray(self, x: Tensor) -> bool:
        return x.is_meta and self._device != _META

    def _recovered(self, x: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            found = unseen.recovered(x, self._stand_in, self.__torch_function__)
            if found is not None:
                return found
        raise untraceable("a value from an earlier call, or from code that hides its calls,")

    def _group(self, function: Any, items: Sequence[Any]) -> int:
        operands = tuple([self._operand(each) for each in items])
        self._pin(operands)
        form = function, tuple([self._forms[n] for n in operands]), ()
        return self._append((function, operands, ()), form)

    def _input(self, x: Tensor) -> int:
        if x not in self._inputs:
            self.captured.append(x)
            self._share_gradient_of(x)
            number = self._inputs[x] = self._append((INPUT, x.dtype, tuple(x.shape)))
            self._loose[number] = [(number, axis) for axis in range(x.dim())]
        return self._inputs[x]

    def _index_loosely(self, number: int, x: Tensor, index: Any) -> bool:
        """Hands the axes that an index leaves on to the next step, unless their extents matter."""
        items = spread(index, x.dim())
        if number not in self._loose or not all(is_position(i) or is_whole_axis(i) for i in items):
            return False
        axes = self._loose[number]
        self._loose[len(self._steps)] = [axes[n] for n, i in enumerate(items) if is_whole_axis(i)]
        return True

    def _pin(self, numbers: Sequence[int]) -> None:
        for n in numbers:
            for axis in self._loose.get(n, ()):
                self._pinned.add(axis)

    def _with_extents(self, number: int, step: Step) -> Step:
        if step[0] != INPUT or not step[2]:
            return step
        shape = [
            operator.index(extent) if (number, axis) in self._pinned else 2
            for axis, extent in enumerate(step[2])
        ]
        return INPUT, step[1], tuple(shape)

    def _stand_ins(self, step: Step, example: Any) -> Any:
        if isinstance(example, Tensor):
            return self._stand_in(self._append(step, (INPUT, example.dtype, tuple(example.shape))))
        number = self._append(step)
        items = [
            self._stand_ins((operator.getitem, (number, self._operand(n)), ()), each)
            for n, each in enumerate(example)
        ]
        return type(example)(items)

    def _stand_in(self, number: int) -> Tensor:
        x: Tensor = _example(self._forms[number])
        if self._anchor is not None and x.is_floating_point():
            x = x + self._anchor.to(x.dtype)
        return self._bound(x, number)

    def _bound(self, x: Tensor, number: int) -> Tensor:
        self._traced[x] = number
        if torch.compiler.is_dynamo_compiling():
            unseen.note(x, number)
        return x

    def _share_gradient_of(self, x: Tensor) -> None:
        """Dynamo would inline an autograd.Function unseen, if no operand required a gradient."""
        if self._anchor is None and torch.compiler.is_dynamo_compiling() and x.requires_grad:
            self._anchor = x.to(_META).sum()

    def _append(self, step: Step, form: Step | None = None) -> int:
        self._steps.append(step)
        self._forms.append(step if form is None else form)
        return len(self._steps) - 1
