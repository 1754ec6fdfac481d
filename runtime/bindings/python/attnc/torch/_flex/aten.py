"""Traces a tape into ATen's operators with PyTorch's make_fx, and turns those into terms.

PyTorch thus decides what each function and method means, and what type each result has.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .pointwise import COMPARING, OPERATORS
from .tape import LONGEST, VARIABLES, Step, inputs_of, replay, untraceable
from .terms import Kind, Term, bounds_of, cast, literal, make, term, walk

Index = tuple[Term, ...]
Reader = Callable[[Index], Term]

_POSITIONS = dict.fromkeys(range(1, len(VARIABLES)), (0, math.inf))
_REDUCTIONS = {"sum": "+", "mean": "+", "prod": "*", "amax": "max", "amin": "min", "any": "||"}
_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1}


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


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex:
        raise untraceable("a complex number")
    return Kind.FLOAT if dtype.is_floating_point else Kind.BOOL if dtype == torch.bool else Kind.INT


def _as(x: Term, dtype: torch.dtype) -> Term:
    """Narrow integers wrap as in PyTorch. Every real is f32, as in compiled FlexAttention."""
    x = cast(x, kind_of(dtype))
    if x.kind != Kind.INT or dtype.itemsize >= 4:
        return x
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return make("&", x - low, high - low) + low if low else make("&", x, high)


def _input(number: int, example: Tensor, constant: Any) -> Reader:
    kind = kind_of(example.dtype)

    def from_the_end(i: Term, axis: int) -> Term:
        if bounds_of(walk(i), _POSITIONS)[i][0] >= 0:
            return i
        size = term("size", Kind.INT, value=(number, axis))
        return size + i if i.op == "literal" else term("?", Kind.INT, [i < 0, i + size, i])

    def at(index: Index) -> Term:
        if not index:
            return term("input", kind, value=number) if constant is None else literal(constant)
        subscripts = [from_the_end(i, axis) for axis, i in enumerate(index)]
        return cast(term("element", max(kind, Kind.INT), subscripts, number), kind)

    if example.dim() > 4:
        raise untraceable(f"a tensor of {example.dim()} dimensions", "the limit is 4")
    return at


def _pointwise(name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> Reader:
    def at(index: Index) -> Term:
        x = [a.broadcast_at(index) if isinstance(a, _Array) else a for a in args]
        kind = kind_of(dtype)
        if name in COMPARING:
            kind = max(literal(each).kind for each in x)
        operands = [None if each is None else cast(each, kind) for each in x]
        return _as(OPERATORS[name](*operands, **kwargs), dtype)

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


def _reshaped(x: _Array, shape: Sequence[int], name: str) -> Reader:
    if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        raise untraceable(name, "reshape the tensor outside the function")

    def at(index: Index) -> Term:
        kept = (i for n, i in zip(shape, index, strict=True) if n != 1)
        return x.at(tuple(literal(0) if n == 1 else next(kept) for n in x.shape))

    return at


def _reduced(
    name: str, dtype: torch.dtype, x: _Array, dims: Any = None, keepdim: bool = False
) -> Reader:
    rank = len(x.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    axes = sorted(axis % rank for axis in listed) if rank else []
    if not 0 < (count := math.prod(x.shape[axis] for axis in axes)) <= LONGEST:
        raise untraceable(f"{name} over more than {LONGEST} elements, or over none,")

    def at(index: Index) -> Term:
        free = iter(index)
        choices = [
            [literal(n) for n in range(extent)]
            if axis in axes
            else [index[axis] if keepdim else next(free)]
            for axis, extent in enumerate(x.shape)
        ]
        elements = (cast(x.at(each), kind_of(dtype)) for each in itertools.product(*choices))
        total = functools.reduce(functools.partial(make, _REDUCTIONS[name]), elements)
        return _as(total / count if name == "mean" else total, dtype)

    return at


def _reader(name: str, args: Any, kwargs: Any, result: Tensor) -> Reader:
    x = args[0]
    if name in OPERATORS:
        return _pointwise(name, args, kwargs, result.dtype)
    if name in _FILLS:
        return lambda _: cast(args[_FILLS[name]], kind_of(result.dtype))
    if name in _REDUCTIONS:
        return _reduced(name, result.dtype, *args)
    match name:
        case "max" | "min" if len(args) == 1:
            return _reduced(f"a{name}", result.dtype, x)
        case "index":
            return _indexed(x, args[1])
        case "embedding":
            if len(args) > 2:
                raise untraceable(
                    "an embedding with options, such as padding_idx,", "index its weight"
                )
            return _indexed(x, [args[1]])
        case "select":
            chosen = _Array((), torch.int64, lambda _: literal(args[2]))
            return _indexed(x, [*[None] * (args[1] % len(x.shape)), chosen])
        case "view" | "squeeze" | "unsqueeze":
            return _reshaped(x, result.shape, name)
        case "expand":
            return x.broadcast_at  # type: ignore[no-any-return]
        case "permute":
            order = [axis % len(x.shape) for axis in args[1]]
            return lambda index: x.at(tuple(index[order.index(a)] for a in range(len(order))))
    raise untraceable(f"the operation '{name}'")


@functools.cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions  # noqa: PLC0415

    table: Any = core_aten_decompositions()
    kept = (*OPERATORS, *_FILLS, "detach")
    return {op: table[op] for op in list(table) if op.overloadpacket.__name__ not in kept}


def _translate(
    steps: Sequence[Step], results: Sequence[int], constants: Mapping[int, Any]
) -> list[Term]:
    from torch.fx.experimental.proxy_tensor import make_fx  # noqa: PLC0415

    def program(*inputs: Tensor) -> list[Tensor]:
        values = replay(steps, inputs)
        return [x if isinstance(x := values[n], Tensor) else torch.full((), x) for n in results]

    module = make_fx(program, _decompositions(), tracing_mode="fake")(*inputs_of(steps))
    *nodes, output = module.graph.nodes
    arrays: dict[Any, Any] = {}
    for number, node in enumerate(nodes):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), arrays.__getitem__)
        example = node.meta.get("val")
        if node.op == "placeholder":
            reader = _input(number, example, constants.get(number - len(VARIABLES)))
        else:
            name = getattr(node.target, "overloadpacket", node.target)
            reader = _reader(getattr(name, "__name__", "tensor"), args or [None], kwargs, example)
        arrays[node] = _Array(tuple(example.shape), example.dtype, functools.cache(reader))
    found = [arrays[node] for node in output.args[0]]
    if shapes := [list(each.shape) for each in found if math.prod(each.shape) != 1]:
        raise ValueError(f"a score_mod or a mask_mod must return one value, and not {shapes[0]}")
    return [each.at((literal(0),) * len(each.shape)) for each in found]


def translate(
    steps: Sequence[Step], results: Sequence[int], constants: Mapping[int, Any]
) -> list[Term]:
    """Returns the terms of the steps that `results` numbers."""
    # A new thread has none of the caller's modes, such as autocast or another tracer.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_translate, steps, results, constants).result()
