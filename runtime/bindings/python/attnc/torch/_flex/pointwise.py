"""ATen's pointwise operators as terms. Operands arrive in the kind that each computes in."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .steps import untraceable
from .terms import REAL_FUNCTIONS, Kind, Term, cast, literal, make, rewritten, term, where

FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1}
"""The operators that give a constant, and which of their arguments that is."""

# erfc(x) = t exp(p(t) - x^2) for t = 1 / (1 + x / 2), to a relative error of 1.2e-7.
_ERFC = [-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806]
_ERFC += [0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]


def _tied(plain: Term, shared: Term) -> Term:
    """Two forms of one value. The second has PyTorch's gradient, at ties and other corners."""
    return term("tied", Kind.FLOAT, [plain, shared]) if plain.kind == Kind.FLOAT else plain


def without_ties(root: Term, has_gradient: bool) -> Term:
    """A mask takes the plain forms, whose intervals are tighter."""
    return rewritten(root, lambda x: x.operands[has_gradient] if x.op == "tied" else None)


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
        if x.is_literal(2):
            return make("exp2", y)
        if y.op == "literal":
            return make("pow", x, y)
        # 0 ** 0 has no gradient in PyTorch, and neither has 1 ** 0.
        base = where(make("==", x, 0) & make("==", y, 0), 1.0, x)
        return _tied(make("pow", x, y), make("pow", base, y))
    if x.is_literal(2):
        return make("<<", 1, y)
    if y.op != "literal" or not 0 <= y.value < 32:
        raise untraceable("pow of two integers", "make one of them a float")
    return functools.reduce(_plain("*"), [x] * y.value) if y.value else literal(1)


def _extreme(op: str, x: Term, y: Term, shares: tuple[float, float] = (0.5, 0.5)) -> Term:
    """At a tie the language gives the gradient to `y`, and PyTorch gives each its share."""
    chosen = make(op, x, y)
    if shares == (0, 1):
        return chosen
    at_tie = x if shares == (1, 0) else x * shares[0] + y * shares[1]
    return _tied(chosen, where(make("==", x, y), at_tie, chosen))


def shared_among_ties(extreme: Term, elements: Sequence[Term]) -> Term:
    """The same value, with PyTorch's gradient: the mean of those of the elements that equal it."""
    ties = [make("==", each, extreme) for each in elements]
    gaps = [where(tie, each - extreme, 0.0) for tie, each in zip(ties, elements, strict=True)]
    add = functools.partial(functools.reduce, functools.partial(make, "+"))
    shared = where(make("abs", extreme) < math.inf, extreme + add(gaps) / add(ties), extreme)
    return _tied(extreme, shared)


@functools.cache
def _shares_at_a_limit(is_constant: bool) -> tuple[float, float]:
    """Asks PyTorch who gets the gradient when `clamp` meets its limit. Its releases differ."""
    x, limit = (torch.zeros((), requires_grad=True) for _ in range(2))
    (share,) = torch.autograd.grad(x.clamp(min=0.0) if is_constant else x.clamp(min=limit), x)
    return share.item(), 1 - share.item()


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    if x.kind != Kind.FLOAT and low is not None and high is not None:
        return make("clamp", x, low, high)
    for op, limit in (("max", low), ("min", high)):
        if limit is not None:
            x = _extreme(op, x, limit, _shares_at_a_limit(limit.op == "literal"))
    return x


def _polynomial(x: Term, coefficients: list[float]) -> Term:
    """The constant comes first."""
    *rest, last = coefficients
    return functools.reduce(lambda tail, c: tail * x + c, reversed(rest), literal(last))


def _near_zero(x: Term, coefficients: list[float], elsewhere: Term) -> Term:
    """Uses a series in x, x^2 and so on where `elsewhere` would lose its digits to a 1."""
    return where(make("abs", x) < 1 / 16, _polynomial(x, coefficients) * x, elsewhere)


def _tail(x: Term) -> Term:
    """erfc(|x|). At 0 it has the slope of the right side."""
    t = make("/", 1.0, where(x < 0, -x, x) * 0.5 + 1)
    return t * make("exp", _polynomial(t, _ERFC) - x * x)


def _erfc(x: Term) -> Term:
    return where(x < 0, literal(2.0) - _tail(x), _tail(x))


def _erf(x: Term) -> Term:
    return where(make("abs", x) < 0.5, _polynomial(x * x, _ERF) * x, literal(1.0) - _erfc(x))


def _gelu(x: Term, *, approximate: str = "none") -> Term:
    if approximate == "none":
        return x * 0.5 * _erfc(x * -math.sqrt(0.5))
    return x * make("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _hardtanh(x: Term, low: Any = -1, high: Any = 1) -> Term:
    return make("min", make("max", x, low), high)


def _elu(x: Term, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Term:
    return where(x > 0, x, _expm1(x * input_scale) * alpha) * literal(scale)


def _expm1(x: Term) -> Term:
    return _near_zero(x, [1, 1 / 2, 1 / 6, 1 / 24], make("exp", x) - 1)


def _scaled(x: Term, alpha: Any) -> Term:
    return x if alpha == 1 else x * alpha


def _bitwise(op: str, logical: str) -> Callable[..., Term]:
    return lambda x, y: make(logical if x.kind == Kind.BOOL else op, x, y)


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
    "_to_copy": lambda x, **_: x,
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
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "elu": _elu,
    "gelu": _gelu,
    "erf": _erf,
    "erfc": _erfc,
    "relu": lambda x: make("max", x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "where": lambda condition, yes, no: where(cast(condition, Kind.BOOL), yes, no),
}
