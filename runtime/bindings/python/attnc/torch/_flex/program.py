"""Runs a variant: its tables, its checks, and then its kernels.

Dynamo does not look inside. Other tracers do, and see the checks as one operator.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compile import compile as compile_spec
from ..._kernels import STOCK, Kernels
from . import checks
from .aten import kind_of
from .steps import VARIABLES
from .tables import Given
from .tape import Recording
from .terms import Bounds, Kind, Term, walk
from .variant import Fold, Type, Variant, inputs_read_by, is_score, text_of

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_LONGEST_HEAD = 576

_programs: dict[str, "_Program"] = {}


@functools.lru_cache(maxsize=1024)
def _kernels_for(
    roots: tuple[tuple[str, Term], ...],
    types: tuple[Type, ...],
    dims: tuple[int, int],
    dtype: torch.dtype,
    trains: bool,
    cuda: bool,
) -> Kernels:
    if not roots:
        return STOCK
    keys = {
        "name": '"flex"',
        "head_dim": str(dims[0]),
        "value_dim": str(dims[1]),
        "dtype": f'"{TYPES[dtype]}"',
        "backward": "true" if trains else "false",
    }
    try:
        return compile_spec(text=text_of(keys, dict(roots), types, _names(types), {}), cuda=cuda)
    except ValueError as error:
        reason = str(error).partition("error: ")[2].partition("\n")[0]
        raise NotImplementedError(
            f"attnc cannot compile a score_mod or a mask_mod: {reason}"
        ) from None


def _names(types: Sequence[Type]) -> list[str]:
    return [*VARIABLES, *(f"p{n}" for n in range(len(types) - len(VARIABLES)))]


def _param(x: Any, dtype: torch.dtype, trains: bool) -> Any:
    """An input, in the type that the kernel has for it."""
    kind = kind_of(dtype)
    if type(x) in (int, float):
        return float(x) if kind == Kind.FLOAT else x
    if not isinstance(x, Tensor):
        x = _as_tensor(x)
    # A kernel clamps its indices, so one element can stand for a broadcast axis. An exported
    # program may be given other strides, and a gradient has every element.
    if not (trains and x.requires_grad) and not torch.compiler.is_exporting():
        x = checks.distinct(x)
    return x.float() if kind == Kind.FLOAT else x if kind == Kind.BOOL and not x.dim() else x.int()


def _attention(
    roots: Mapping[str, Term],
    types: Sequence[Type],
    inputs: Mapping[int, Any],
    tensors: Sequence[Tensor],
    trains: bool,
    **options: Any,
) -> Any:
    """The one call of the kernels. `inputs` has those that the roots read."""
    q, k, v = tensors
    dims = int(q.shape[3]), int(v.shape[3])
    kernels = _kernels_for(tuple(roots.items()), tuple(types), dims, q.dtype, trains, q.is_cuda)
    params = {f"p{n - len(VARIABLES)}": _param(x, types[n][0], trains) for n, x in inputs.items()}
    given = {name: value for name, value in options.items() if value is not None}
    return kernels.attention(q, k, v, **given, **params)


def _with_fold(
    fold: Fold, factor: Any, given: Given, tensors: Sequence[Tensor], scale: float
) -> list[Tensor]:
    """Queries and keys whose products, with a scale of 1, are the sum. They are f32."""
    q, k, v = (x.float() for x in tensors)
    queries, keys = fold.product.factors(given)
    queries = queries * factor if fold.op == "*" else queries / factor
    if keys.shape[1] != 1 and k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    pairs = (q * scale, queries), (k, keys)
    return [*(torch.cat([x, more.expand(*x.shape[:3], -1)], 3) for x, more in pairs), v]


class _Program:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        doubtful = checks.arrays_in_doubt(variant.order)
        types = {n: variant.types[n][0] for n in variant.used}
        self._ranged = [
            n
            for n, dtype in types.items()
            if kind_of(dtype) == Kind.INT
            and (n in doubtful or torch.iinfo(dtype).max > checks.LARGEST)
        ]
        self._rounded = [n for n, dtype in types.items() if dtype == torch.float64]
        self._arrays = [n for n in variant.used if variant.types[n][1] > 0]
        self._suspects = functools.lru_cache(maxsize=64)(self._find_suspects)
        self._probe: Callable[..., Term] = functools.cache(
            functools.partial(checks.probe_of, variant.roots, first_extent=len(variant.types))
        )

    def run(
        self,
        key: str,
        tensors: Sequence[Tensor],
        captured: Sequence[Any],
        scale: float | None,
        trains: bool,
        with_lse: bool,
    ) -> Any:
        variant, (q, k, _) = self.variant, tensors
        inputs = dict(enumerate(captured, len(VARIABLES)))
        if variant.tables:
            moved = [x.to(q.device) if isinstance(x, Tensor) and x.dim() else x for x in captured]
            given = Given(
                variant.steps,
                dict(zip(variant.places[len(VARIABLES) :], moved, strict=True)),
                dict(zip(VARIABLES[1:], (*q.shape[:3], k.shape[2]), strict=True)),
                q.device,
            )
            fold = variant.fold
            wanted = [*variant.used, *(inputs_read_by(fold.factor) if fold else ())]
            with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
                inputs |= {n: x.compute(given) for n, x in variant.tables.items() if n in wanted}
            if fold:
                is_literal = fold.factor.op == "literal"
                factor = fold.factor.value if is_literal else inputs[fold.factor.value]
                scale = q.shape[3] ** -0.5 if scale is None else scale
                tensors, scale = _with_fold(fold, factor, given, tensors, scale), 1.0
        inputs = {n: inputs[n] for n in variant.used}
        offsets = None
        if all(map(checks.has_values, (*tensors[:2], *inputs.values()))):
            self.check(tensors[0], tensors[1], inputs, scale)
        else:
            # The terms read `row`, so an offset does nothing but keep the operator in the graph.
            values = [_as_tensor(x) for x in inputs.values()]
            offsets = _check(key, tensors[0].detach(), tensors[1].detach(), values, scale)
        options = {"scale": scale, "q_offset": offsets, "return_lse": with_lse}
        results = _attention(variant.roots, variant.types, inputs, tensors, trains, **options)
        if not variant.fold:
            return results
        return (results[0].to(q.dtype), results[1]) if with_lse else results.to(q.dtype)

    def check(self, q: Tensor, k: Tensor, inputs: Mapping[int, Any], scale: float | None) -> None:
        """Raises if the kernel's result would not be PyTorch's."""
        shapes = tuple([tuple(inputs[n].shape) for n in self._arrays])
        if any(0 in shape for shape in shapes):
            raise IndexError("a score_mod or a mask_mod indexes an empty tensor")
        for n in self._rounded:
            checks.require_near_f32(inputs[n].detach())
        ranges = tuple([checks.range_of(inputs[n]) for n in self._ranged])
        for fault, suspects in self._suspects((*q.shape[:3], k.shape[2]), shapes, ranges).items():
            if self._is_spoilt(suspects, q, k, inputs, scale):
                raise fault.error(fault.message)

    def _find_suspects(
        self, sizes: Sequence[int], shapes: Sequence[Sequence[int]], ranges: Sequence[Bounds]
    ) -> dict[checks.Fault, tuple[checks.Suspect, ...]]:
        if any(low < -checks.LARGEST - 1 or high > checks.LARGEST for low, high in ranges):
            raise checks.OVERFLOW.error(checks.OVERFLOW.message)
        known: dict[Any, Bounds] = {n: (0, size - 1) for n, size in enumerate(sizes, 1)}
        known |= dict(zip(self._ranged, ranges, strict=True))
        known["kv_length"] = sizes[3], sizes[3]
        extents = dict(zip(self._arrays, shapes, strict=True))
        found = list(checks.suspects(self.variant.order, known, extents))
        return {
            fault: chosen
            for fault in (checks.OVERFLOW, checks.DIVISION, checks.INDEX)
            if (chosen := tuple(each for each in found if each.fault is fault))
        }

    def _is_spoilt(
        self,
        suspects: tuple[checks.Suspect, ...],
        q: Tensor,
        k: Tensor,
        inputs: Mapping[int, Any],
        scale: float | None,
    ) -> bool:
        probe, types = self._probe(suspects), self.variant.types
        extents = [
            inputs[x.value].shape[axis] if x.op == "element" else 0 for _, x, axis in suspects
        ]
        inputs = {**inputs, **dict(enumerate(extents, len(types)))}
        read = inputs_read_by(probe)
        if not any(map(is_score, walk(probe))):
            batch, heads = (q.shape[axis] if axis + 1 in read else 1 for axis in range(2))
            shapes = (batch, heads, q.shape[2], 1), (batch, 1, k.shape[2], 1)
            q, k = (q.new_zeros(shape, dtype=torch.float32) for shape in shapes)
        with torch.no_grad():
            _, lse = _attention(
                {"mask": probe},
                [*types, *[(torch.int32, 0)] * len(extents)],
                {n: inputs[n] for n in read if n in inputs},
                (q, k, k.new_zeros(*k.shape[:3], 1)),
                False,
                scale=scale,
                return_lse=True,
            )
        return not lse.isneginf().all()


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x.detach()
    return torch.full(
        (), x, dtype=torch.float32 if isinstance(x, (float, torch.SymFloat)) else torch.int64
    )


@torch.library.custom_op("attnc::check_flex", mutates_args=())
def _check(key: str, q: Tensor, k: Tensor, values: list[Tensor], scale: float | None) -> Tensor:
    if key not in _programs:
        raise RuntimeError(
            "the graph uses a score_mod or a mask_mod that this process has not traced; "
            "call attnc.torch.flex_attention on the same functions first"
        )
    program = _programs[key]
    program.check(q, k, dict(zip(program.variant.used, values, strict=True)), scale)
    return q.new_zeros(q.shape[0], dtype=torch.int32)


@_check.register_fake
def _offsets(_key: str, q: Tensor, *_: Any) -> Tensor:
    return q.new_zeros(q.shape[0], dtype=torch.int32)


@_check.register_vmap
def _check_each(info: Any, dims: Any, key: str, q: Any, k: Any, values: Any, scale: Any) -> Any:
    for n in range(info.batch_size):
        pairs = zip((q, k, *values), (*dims[1:3], *dims[3]), strict=True)
        parts = [x if dim is None else x.select(dim, n) for x, dim in pairs]
        offsets = _check(key, parts[0], parts[1], parts[2:], scale)
    return offsets, None


@functools.lru_cache(maxsize=1024)
def _key_of(recording: Recording, dim: int) -> str:
    variant = Variant(recording, _LONGEST_HEAD - dim)
    text = text_of({}, variant.roots, variant.types, _names(variant.types), {})
    # A graph may be loaded by another process, so the key has nothing like an address in it.
    steps = [(getattr(x, "__qualname__", x), *rest) for x, *rest in recording.steps]
    key = hashlib.sha256(repr((text, steps, recording[1:], dim)).encode()).hexdigest()[:32]
    _programs[key] = _Program(variant)
    return key


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def prepare(recording: Sequence[Any], dim: int) -> str:
    """The key of the program for a recording and a head dimension."""
    return _key_of(Recording(*recording), dim)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(
    key: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    trains: bool,
    with_lse: bool,
    *captured: Any,
) -> Any:
    if 0 in (*q.shape[:3], k.shape[2]):
        return _attention({}, (), {}, (q, k, v), trains, return_lse=with_lse)
    return _programs[key].run(key, (q, k, v), captured, scale, trains, with_lse)
