"""Joining results over disjoint sets of keys."""

from collections.abc import Sequence

from . import _native
from ._arrays import FLOATS, Array, checked, empty, export
from ._gpu import current_stream, on_gpu
from ._tensors import refuse_tracer
from ._threads import workers


def merge(
    outs: Sequence[Array], lses: Sequence[Array], *, threads: int | None = None
) -> tuple[Array, Array]:
    """The output and log-sum-exp over all keys, from those that `attention` gave for each part."""
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; each part needs both")
    gpu = on_gpu(outs[0])
    parts = [checked(out, f"outs[{i}]", FLOATS, [4], gpu) for i, out in enumerate(outs)]
    sums = [checked(lse, f"lses[{i}]", ["float32"], [3], gpu) for i, lse in enumerate(lses)]
    refuse_tracer(parts[0], "outs")
    out = empty(parts[0], parts[0].shape)
    lse = empty(out, out.shape[:3], float32=True)
    with current_stream(gpu) as stream:
        _native.merge(
            [export(part) for part in parts],
            [export(part[..., None]) for part in sums],
            export(out),
            export(lse[..., None]),
            *workers(out, threads),
            stream,
        )
    return out, lse
