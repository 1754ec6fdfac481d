"""Turns ATen's operators into terms, or leaves them to tables.

The kernel computes what it can give exactly as PyTorch does, and what reads the score.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .graph import Graph, name_of
from .pointwise import COMPARING, FILLS, OPERATORS, shared_among_ties, without_ties
from .steps import VARIABLES, untraceable
from .tables import PAIRS, Axes, Product, Table, joined, subscripts_of
from .terms import Kind, Term, cast, from_the_end, literal, make, term

Index = tuple[Term, ...]
Reader = Callable[[Index], Term]

_REDUCTIONS = {"sum": "+", "mean": "+", "prod": "*", "amax": "max", "amin": "min", "any": "||"}
_UNROLLED, _UNROLLED_WITH_TABLES, _UNROLLED_PRODUCTS = 128, 32, 16
_HALVES = (torch.float16, torch.bfloat16)
_NATIVE = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
)

_MOVING = {*FILLS, *"index select slice view squeeze unsqueeze expand permute clone alias".split()}  # noqa: SIM905
_CHOOSING = {*COMPARING, "where", "neg", "abs", "minimum", "maximum", "clamp"}
_SLOW_GROWING = {*_CHOOSING, "add", "sub", "div", "floor_divide", "remainder", "bitwise_and"}
_EXACT_IN_REALS = {"where", "neg", "abs", "add", "sub", "mul", "div", "floor"}


class _Risk(enum.IntEnum):
    """How a kernel could do worse than PyTorch."""

    NONE = 0
    NO_SKIPPING = 1
    """The kernel cannot bound an element whose index is itself looked up."""
    OVERFLOW = 2
    ROUNDING = 3


class _Array(NamedTuple):
    """A tensor that is never stored. `at` gives the term of one element."""

    shape: Sequence[int]
    dtype: torch.dtype
    at: Reader

    def broadcast_at(self, index: Index) -> Term:
        own = index[len(index) - len(self.shape) :]
        return self.at(
            tuple(literal(0) if n == 1 else i for n, i in zip(self.shape, own, strict=True))
        )


class _Facts(NamedTuple):
    axes: Axes
    risk: _Risk = _Risk.NONE
    reads_array: bool = False
    width: int = 1


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex:
        raise untraceable("a complex number")
    return Kind.FLOAT if dtype.is_floating_point else Kind.BOOL if dtype == torch.bool else Kind.INT


def _as(x: Term, dtype: torch.dtype) -> Term:
    """Narrow integers wrap as in PyTorch."""
    x = cast(x, kind_of(dtype))
    if x.kind != Kind.INT or dtype.itemsize >= 4:
        return x
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return make("&", x - low, high - low) + low if low else make("&", x, high)


def _stored(number: int, dtype: torch.dtype, index: Index) -> Term:
    kind = kind_of(dtype)
    if not index:
        return term("input", kind, value=number)
    if len(index) > 4:
        raise untraceable(f"a tensor of {len(index)} dimensions", "the limit is 4")
    return cast(term("element", max(kind, Kind.INT), index, number), kind)


def _example(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, _Array) else x


def _holds(dtype: torch.dtype, x: Any) -> bool:
    """Whether an operand keeps its value in a narrow type."""
    if isinstance(x, _Array):
        return x.dtype in (dtype, torch.bool)
    if dtype.is_floating_point:
        return x is None or torch.tensor(x, dtype=dtype).item() == x
    return x is None or torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max


def _is_power_of_two(x: Any) -> bool:
    return not isinstance(x, _Array) and abs(math.frexp(x)[0]) == 0.5


def _require_exact(name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> None:
    """Refuses what PyTorch computes in `dtype`, if the kernel could give another value."""
    types = {dtype, *(x.dtype for x in args if isinstance(x, _Array))}
    is_chosen = dtype in _HALVES and name in _CHOOSING and all(_holds(dtype, x) for x in args)
    if odd := types.difference(_NATIVE, _HALVES if is_chosen or dtype not in _HALVES else ()):
        raise untraceable(f"{name} in {min(map(str, odd))}", "convert to float32 or int64 first")
    numbers = [x for x in args if type(x) is int]
    if dtype in _NATIVE[1:4] and not all(_holds(dtype, x) for x in numbers):
        raise untraceable(f"{name} of {dtype} with a number that it cannot hold")
    rounds = name in ("remainder", "fmod", "floor_divide") or kwargs.get("rounding_mode")
    if rounds and dtype.is_floating_point and not _is_power_of_two(args[1]):
        raise untraceable("% or // of reals", "the divisor must be a constant power of 2")


def _pointwise(name: str, args: Any, kwargs: Any, dtype: torch.dtype, exact: bool) -> Reader:
    common = dtype
    if name in COMPARING:
        common = torch.result_type(_example(args[0]), _example(args[-1]))
    if exact:
        _require_exact(name, args, kwargs, common)
    kind = kind_of(common)

    def operand(x: Any, index: Index) -> Any:
        if not isinstance(x, _Array):
            return x if x is None else cast(x, kind)
        fits = x.dtype in (common, torch.bool)
        return cast(x.broadcast_at(index), kind) if fits else _as(x.broadcast_at(index), common)

    def at(index: Index) -> Term:
        result = OPERATORS[name](*[operand(x, index) for x in args], **kwargs)
        return result if name == "_to_copy" else _as(result, dtype)

    return at


def _indexed(x: _Array, indices: Sequence[Any]) -> Reader:
    """Each index is None for a whole axis, or else has one element."""
    if any(each is not None and len(each.shape) > 0 for each in indices):
        raise untraceable("an index with several elements")

    def at(index: Index) -> Term:
        free = iter(index)
        given = [next(free) if each is None else each.at(()) for each in indices]
        return x.at((*given, *free))

    return at


def _sliced(x: _Array, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Reader:
    axis %= len(x.shape)
    kept = range(x.shape[axis])[start:stop:step]

    def at(index: Index) -> Term:
        if (i := index[axis]).op != "literal" and len(kept) < x.shape[axis]:
            raise untraceable("a computed index into a slice", "slice outside the function")
        if i.op == "literal" and len(kept) < x.shape[axis]:
            i = literal(kept[i.value])
        return x.at((*index[:axis], i, *index[axis + 1 :]))

    return at


def _reshaped(x: _Array, shape: Sequence[int], name: str) -> Reader:
    if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        raise untraceable(name, "reshape the tensor outside the function")

    def at(index: Index) -> Term:
        kept = (i for n, i in zip(shape, index, strict=True) if n != 1)
        return x.at(tuple(literal(0) if n == 1 else next(kept) for n in x.shape))

    return at


def _reduced(
    name: str, dtype: torch.dtype, most: int, x: _Array, dims: Any = None, keepdim: bool = False
) -> Reader:
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    axes = sorted(axis % rank for axis in listed) if rank else []
    if not 0 < (count := math.prod(x.shape[axis] for axis in axes)) <= most:
        raise untraceable(f"{name} over {count} elements", f"the limit is {most}")

    def at(index: Index) -> Term:
        free = iter(index)
        choices = [
            [literal(n) for n in range(extent)]
            if axis in axes
            else [index[axis] if keepdim else next(free)]
            for axis, extent in enumerate(x.shape)
        ]
        elements = [cast(x.at(each), kind_of(dtype)) for each in itertools.product(*choices)]
        total = functools.reduce(functools.partial(make, _REDUCTIONS[name]), elements)
        if name in ("amax", "amin") and total.kind == Kind.FLOAT:
            return shared_among_ties(total, elements)
        return _as(total / count if name == "mean" else total, dtype)

    return at


def _risk_of(node: Node, reads_array: bool) -> _Risk:
    name, dtype = name_of(node), getattr(node.meta.get("val"), "dtype", None)
    types = [getattr(x.meta.get("val"), "dtype", None) for x in node.all_input_nodes]
    if name in _MOVING:
        return _Risk.NONE
    if not {dtype, *types}.issubset(_NATIVE) or name not in (*OPERATORS, *_REDUCTIONS):
        return _Risk.ROUNDING
    if dtype == torch.bool:
        return _Risk.NONE
    if dtype == torch.float32:
        is_exact = name == "_to_copy" or (name in _EXACT_IN_REALS and not node.kwargs)
        return _Risk.NONE if is_exact else _Risk.ROUNDING
    if torch.float32 in types:
        return _Risk.ROUNDING
    is_small = name == "_to_copy" or (name in _SLOW_GROWING and not reads_array)
    return _Risk.NONE if is_small else _Risk.OVERFLOW


class Lowering:
    """Without `may_tabulate`, what would be a table is computed by the kernel, or refused.

    `constants` gives values to some of the captured scalars, by their numbers among the inputs.
    """

    def __init__(self, graph: Graph, may_tabulate: bool, constants: Mapping[int, Any]) -> None:
        self._graph, self._may_tabulate = graph, may_tabulate
        self._facts: dict[Node, _Facts] = {}
        self._arrays: dict[Node, _Array] = {}
        self.types: list[tuple[torch.dtype, int]] = []
        """The type and the rank of each input: the variables, what was captured, and the tables."""
        self.tables: dict[Table | Product, int] = {}
        """The number of each among the inputs."""
        for number, node in enumerate(graph.nodes):
            example: Any = node.meta.get("val")
            if node.op == "placeholder":
                self.types.append((example.dtype, example.dim()))
                axes = frozenset(VARIABLES[number : number + 1])
                self._facts[node] = _Facts(axes, reads_array=example.dim() > 0)
                at = functools.partial(self._input, number, constants.get(number))
            else:
                self._facts[node] = self._facts_of(node)
                at = functools.partial(self._value, node)
            shape, dtype = getattr(example, "shape", ()), getattr(example, "dtype", torch.bool)
            self._arrays[node] = _Array(tuple(shape), dtype, functools.cache(at))

    def results(self) -> tuple[Term, Term]:
        """The score and the mask."""
        found = [self._arrays[node] for node in self._graph.results]
        if shapes := [list(each.shape) for each in found if math.prod(each.shape) != 1]:
            raise ValueError(
                f"a score_mod or a mask_mod must return one value, and not {shapes[0]}"
            )
        if found[1].dtype != torch.bool:
            raise TypeError("mask_mod must return a boolean tensor")
        score, mask = (each.at((literal(0),) * len(each.shape)) for each in found)
        return without_ties(cast(score, Kind.FLOAT), True), without_ties(mask, False)

    def _facts_of(self, node: Node) -> _Facts:
        name = name_of(node)
        if name in FILLS:
            return _Facts(frozenset())
        operands = [self._facts[x] for x in node.all_input_nodes]
        axes = joined(*(x.axes for x in operands))
        if name == "sub" and set(node.args) == set(self._graph.nodes[3:5]) and not node.kwargs:
            axes = frozenset(["gap"])
        reads_array = any(x.reads_array for x in operands)
        # An operand that lacks the gap is a table of its own, which then puts nothing at risk.
        inherited = [x.risk for x in operands if "gap" in x.axes or "gap" not in axes]
        if name in ("index", "embedding") and any(x.reads_array for x in operands[1:]):
            inherited.append(_Risk.NO_SKIPPING)
        count = math.prod(getattr(node.meta.get("val"), "shape", ()))
        width = max([count, *(x.width for x in operands)]) if axes >= PAIRS else 1
        return _Facts(axes, max([_risk_of(node, reads_array), *inherited]), reads_array, width)

    def _input(self, number: int, constant: Any, index: Index) -> Term:
        if constant is not None:
            return literal(constant)
        subscripts = tuple(from_the_end(i, number, axis) for axis, i in enumerate(index))
        return _stored(number, self.types[number][0], subscripts)

    def _value(self, node: Node, index: Index) -> Term:
        axes, risk, _, width = self._facts[node]
        if not self._may_tabulate or "s" in axes or node not in self._graph.steps:
            return self._reader(node)(index)
        if product := self._product(node):
            return self._looked_up(product, node, index)
        table = Table(self._graph.steps[node], axes)
        tolerated = _Risk.OVERFLOW if "gap" in axes else _Risk.NONE
        if risk > tolerated and not axes >= PAIRS and not index:
            return self._looked_up(table, node, index)
        try:
            return self._reader(node)(index)
        except NotImplementedError as error:
            if axes >= PAIRS and index:
                raise
            return self._looked_up(table._replace(width=width, reason=str(error)), node, index)

    def _product(self, node: Node) -> Product | None:
        """Recognises `(x * y).sum()` for a vector of the query's and one of the key's."""
        summed: Any = node.args[0] if name_of(node) == "sum" else None
        if summed is None or name_of(summed) != "mul" or self._arrays[node].shape:
            return None
        shape, dtype, _ = self._arrays[summed]
        if dtype not in (torch.float32, *_HALVES) or len(shape) != 1:
            return None
        sides = {
            self._facts[x].axes - {"b", "h"}: Table(self._graph.steps[x], self._facts[x].axes)
            for x in summed.all_input_nodes
            if x in self._graph.steps and self._arrays[x].shape == shape
        }
        queries, keys = (sides.get(frozenset([axis])) for axis in ("row", "k"))
        is_long = shape[0] > _UNROLLED_PRODUCTS
        return Product(queries, keys, shape[0]) if queries and keys and is_long else None

    def _looked_up(self, table: Table | Product, node: Node, index: Index) -> Term:
        shape, dtype, _ = self._arrays[node]
        if table not in self.tables:
            self.tables[table] = len(self.types)
            self.types.append((dtype, len(table.axes) + len(shape)))
        number = self.tables[table]
        own = [from_the_end(i, number, axis) for axis, i in enumerate(index, len(table.axes))]
        return _stored(number, dtype, (*subscripts_of(table.axes), *own))

    def _reader(self, node: Node) -> Reader:
        name, (shape, dtype, _) = name_of(node), self._arrays[node]
        array_of: Any = self._arrays.__getitem__
        args: Any = torch.fx.map_arg(node.args or (None,), array_of)
        x = args[0]
        # A score is only as exact as f32 is, so what reads it may round differently.
        exact = "s" not in self._facts[node].axes
        if name in ("clone", "alias", "lift_fresh", "lift_fresh_copy"):
            return x.at  # type: ignore[no-any-return]
        if name in OPERATORS:
            return _pointwise(name, args, node.kwargs, dtype, exact)
        if name in FILLS:
            return lambda _: cast(
                torch.full((), args[FILLS[name]], dtype=dtype).item(), kind_of(dtype)
            )
        if name in ("max", "min") and len(args) == 1:
            name = f"a{name}"
        if name in _REDUCTIONS:
            if exact:
                _require_exact(name, [x], {}, dtype)
            most = _UNROLLED_WITH_TABLES if self._may_tabulate else _UNROLLED
            return _reduced(name, dtype, most, *args)
        match name:
            case "index":
                return _indexed(x, args[1])
            case "embedding" if len(args) == 2:
                # A negative index must be out of range, where elsewhere it counts from the end.
                row = args[1]._replace(at=lambda i: make("&", args[1].at(i), 2**31 - 1))
                return _indexed(x, [row])
            case "select":
                chosen = _Array((), torch.int64, lambda _: literal(args[2]))
                return _indexed(x, [*[None] * (args[1] % len(x.shape)), chosen])
            case "slice":
                return _sliced(*args)
            case "view" | "squeeze" | "unsqueeze":
                return _reshaped(x, shape, name)
            case "expand":
                return x.broadcast_at  # type: ignore[no-any-return]
            case "permute":
                order = [axis % len(x.shape) for axis in args[1]]
                return lambda index: x.at(tuple(index[order.index(a)] for a in range(len(order))))
            case "getitem":
                name = name_of(node.all_input_nodes[0])
        raise untraceable(f"the operation '{name}'")
