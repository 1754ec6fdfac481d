"""ATen's pointwise operators as terms. Operands arrive in the kind that each computes in."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .tape import untraceable
from .terms import REAL_FUNCTIONS, Kind, Term, cast, literal, make, where


def _plain(op: str) -> Callable[..., Term]:
    return functools.partial(make, op)


def _floor(x: Term) -> Term:
    return make("floor", x) if x.kind == Kind.FLOAT else x


def _ceil(x: Term) -> Term:
    return -_floor(-x) if x.kind == Kind.FLOAT else x


def _trunc(x: Term) -> Term:
    return where(x < 0, _ceil(x), _floor(x)) if x.kind == Kind.FLOAT else x


def _round(x: Term, *, decimals: int = 0) -> Term:
    if decimals != 0:
        raise untraceable("round with decimals")
    if x.kind != Kind.FLOAT:
        return x
    below = _floor(x)
    is_odd = make("!=", _floor(below * 0.5) * 2, below)
    return where((x - below > 0.5) | (make("==", x - below, 0.5) & is_odd), below + 1, below)


def _divide(x: Term, y: Term, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode != "trunc":
        return x / y if rounding_mode is None else _floor(x / y)
    return (
        _trunc(x / y) if x.kind == Kind.FLOAT else where(make("!=", x < 0, y < 0), -(-x / y), x / y)
    )


def _remainder(x: Term, y: Term) -> Term:
    return make("-", x, _floor(x / y) * y) if x.kind == Kind.FLOAT else make("%", x, y)


def _power(x: Term, y: Term) -> Term:
    if x.kind == Kind.FLOAT:
        if y.is_literal(0.5):
            return make("sqrt", x)
        return make("exp2", y) if x.is_literal(2) else make("pow", x, y)
    if x.is_literal(2):
        return make("<<", 1, y)
    if y.op != "literal" or not 0 <= y.value < 32:
        raise untraceable("pow of two integers", "make one of them a float")
    return functools.reduce(_plain("*"), [x] * y.value) if y.value else literal(1)


def _extreme(op: str, x: Term, y: Term) -> Term:
    """At a tie the language gives the gradient to `y`, and PyTorch gives half to each."""
    chosen = make(op, x, y)
    return where(make("==", x, y), x * 0.5 + y * 0.5, chosen) if x.kind == Kind.FLOAT else chosen


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    if x.kind != Kind.FLOAT and low is not None and high is not None:
        return make("clamp", x, low, high)
    for op, limit in (("max", low), ("min", high)):
        if limit is not None:
            x = make(op, x, limit) if literal(limit).op == "literal" else _extreme(op, x, limit)
    return x


def _near_zero(x: Term, coefficients: list[float], elsewhere: Term) -> Term:
    """Uses a series in x, x^2 and so on where `elsewhere` would lose its digits to a 1."""
    *rest, last = coefficients
    series = functools.reduce(lambda tail, c: (tail + c) * x, reversed(rest), x * last)
    return where(make("abs", x) < 1 / 16, series, elsewhere)


def _expm1(x: Term) -> Term:
    return _near_zero(x, [1, 1 / 2, 1 / 6, 1 / 24], make("exp", x) - 1)


def _scaled(x: Term, alpha: Any) -> Term:
    return x if alpha == 1 else x * alpha


def _bitwise(op: str, logical: str) -> Callable[..., Term]:
    return lambda x, y: make(logical if x.kind == Kind.BOOL else op, x, y)


def _same(x: Term, **_: Any) -> Term:
    return x


COMPARING: dict[str, Callable[..., Term]] = {
    **{
        name: _plain(op)
        for name, op in {
            "lt": "<",
            "le": "<=",
            "gt": ">",
            "ge": ">=",
            "eq": "==",
            "ne": "!=",
        }.items()
    },
    "isnan": lambda x: make("!=", x, x),
    "isinf": lambda x: make("==", make("abs", x), math.inf),
}
"""These compute in the common kind of their operands, and the rest in that of their result."""

OPERATORS: dict[str, Callable[..., Term]] = {
    **COMPARING,
    # Later entries replace pow and floor, which also take integers.
    **{name: _plain(name) for name in ("abs", "neg", *REAL_FUNCTIONS)},
    **dict.fromkeys(["_to_copy", "clone", "alias", "lift_fresh_copy", "lift_fresh"], _same),
    **dict.fromkeys(["bitwise_and", "logical_and"], _bitwise("&", "&&")),
    **dict.fromkeys(["bitwise_or", "logical_or"], _bitwise("|", "||")),
    **dict.fromkeys(["bitwise_xor", "logical_xor"], _bitwise("^", "!=")),
    **dict.fromkeys(
        ["bitwise_not", "logical_not"], lambda x: ~x if x.kind == Kind.BOOL else make("~", x)
    ),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], _plain("<<")),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], _plain(">>")),
    "add": lambda x, y, *, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, *, alpha=1: x - _scaled(y, alpha),
    "mul": _plain("*"),
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": lambda x, y: x - _divide(x, y, rounding_mode="trunc") * y,
    "reciprocal": lambda x: make("/", 1.0, x),
    "rsqrt": lambda x: make("/", 1.0, make("sqrt", x)),
    "pow": _power,
    "expm1": _expm1,
    "log1p": lambda x: _near_zero(x, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5], make("log", x + 1)),
    "log10": lambda x: make("log2", x) * math.log10(2),
    "tan": lambda x: make("sin", x) / make("cos", x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "cosh": lambda x: (make("exp", x) + make("exp", -x)) * 0.5,
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _trunc,
    "round": _round,
    "sign": lambda x: cast(x > 0, Kind.INT) - (x < 0),
    "minimum": functools.partial(_extreme, "min"),
    "maximum": functools.partial(_extreme, "max"),
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: make("max", x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "where": lambda condition, yes, no: where(cast(condition, Kind.BOOL), yes, no),
}
