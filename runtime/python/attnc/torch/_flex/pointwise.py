"""ATen's pointwise operators as terms. Operands arrive in the kind that the operator computes in."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .tape import untraceable
from .terms import Kind, Term, cast, literal, make, where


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
    return _trunc(x / y) if x.kind == Kind.FLOAT else where(make("!=", x < 0, y < 0), -(-x / y), x / y)


def _remainder(x: Term, y: Term) -> Term:
    return x - _floor(x / y) * y if x.kind == Kind.FLOAT else x % y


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


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    if low is None or high is None:
        return make("min", high, x) if low is None else make("max", low, x)
    return make("clamp", x, low, high)


def _scaled(x: Term, alpha: Any) -> Term:
    return x if alpha == 1 else x * alpha


def _bitwise(op: str, logical: str) -> Callable[..., Term]:
    return lambda x, y: make(logical if x.kind == Kind.BOOL else op, x, y)


def _same(x: Term, **_: Any) -> Term:
    return x


COMPARING: dict[str, Callable[..., Term]] = {
    **{name: _plain(op) for name, op in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()},
    "isnan": lambda x: make("!=", x, x),
    "isinf": lambda x: make("==", make("abs", x), math.inf),
}
"""These compute in the common kind of their operands, and the rest in that of their result."""

OPERATORS: dict[str, Callable[..., Term]] = {
    **COMPARING,
    **{name: _plain(name) for name in ("abs", "exp", "exp2", "log", "log2", "tanh", "sqrt", "sigmoid", "sin", "cos", "neg")},
    **dict.fromkeys(["_to_copy", "clone", "alias", "lift_fresh_copy", "lift_fresh"], _same),
    **dict.fromkeys(["bitwise_and", "logical_and"], _bitwise("&", "&&")),
    **dict.fromkeys(["bitwise_or", "logical_or"], _bitwise("|", "||")),
    **dict.fromkeys(["bitwise_xor", "logical_xor"], _bitwise("^", "!=")),
    **dict.fromkeys(["bitwise_not", "logical_not"], lambda x: ~x if x.kind == Kind.BOOL else make("~", x)),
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
    "expm1": lambda x: make("exp", x) - 1,
    "log1p": lambda x: make("log", x + 1),
    "tan": lambda x: make("sin", x) / make("cos", x),
    "sinh": lambda x: (make("exp", x) - make("exp", -x)) * 0.5,
    "cosh": lambda x: (make("exp", x) + make("exp", -x)) * 0.5,
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _trunc,
    "round": _round,
    "sign": lambda x: cast(x > 0, Kind.INT) - (x < 0),
    "minimum": _plain("min"),
    "maximum": _plain("max"),
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "relu": lambda x: make("max", x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "where": lambda condition, yes, no: where(cast(condition, Kind.BOOL), yes, no),
}
