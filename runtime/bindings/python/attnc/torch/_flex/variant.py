"""A traced pair of a score_mod and a mask_mod."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .aten import Lowering, kind_of
from .blocks import through_blocks
from .graph import apart, trace
from .steps import INPUT, VARIABLES
from .tables import Product
from .tape import Recording
from .terms import Kind, Term, literal, rewritten, walk, where
from .text import number_text, spec_text

Type = tuple[torch.dtype, int]
"""An input's type and rank."""


def is_score(x: Term) -> bool:
    return x.op == "input" and x.value == 0


def inputs_read_by(*roots: Term) -> list[int]:
    return sorted({x.value for x in walk(*roots) if x.op in ("input", "element")})


def _without_hiding(score: Term) -> tuple[Term, Term]:
    """Splits `where(visible, x, -inf)` into `x` and `visible`, since a mask's tiles are skipped."""
    if score.op == "+":
        (a, sees_a), (b, sees_b) = map(_without_hiding, score.operands)
        return a if b.is_literal(0) else a + b, sees_a & sees_b
    if score.op != "?" or any(map(is_score, walk(score.operands[0]))):
        return score, literal(True)
    condition, yes, no = score.operands
    if yes.is_literal(-math.inf):
        condition, yes, no = ~condition, no, yes
    if not no.is_literal(-math.inf):
        return where(condition, yes, no), literal(True)
    rest, visible = _without_hiding(yes)
    return rest, condition & visible


class Fold(NamedTuple):
    """`s + product * factor`, or with `/`. It is the score of longer queries and keys."""

    product: Product
    op: str
    factor: Term
    """A literal, or an input."""


def _folded(score: Term, products: Mapping[int, Product]) -> tuple[Term, Fold | None]:
    order = list(walk(score))
    uses = collections.Counter(each for x in order for each in x.operands)
    for x in order:
        if x.op != "+" or [uses[each] for each in x.operands if is_score(each)] != [1]:
            continue
        other, s = sorted(x.operands, key=is_score)
        op, (product, factor) = "*", (other, literal(1.0))
        if other.op in ("*", "/"):
            op, (product, factor) = other.op, other.operands
        if op == "*" and factor.op == "element":
            product, factor = factor, product
        if product.op == "element" and product.value in products and not factor.operands:
            return rewritten(score, {x: s}.get), Fold(products[product.value], op, factor)
    return score, None


def text_of(
    keys: Mapping[str, str],
    roots: Mapping[str, Term],
    types: Sequence[Type],
    names: Sequence[str],
    defaults: Mapping[int, Any],
) -> str:
    """`types` and `names` have one for each input. A scalar without a default gets 0."""
    params = {}
    for n in inputs_read_by(*roots.values()):
        dtype, rank = types[n]
        kind = kind_of(dtype)
        array = f'"{"f32" if kind == Kind.FLOAT else "i32"}{"[]" * rank}"'
        if n >= len(VARIABLES):
            params[names[n]] = (
                array if rank else number_text((bool, int, float)[kind](defaults.get(n, 0)))
            )
    if "score" in roots:
        keys = {**keys, "minus_inf_hides": "true"}
    return spec_text(keys, roots, names, params)


class Variant:
    """`room` is how many elements a dot product may add to the queries and the keys.

    With `constants`, which gives values to some of the captured scalars, it has no tables.
    """

    def __init__(
        self, recording: Recording, room: int = 0, constants: Mapping[int, Any] | None = None
    ) -> None:
        self.steps = recording.steps
        self.places = [n for n, step in enumerate(self.steps) if step[0] == INPUT]
        """The step of each input that is not a table."""

        def lowered() -> tuple[Lowering, Term, Term]:
            graph = trace(self.steps, (recording.score, recording.mask))
            lowering = Lowering(graph, constants is None, constants or {})
            return lowering, *lowering.results()

        lowering, score, mask = apart(lowered)
        self.types: list[Type] = lowering.types
        self.tables = {number: table for table, number in lowering.tables.items()}
        if recording.spans:
            mask = through_blocks(mask, len(self.places) - 1, recording.spans)
        score, visible = _without_hiding(score)
        score, self.fold = _folded(
            score, {n: x for n, x in self.tables.items() if type(x) is Product and x.length <= room}
        )
        self.roots = {"score": score, "mask": mask & visible}
        if is_score(score):
            del self.roots["score"]
        if self.roots["mask"].is_literal(True):
            del self.roots["mask"]
        self.order = list(walk(*self.roots.values()))
        self.used = [n for n in inputs_read_by(*self.roots.values()) if n >= len(VARIABLES)]
        """The inputs that are the spec's params."""
