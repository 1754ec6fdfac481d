"""Joining results over disjoint sets of keys."""

from collections.abc import Sequence

from . import _native
from ._arrays import Array
from ._tensors import refuse_tracer


def merge(
    outs: Sequence[Array], lses: Sequence[Array], *, threads: int | None = None
) -> tuple[Array, Array]:
    """The output and log-sum-exp over all keys, from those that `attention` gave for each part."""
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; each part needs both")
    refuse_tracer(outs[0], "outs")
    return _native.merge(list(outs), list(lses), {"threads": threads})
