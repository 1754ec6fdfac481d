"""The parts of a function that PyTorch computes before the kernel runs, which then looks them up.

A table means what PyTorch makes of its part, in any type and with any operation, gradients too.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .checks import distinct
from .steps import VARIABLES, Step, needed_by, replay
from .terms import Kind, Term, term

Axes = frozenset[str]
"""The variables that a value depends on. "gap" is `row - k`, if neither counts otherwise."""

PAIRS = frozenset(["row", "k"])
_AXES = ("b", "h", "row", "k", "gap")
_MOST_PAIRS = 2**27


class Given(NamedTuple):
    """What one call gives its tables."""

    steps: Sequence[Step]
    inputs: Mapping[int, Any]
    """What the tape captured, by the numbers of its steps."""
    sizes: Mapping[str, int]
    """The extents of b, h, row and k."""
    device: torch.device


def joined(*parts: Axes) -> Axes:
    axes = frozenset().union(*parts)
    return (axes | PAIRS) - {"gap"} if "gap" in axes and axes & PAIRS else axes


def _ordered(axes: Axes) -> list[str]:
    return [axis for axis in _AXES if axis in axes]


def subscripts_of(axes: Axes) -> list[Term]:
    """Where the kernel finds a table's element."""
    at = {name: term("input", Kind.INT, value=VARIABLES.index(name)) for name in VARIABLES[1:]}
    at["gap"] = at["row"] - at["k"] + (term("kv_length", Kind.INT, value="kv_length") - 1)
    return [at[axis] for axis in _ordered(axes)]


def _require_room(axes: Axes, width: int, reason: str, given: Given) -> None:
    """A table of all pairs gives up linear memory, so it may be only as large as an input is."""
    if not axes >= PAIRS:
        return
    count = width * math.prod([given.sizes[axis] for axis in axes])
    held = [distinct(x).numel() for x in given.inputs.values() if isinstance(x, Tensor)]
    if all(statically_known_true(count > most) for most in (_MOST_PAIRS, *held)):
        raise NotImplementedError(
            f"{reason}. PyTorch could compute it for every pair, but that takes {count} elements"
        )


class Table(NamedTuple):
    """The value of a step, at every point of the axes that it depends on."""

    step: int
    axes: Axes
    width: int = 1
    """How many elements one point takes, on the way to its value."""
    reason: str = ""
    """Why the kernel does not compute it."""

    def compute(self, given: Given) -> Tensor:
        _require_room(self.axes, self.width, self.reason, given)
        axes, sizes = _ordered(self.axes), given.sizes
        chosen = needed_by(given.steps, self.step)
        # The value does not depend on the other variables, though its type may. With k at 0, the
        # row is the gap.
        unread = [n for n in chosen if n < len(VARIABLES) and VARIABLES[n] not in axes]
        zeros = {n: torch.zeros((), dtype=given.steps[n][1], device=given.device) for n in unread}
        places = [VARIABLES.index("row" if axis == "gap" else axis) for axis in axes]

        def at(*point: Tensor) -> Any:
            inputs = {**given.inputs, **zeros, **dict(zip(places, point, strict=True))}
            return replay(given.steps, chosen, inputs, given.device)[self.step]

        for axis in reversed(axes):
            at = torch.vmap(at, tuple(0 if each == axis else None for each in axes))
        span = functools.partial(torch.arange, device=given.device)
        points = [
            span(1 - sizes["k"], sizes["row"]) if axis == "gap" else span(sizes[axis])
            for axis in axes
        ]
        return at(*points)  # type: ignore[no-any-return]


class Product(NamedTuple):
    """The dot products of a vector for each query with a vector for each key."""

    queries: Table
    keys: Table
    length: int

    @property
    def axes(self) -> Axes:
        return self.queries.axes | self.keys.axes

    def factors(self, given: Given) -> list[Tensor]:
        """Each is [batch or 1, heads or 1, length, count]."""
        return [
            x.compute(given).float()[tuple(slice(None) if a in x.axes else None for a in "bh")]
            for x in (self.queries, self.keys)
        ]

    def compute(self, given: Given) -> Tensor:
        reason = "attnc's kernels take a long dot product only if it is added to the score"
        _require_room(self.axes, 1, reason, given)
        queries, keys = self.factors(given)
        return (queries @ keys.mT)[tuple(slice(None) if a in self.axes else 0 for a in "bh")]
