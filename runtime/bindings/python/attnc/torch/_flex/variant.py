"""A traced pair of a score_mod and a mask_mod."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .aten import kind_of, translate
from .tape import INPUT, VARIABLES, Step, Tape
from .terms import Kind, Term, bounds_of, cast, literal, walk, where
from .text import number_text, spec_text

Recording = tuple[tuple[Step, ...], int, int]
"""A tape's steps, and the numbers of those that give the score and the mask."""

_tracing = threading.Lock()  # make_fx changes globals.


def record(tape: Tape, score_mod: Any, mask_mod: Any) -> Recording:
    score = tape.variables[0] if score_mod is None else score_mod(*tape.variables)
    mask = True if mask_mod is None else mask_mod(*tape.variables[1:])
    if score is None or mask is None:
        raise TypeError(f"{'score_mod' if score is None else 'mask_mod'} returned None")
    results = tape.operand(score), tape.operand(mask)
    return tuple(tape.steps), *results


def _reads_score(x: Term) -> bool:
    return any(each.op == "input" and each.value == 0 for each in walk(x))


def _without_hiding(score: Term) -> tuple[Term, Term]:
    """Splits `where(visible, x, -inf)` into `x` and `visible`, since a mask's tiles are skipped."""
    if score.op == "+":
        (a, sees_a), (b, sees_b) = map(_without_hiding, score.operands)
        return a if b.is_literal(0) else a + b, sees_a & sees_b
    if score.op != "?" or _reads_score(score.operands[0]):
        return score, literal(True)
    condition, yes, no = score.operands
    if yes.is_literal(-math.inf):
        condition, yes, no = ~condition, no, yes
    if not no.is_literal(-math.inf):
        return where(condition, yes, no), literal(True)
    rest, visible = _without_hiding(yes)
    return rest, condition & visible


class Variant:
    """`constants` gives values to some of the captured scalars, by their places."""

    def __init__(self, recording: Recording, constants: Mapping[int, Any] | None = None) -> None:
        steps, *results = recording
        with _tracing:
            score, mask = translate(steps, results, constants or {})
        if mask.kind != Kind.BOOL:
            raise TypeError("mask_mod must return a boolean tensor")
        score, visible = _without_hiding(cast(score, Kind.FLOAT))
        self.roots = {"score": score, "mask": mask & visible}
        if score.op == "input" and score.value == 0:
            del self.roots["score"]
        if self.roots["mask"].is_literal(True):
            del self.roots["mask"]
        self._order = list(walk(*self.roots.values()))
        self._inputs = [step[1:] for step in steps if step[0] == INPUT][len(VARIABLES) :]
        read = {x.value - len(VARIABLES) for x in self._order if x.op in ("input", "element")}
        self.used = [n for n in range(len(self._inputs)) if n in read]
        """The places, among what the tape captured, of what the expressions read."""
        self._subscripts = [
            (x.value - len(VARIABLES), axis, i)
            for x in self._order
            if x.op == "element"
            for axis, i in enumerate(x.operands)
            if i.op == "literal" or (i.op == "input" and i.value < len(VARIABLES))
        ]
        self._checked: object = None

    def text(
        self, keys: Mapping[str, str], names: Sequence[str], defaults: Mapping[int, Any]
    ) -> str:
        """`names` has one for all that the tape captured. A scalar without a default gets 0."""
        params = {}
        for n in self.used:
            dtype, shape = self._inputs[n]
            kind = kind_of(dtype)
            array = f'"{"f32" if kind == Kind.FLOAT else "i32"}{"[]" * len(shape)}"'
            default = (bool, int, float)[kind](defaults.get(n, 0))
            params[names[n]] = array if shape else number_text(default)
        if "score" in self.roots:
            keys = {**keys, "minus_inf_hides": "true"}
        return spec_text(keys, self.roots, [*VARIABLES, *names], params)

    def check(self, sizes: Sequence[int], captured: Sequence[Any]) -> None:
        """Refuses what a kernel would wrap or clamp, where the sizes of b, h, row and k show it."""
        facts = sizes, [getattr(x, "shape", x) for x in captured]
        if facts == self._checked or 0 in sizes:
            return
        known = {n: (0, size - 1) for n, size in enumerate(sizes, 1)}
        known |= {n: (x, x) for n, x in enumerate(captured, len(VARIABLES)) if type(x) is int}
        bounds = bounds_of(self._order, known)
        for low, high in bounds.values():
            if -math.inf < low < -(2**31) or 2**31 <= high < math.inf:
                raise OverflowError(
                    f"an integer in a score_mod or a mask_mod may reach "
                    f"{max(low, high, key=abs):.0f}, but integers have 32 bits; use floats"
                )
        for n, axis, index in self._subscripts:
            if (last := bounds[index][1]) >= (size := captured[n].shape[axis]):
                raise IndexError(
                    f"index {last} is out of bounds for dimension {axis} with size {size}, of a "
                    "tensor in a score_mod or a mask_mod"
                )
        self._checked = facts


variant_of = functools.lru_cache(maxsize=1024)(Variant)
