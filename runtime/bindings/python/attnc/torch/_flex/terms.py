"""Expressions of the spec language, as a graph in which equal terms are one object."""

import enum
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .steps import VARIABLES, untraceable


class Kind(enum.IntEnum):
    BOOL = 0
    INT = 1
    FLOAT = 2


CASTS = ("bool", "int", "float")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
REAL_FUNCTIONS = (
    "exp",
    "exp2",
    "log",
    "log2",
    "tanh",
    "sqrt",
    "floor",
    "sigmoid",
    "sin",
    "cos",
    "pow",
)


def _infix(op: str) -> Callable[["Term", Any], "Term"]:
    return lambda x, y: make(op, x, y)


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is the language's operator or function, or else "literal", "input" or "element"."""

    op: str
    kind: Kind
    operands: tuple["Term", ...]
    value: Any
    """A literal's value, the number of the input that is read, or that and an axis for a size."""

    __add__, __sub__, __mul__, __truediv__, __mod__ = map(_infix, "+-*/%")
    __lt__, __le__, __gt__, __ge__, __and__, __or__ = map(
        _infix, ("<", "<=", ">", ">=", "&&", "||")
    )

    def __neg__(self) -> "Term":
        return literal(-self.value) if self.op == "literal" else make("neg", self)

    def __invert__(self) -> "Term":
        return self.operands[0] if self.op == "!" else make("!", self)

    def is_literal(self, value: float) -> bool:
        return self.op == "literal" and self.value == value


_terms: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def term(op: str, kind: Kind, operands: Iterable[Term] = (), value: Any = None) -> Term:
    new = Term(op, kind, tuple(operands), value)
    return _terms.setdefault((op, kind, *map(id, new.operands), value), new)


def literal(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    kind = (
        Kind.BOOL if isinstance(value, bool) else Kind.INT if isinstance(value, int) else Kind.FLOAT
    )
    if kind == Kind.INT and abs(value) >= 2**31:
        raise untraceable(f"the integer {value}", "the kernel's integers have 32 bits")
    return term("literal", kind, value=value)


def cast(given: Any, kind: Kind) -> Term:
    x = literal(float(given) if kind == Kind.FLOAT and type(given) is int else given)
    if x.kind == kind:
        return x
    if x.op == "literal" and math.isfinite(x.value):
        return literal((bool, int, float)[kind](x.value))
    if x.op in CASTS and x.operands[0].kind == Kind.BOOL:
        return cast(x.operands[0], kind)
    return term(CASTS[kind], kind, [x])


def make(op: str, *given: Any) -> Term:
    """Converts the operands as the language would, and drops the constants of `and_masks`."""
    x = [literal(each) for each in given]
    if op in ("&&", "||"):
        for known, other in (x, x[::-1]):
            if known.op == "literal":
                return other if known.value == (op == "&&") else known
    if op in ("&&", "||", "!"):
        return term(op, Kind.BOOL, x)
    kind = max(Kind.FLOAT if op in REAL_FUNCTIONS else Kind.INT, *(each.kind for each in x))
    return term(op, Kind.BOOL if op in COMPARISONS else kind, [cast(each, kind) for each in x])


def where(condition: Term, yes: Any, no: Any) -> Term:
    kind = max(literal(yes).kind, literal(no).kind)
    return term("?", kind, [condition, cast(yes, kind), cast(no, kind)])


def walk(*roots: Term) -> Iterator[Term]:
    """Gives each term once, after its operands."""
    seen: set[Term] = set()

    def visit(x: Term) -> Iterator[Term]:
        if x not in seen:
            seen.add(x)
            for each in x.operands:
                yield from visit(each)
            yield x

    for root in roots:
        yield from visit(root)


def rewritten(root: Term, replacement: Callable[[Term], Term | None]) -> Term:
    """`replacement` sees each term after its operands were replaced, and gives None to keep it."""
    new: dict[Term, Term] = {}
    for x in walk(root):
        kept = term(x.op, x.kind, [new[each] for each in x.operands], x.value)
        new[x] = replacement(kept) or kept
    return new[root]


_FROM_THE_END = "from the end"


def from_the_end(i: Term, array: int, axis: int) -> Term:
    """The subscript for an index of PyTorch's, which counts from the end if it is negative."""
    positions = dict.fromkeys(range(1, len(VARIABLES)), (0, math.inf))
    if bounds_of(walk(i), positions)[i][0] >= 0:
        return i
    size = term("size", Kind.INT, value=(array, axis))
    if i.op == "literal":
        return term("+", Kind.INT, [size, i], _FROM_THE_END)
    return term("?", Kind.INT, [i < 0, i + size, i], _FROM_THE_END)


def as_written(subscript: Term) -> Term:
    """The inverse of `from_the_end`."""
    return subscript.operands[-1] if subscript.value == _FROM_THE_END else subscript


Bounds = tuple[float, float]
UNKNOWN = (-math.inf, math.inf)


def bounds_of(order: Iterable[Term], inputs: Mapping[Any, Bounds]) -> dict[Term, Bounds]:
    """The range of each integer, if it did not wrap, given those of some leaves by their values."""
    found: dict[Term, Bounds] = {}
    for x in order:
        if x.kind != Kind.INT:
            found[x] = (0, 1) if x.kind == Kind.BOOL else UNKNOWN
        elif x.op in ("input", "element", "size", "kv_length"):
            found[x] = inputs.get(x.value, UNKNOWN)
        else:
            found[x] = _bounds(x, [found[each] for each in x.operands])
    return found


def _floored(x: float, divisor: float) -> float:
    return x if math.isinf(x) else x // divisor


def _bounds(x: Term, operands: list[Bounds]) -> Bounds:
    if x.op == "literal":
        return x.value, x.value
    (a, b), (c, d) = operands[x.op == "?"], operands[-1]
    if x.op == "<<":
        if c < 0 or d >= 64:
            return UNKNOWN
        c, d = 2**c, 2**d
    products = [0 if 0 in (m, n) else m * n for m in (a, b) for n in (c, d)]
    positive = a >= 0 and c >= 0
    match x.op:
        case "int":
            return a, b
        case "neg":
            return -b, -a
        case "abs":
            return max(a, -b, 0), max(-a, b)
        case "+":
            return a + c, b + d
        case "-":
            return a - d, b - c
        case "*" | "<<":
            return min(products), max(products)
        case "min" | "max":
            pick = min if x.op == "min" else max
            return pick(a, c), pick(b, d)
        case "clamp":
            low, high = operands[1]
            return min(max(a, low), c), min(max(b, high), d)
        case "?":
            return min(a, c), max(b, d)
        case "/" if 0 < c < math.inf:
            return _floored(a, c if a < 0 else d), _floored(b, d if b < 0 else c)
        case "%" if c > 0:
            return 0, min(d - 1, b if a >= 0 else math.inf)
        case "%" | "/":
            most = max(abs(each) for each in ((c, d) if x.op == "%" else (a, b)))
            return -most, most
        case ">>" if c >= 0:
            return min(a, 0), max(b, 0)
        case "&" if a >= 0 or c >= 0:
            return 0, min(high for low, high in operands if low >= 0)
        case "|" | "^" if positive:
            return 0, b + d
        case "~":
            return -b - 1, -a - 1
        case "&" | "|" | "^":
            most = 2 * max(abs(a), abs(b), abs(c), abs(d))
            return -most, most
    return UNKNOWN
