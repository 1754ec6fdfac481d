"""Writes terms as the text of a spec."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .steps import untraceable
from .terms import REAL_FUNCTIONS, Kind, Term, walk

_LEVELS = (
    ["?"],
    ["||"],
    ["&&"],
    ["|", "^", "&"],
    ["==", "!="],
    ["<", "<=", ">", ">="],
    ["<<", ">>"],
    ["+", "-"],
    ["*", "/", "%"],
)
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_PREFIX, _ATOM = len(_LEVELS), len(_LEVELS) + 1

Text = tuple[str, int]
"""An expression, and the precedence of its outermost operator."""


def number_text(value: Any) -> str:
    """As both TOML and the language spell it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        if not -(2**31) < value < 2**31:
            raise untraceable(f"the integer {value}", "integers have 32 bits")
        return str(value)
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return "0.0" if abs(single) < np.finfo(np.float32).tiny else str(single)


def _within(operand: Text, precedence: int) -> str:
    return operand[0] if operand[1] >= precedence else f"({operand[0]})"


def _shown_operands(x: Term) -> Sequence[Term]:
    """Leaves out the conversions to float that the language makes by itself."""
    has_real = any(each.kind == Kind.FLOAT and each.op != "float" for each in x.operands)
    if not has_real and x.op not in REAL_FUNCTIONS:
        return x.operands
    implied = {y for y in x.operands if y.op == "float" and y.operands[0].kind == Kind.INT}
    return [each.operands[0] if each in implied else each for each in x.operands]


def _text(x: Term, operands: list[Text], inputs: Sequence[str]) -> Text:
    match x.op:
        case "literal":
            text = "inf - inf" if math.isnan(x.value) else number_text(x.value)
            return text, 0 if math.isnan(x.value) else _PREFIX if text[0] == "-" else _ATOM
        case "input" | "element":
            return inputs[x.value] + "".join(f"[{each[0]}]" for each in operands), _ATOM
        case "kv_length":
            return x.op, _ATOM
        case "size":
            return f"size({inputs[x.value[0]]}, {x.value[1]})", _ATOM
        case "neg" | "!" | "~":
            return x.op.replace("neg", "-") + _within(operands[0], _ATOM), _PREFIX
        case "?":
            return "{} ? {} : {}".format(*(_within(each, 1) for each in operands)), 0
    if x.op not in _PRECEDENCE:
        return f"{x.op}({', '.join(each[0] for each in operands)})", _ATOM
    level = _PRECEDENCE[x.op]
    # Few readers know the order of C's bit operators, so their operands get brackets.
    left, right = (_PREFIX, _PREFIX) if x.op in ("|", "^", "&", "<<", ">>") else (level, level + 1)
    return f"{_within(operands[0], left)} {x.op} {_within(operands[1], right)}", level


def spec_text(
    keys: Mapping[str, str],
    roots: Mapping[str, Term],
    inputs: Sequence[str],
    params: Mapping[str, str],
) -> str:
    """`keys` and `params` hold TOML's text. A term that is used twice gets a name under [let]."""
    order = list(walk(*roots.values()))
    uses = collections.Counter(each for x in order for each in _shown_operands(x))
    names = (name for n in itertools.count(1) if (name := f"t{n}") not in inputs)
    texts: dict[Term, Text] = {}
    named = {}
    for x in order:
        texts[x] = _text(x, [texts[each] for each in _shown_operands(x)], inputs)
        if x.operands and uses[x] > 1:
            name = next(names)
            named[name], texts[x] = f'"{texts[x][0]}"', (name, _ATOM)
    head = {**keys, **{key: f'"{texts[root][0]}"' for key, root in roots.items()}}
    sections = (("", head), ("\n[let]\n", named), ("\n[params]\n", params))
    return "".join(
        title + "".join(f"{key} = {value}\n" for key, value in table.items())
        for title, table in sections
        if table
    )
