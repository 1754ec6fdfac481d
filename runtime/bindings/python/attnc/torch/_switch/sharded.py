"""Attention on DTensors: each rank attends over its own sequences and heads."""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

_MODULE = "torch.distributed.tensor"


def is_sharded(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def are_sharded(*tensors: Any) -> bool:
    """Whether they are all DTensors on one mesh. Those after the first may be None."""
    given = [x for x in tensors if x is not None]
    return all(is_sharded(x) and x.device_mesh == given[0].device_mesh for x in given)


def attend(
    run: Callable[..., Tensor], query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool
) -> Tensor:
    """Keeps the query's shards if they divide sequences or heads evenly, and gathers the rest."""
    dt, mesh = sys.modules[_MODULE], query.device_mesh
    operands = [x for x in (query, key, value, mask) if x is not None]
    # Axes are counted from the last, as in broadcasting.
    axes = [p.dim - query.dim() if type(p) is dt.Shard else None for p in query.placements]

    def extent(x: Any, axis: int) -> int:
        return int(x.shape[axis]) if -axis <= x.dim() else 1

    def divides(axis: int | None) -> bool:
        if axis is None or axis > -3 or extent(query, axis) == 1:
            return False
        shards = math.prod(mesh.size(n) for n, each in enumerate(axes) if each == axis)
        extents = {extent(x, axis) for x in operands} - {1}
        return all(n % shards == 0 for n in extents) and (
            len(extents) == 1 or (enable_gqa and axis == -3)
        )

    kept = [axis if divides(axis) else None for axis in axes]

    def placements(x: Any, where_broadcast: Any) -> list[Any]:
        def along(axis: int) -> Any:
            return where_broadcast if extent(x, axis) == 1 else dt.Shard(x.dim() + axis)

        return [dt.Replicate() if axis is None else along(axis) for axis in kept]

    def local(x: Any) -> Any:
        shards = x.redistribute(mesh, placements(x, dt.Replicate()))
        return shards.to_local(grad_placements=placements(x, dt.Partial()))

    out = run(*map(local, operands))
    result = [dt.Replicate() if axis is None else dt.Shard(out.dim() + axis) for axis in kept]
    return dt.DTensor.from_local(out, mesh, result)  # type: ignore[no-any-return]
