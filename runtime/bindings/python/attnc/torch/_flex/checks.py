"""Finds where a kernel would wrap, clamp or divide by zero, and so differ from PyTorch.

Intervals clear most terms at once. The rest are put to a probe: a kernel whose mask is true of the
pairs at which one of them spoils the result. It skips tiles as any other does.
"""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .steps import VARIABLES
from .terms import Bounds, Kind, Term, as_written, bounds_of, cast, literal, make, term, walk, where

LARGEST = 2**31 - 1
_CONVERTED = 2.0**30  # The language's int() saturates here.
_GROWING = ("+", "-", "*", "<<", "neg", "abs")


class Fault(NamedTuple):
    error: type[Exception]
    message: str


OVERFLOW = Fault(
    OverflowError,
    "an integer in a score_mod or a mask_mod passes 32 bits, which only a term of the query alone "
    "or of the key alone may do",
)
DIVISION = Fault(ZeroDivisionError, "a score_mod or a mask_mod divides an integer by zero")
INDEX = Fault(IndexError, "an index is out of bounds for a tensor in a score_mod or a mask_mod")


class Suspect(NamedTuple):
    fault: Fault
    term: Term
    axis: int = 0
    """For an element, which of its subscripts may be out of range."""


def arrays_in_doubt(order: Sequence[Term]) -> set[int]:
    """The inputs whose values decide whether a term is a suspect."""
    sites = [x for x in order if x.op == "element" or (x.kind == Kind.INT and x.op != "int")]
    operands = walk(*(each for x in sites for each in x.operands if each.kind == Kind.INT))
    return {x.value for x in operands if x.op in ("input", "element")}


def suspects(
    order: Sequence[Term], known: Mapping[Any, Bounds], shapes: Mapping[int, Sequence[int]]
) -> Iterator[Suspect]:
    """Raises at once for an index that is a position or a constant, since its interval is exact."""
    sizes = {(n, axis): (size, size) for n in shapes for axis, size in enumerate(shapes[n])}
    bounds = bounds_of(order, {**known, **sizes})
    for x in order:
        if x.op == "element":
            for axis, i in enumerate(map(as_written, x.operands)):
                (low, high), size = bounds[i], shapes[x.value][axis]
                if -size <= low and high < size:
                    continue
                if i.op == "literal" or (i.op == "input" and i.value < len(VARIABLES)):
                    raise IndexError(
                        f"index {high} is out of bounds for dimension {axis} with size {size}, of "
                        "a tensor in a score_mod or a mask_mod"
                    )
                yield Suspect(INDEX, x, axis)
        elif x.kind != Kind.INT:
            continue
        elif x.op in ("/", "%") and bounds[x.operands[1]][0] <= 0 <= bounds[x.operands[1]][1]:
            yield Suspect(DIVISION, x)
        elif x.op in (*_GROWING, "int") and max(map(abs, bounds[x])) > LARGEST:
            yield Suspect(OVERFLOW, x)


def _condition(suspect: Suspect, extent: Term) -> Term:
    fault, x, axis = suspect
    if fault is INDEX:
        i = as_written(x.operands[axis])
        return (i < -extent) | (i >= extent)
    if fault is DIVISION:
        return make("==", x.operands[1], 0)
    reals = [cast(each, Kind.FLOAT) for each in x.operands]
    if x.op == "int":
        return ~(make("abs", reals[0]) <= _CONVERTED)
    if x.op == "<<":
        real = reals[0] * make("exp2", make("min", reals[1], 32.0))
    else:
        real = make(x.op, *reals)
    # If the integer wrapped, it is far from the real result.
    return (make("abs", real) > _CONVERTED) & (make("abs", real - x) > _CONVERTED)


def probe_of(roots: Mapping[str, Term], chosen: Sequence[Suspect], first_extent: int) -> Term:
    """True of the pairs that a suspect spoils. Each has an input for the extent that it indexes."""
    no = literal(False)
    own: dict[Term, Term] = {}
    for number, suspect in enumerate(chosen, first_extent):
        extent = term("input", Kind.INT, value=number)
        own[suspect.term] = own.get(suspect.term, no) | _condition(suspect, extent)
    spoilt: dict[Term, Term] = {}
    for x in walk(*roots.values()):
        by = [spoilt[each] for each in x.operands]
        # An operand spoils nothing where another one decides the result.
        if x.op in ("&&", "||"):
            first, second = (each if x.op == "&&" else ~each for each in x.operands)
            found = (by[0] & (second | by[1])) | (by[1] & first)
        elif x.op == "?":
            found = by[0] | (by[1] if by[1] is by[2] else where(x.operands[0], by[1], by[2]))
        else:
            found = functools.reduce(operator.or_, dict.fromkeys(by), no)
        spoilt[x] = found | own.get(x, no)
    mask, score = (roots.get(key, literal(True)) for key in ("mask", "score"))
    return spoilt.get(mask, no) | (mask & spoilt.get(score, no))


def has_values(x: Any) -> bool:
    """Whether Python can read it, which it cannot under a tracer or a transform."""
    if not isinstance(x, Tensor):
        return type(x) in (int, float)
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta
    return is_plain and torch.func.debug_unwrap(x) is x


def distinct(x: Tensor) -> Tensor:
    """With one element along each broadcast axis."""
    strides = x.stride()
    return x[tuple(slice(1) if n == 0 else slice(None) for n in strides)] if 0 in strides else x


def range_of(x: Any) -> Bounds:
    if not isinstance(x, Tensor):
        return x, x
    x = distinct(x)
    low, high = torch.aminmax(x if x.dtype.is_signed else x.double()) if x.dim() else (x, x)
    return int(low.item()), int(high.item())


def require_near_f32(x: Tensor) -> None:
    """Refuses f64 values that f32 would move enough to change a weight, such as timestamps."""
    x = distinct(x)
    lost = (x - x.float()).abs().nan_to_num(0, math.inf)
    # Whatever a very low score is, it only hides its key.
    if ((lost > 2**-10) & (x > -1e15)).any():
        raise OverflowError(
            "a score_mod combines the score with a float64 value that float32 cannot hold; "
            "subtract its offset first, or convert it with .float()"
        )
