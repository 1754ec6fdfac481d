"""Records what a score_mod or a mask_mod does, quickly enough to do so at every call.

A function may read globals, attributes and closures, so only running it shows what it now computes.
PyTorch's tracer takes milliseconds. It therefore runs once for each distinct tape, on a replay.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

Step = tuple[Any, ...]
"""(INPUT, dtype, shape), (CONSTANT, type, value), or (target, operands, keywords). The target is a
function or the name of a method, and the operands are the numbers of earlier steps."""

INPUT, CONSTANT = "<input>", "<constant>"
VARIABLES = ("s", "b", "h", "row", "k")
LONGEST = 64
"""No operation is unrolled over a longer axis, so a tape does not tell those lengths apart."""

_FIRST_STEPS = ((INPUT, torch.float32, ()), *[(INPUT, torch.int64, ())] * 4)
_MOST_NUMBERS = 32
_LIFTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "radd",
    "rsub",
    "rmul",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
)
_OTHERS = ("floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift", "matmul")


def untraceable(operation: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"attnc cannot trace {operation} in a score_mod or a mask_mod{advice and '; '}{advice}"
    )


def _unknown(how: str) -> NotImplementedError:
    return untraceable(
        how, "a traced value is not known to Python, so use torch.where, & and |, and tensors"
    )


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def _beside(number: Tensor, other: Tensor) -> Tensor:
    """A Python number does not widen the tensor that it meets, but its stand-in would."""
    return number.to(torch.result_type(other, 0.0 if number.is_floating_point() else 0))


class Tape:
    """With `lifts`, the numbers in sums, products and comparisons are inputs, as tensors are."""

    def __init__(self, device: torch.device, *, lifts: bool) -> None:
        self.device = device
        self.steps: list[Step] = list(_FIRST_STEPS)
        self.captured: list[Any] = []
        self.variables = [Symbol(self, n) for n in range(len(VARIABLES))]
        self._tensors: list[tuple[Tensor, int]] = []
        self._numbers_left = _MOST_NUMBERS if lifts else 0
        self._has_gradients = torch.is_grad_enabled()

    def call(self, target: Any, arguments: Sequence[Any], keywords: Any = None) -> "Symbol":
        if keywords:
            arguments = (*arguments, *keywords.values())
        operands = tuple([self.operand(each) for each in arguments])
        return self.symbol((target, operands, tuple(keywords) if keywords else ()))

    def symbol(self, step: Step) -> "Symbol":
        if self._has_gradients and not torch.is_grad_enabled():
            raise untraceable("an autograd.Function or no_grad", "its gradient would be another")
        return Symbol(self, self._append(step))

    def operand(self, x: Any) -> int:
        if type(x) is Symbol:
            if x.tape is not self:
                raise untraceable("a value that was kept from an earlier call")
            return x.number
        if isinstance(x, Tensor):
            return self._tensor(x)
        if isinstance(x, list | tuple):
            return self.call(_list if isinstance(x, list) else _tuple, x).number
        if isinstance(x, slice):
            return self.call(slice, (x.start, x.stop, x.step)).number
        if getattr(x, "ndim", 0) > 0:
            raise untraceable(f"a {type(x).__name__}", "make it a tensor")
        # Under torch.compile a number may be symbolic, but a kernel needs its value.
        return self._append((CONSTANT, type(x), guard_scalar(x) if type(x) in (int, float) else x))

    def operand_beside(self, x: Any, other: int) -> int:
        is_real = isinstance(x, float)
        is_number = is_real or (type(x) is int and -(2**31) <= x < 2**31)
        if not is_number or self._numbers_left == 0:
            return self.operand(x)
        self._numbers_left -= 1
        self.captured.append(x)
        number = self._append((INPUT, torch.float32 if is_real else torch.int64, ()))
        return self._append((_beside, (number, other), ()))

    def example(self, number: int) -> Any:
        """A step's value, with its type and its true shape but no data."""
        steps = list(self.steps)
        for x, place in self._tensors:
            steps[place] = (INPUT, x.dtype, tuple([operator.index(n) for n in x.shape]))
        return _example(tuple(steps[: number + 1]))

    def _tensor(self, x: Tensor) -> int:
        for known, number in self._tensors:
            if known is x:
                return number
        shape = tuple([LONGEST + 1 if n > LONGEST else operator.index(n) for n in x.shape])
        self.captured.append(x)
        self._tensors.append((x, self._append((INPUT, x.dtype, shape))))
        return self._tensors[-1][1]

    def _append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1


class Symbol:
    """Stands for a tensor that depends on the score or on a position."""

    __array_ufunc__ = None  # NumPy's numbers then defer to the operators here.

    def __init__(self, tape: Tape, number: int) -> None:
        self.tape = tape
        self.number = number

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _tape_among((*args, *(kwargs or {}).values())).call(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            return self.tape.device
        if name in ("dtype", "shape", "ndim", "dim", "size", "numel", "is_floating_point"):
            return getattr(self.tape.example(self.number), name)
        if name in ("item", "tolist", "numpy"):
            raise _unknown(f"{name}()")
        if not callable(getattr(Tensor, name, None)) or name.startswith("__"):
            raise AttributeError(f"attnc cannot trace .{name} in a score_mod or a mask_mod")
        if name.endswith("_"):
            raise untraceable(f"{name}(), which works in place,")
        return lambda *args, **kwargs: self.tape.call(name, (self, *args), kwargs)

    def __iter__(self) -> Iterator["Symbol"]:
        if self.ndim == 0 or self.shape[0] > LONGEST:
            raise untraceable("a loop over this tensor")
        return (self.tape.call("__getitem__", (self, n)) for n in range(self.shape[0]))

    def __len__(self) -> NoReturn:
        raise untraceable(
            "len(), torch.tensor() or as_tensor() of a traced value", "use .shape or .to()"
        )

    def __bool__(self) -> NoReturn:
        raise _unknown("bool(), as in `if`, `and`, `or`, `min` or `max`,")

    def __float__(self) -> NoReturn:
        raise _unknown("float(), as in the module math,")

    def __index__(self) -> NoReturn:
        raise _unknown("int(), as in an index into a list,")


def _tape_among(values: Sequence[Any]) -> Any:
    for x in values:
        tape = x.tape if type(x) is Symbol else isinstance(x, list | tuple) and _tape_among(x)
        if tape:
            return tape
    return None


class FindSymbols(TorchFunctionMode):
    """Without a mode, Dynamo does not notice a Symbol in a tuple, as in `table[h, k]`."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tape = _tape_among((*args, *(kwargs or {}).values()))
        return tape.call(function, args, kwargs) if tape else function(*args, **(kwargs or {}))


def _operator(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self.tape.call(name, (self, *others))

    return method


def _lifting_operator(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        tape = self.tape
        return tape.symbol((name, (self.number, tape.operand_beside(other, self.number)), ()))

    return method


for _name in _LIFTED:
    setattr(Symbol, f"__{_name}__", _lifting_operator(f"__{_name}__"))
for _name in (
    *_OTHERS,
    *(f"r{each}" for each in _OTHERS),
    "rtruediv",
    "neg",
    "pos",
    "abs",
    "invert",
    "getitem",
):
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))


def _element(x: Any, index: Any) -> Any:
    """`x[index]`. PyTorch would read the value of an index that has no dimensions."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(x, Tensor):
        return x[index]
    if ellipses := [n for n, item in enumerate(items) if item is ...]:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.dim() - len(items) + 1)
    indices: list[Tensor | None] = []
    for item in items:
        if type(item) is int:
            indices.append(torch.full((), item))
        elif (
            isinstance(item, Tensor)
            and item.dim() == 0
            and item.dtype not in (torch.bool, torch.uint8)
        ):
            indices.append(item)
        elif isinstance(item, slice) and item == slice(None):
            indices.append(None)
        else:
            raise untraceable("an index that is a slice, a list or a mask", "use integers")
    return x if all(each is None for each in indices) else torch.ops.aten.index(x, indices)


def inputs_of(steps: Sequence[Step], device: str = "cpu") -> list[Tensor]:
    return [torch.empty(s[2], dtype=s[1], device=device) for s in steps if s[0] == INPUT]


def replay(steps: Sequence[Step], inputs: Sequence[Tensor]) -> list[Any]:
    """Returns the value of each step. Whatever device the function named is that of the inputs."""
    values: list[Any] = []
    unused = iter(inputs)
    for target, operands, rest in steps:
        if target == INPUT:
            values.append(next(unused))
        elif target == CONSTANT:
            values.append(inputs[0].device if isinstance(rest, torch.device) else rest)
        else:
            given = [values[n] for n in operands]
            count = len(given) - len(rest)
            values.append(
                _function(target)(*given[:count], **dict(zip(rest, given[count:], strict=True)))
            )
    return values


def _function(target: Any) -> Any:
    if target in ("__getitem__", Tensor.__getitem__, operator.getitem):
        return _element
    return getattr(Tensor, target) if isinstance(target, str) else target


@functools.lru_cache(maxsize=1024)
def _example(steps: tuple[Step, ...]) -> Any:
    return replay(steps, inputs_of(steps, "meta"))[-1]
