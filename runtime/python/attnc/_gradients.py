"""The results of attention_backward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ._arrays import empty, empty_stored_as

DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")


@dataclass(frozen=True, eq=False)
class Gradients:
    """Each has its argument's shape, or is None if it was not asked for."""

    q: Any = None
    k: Any = None
    v: Any = None
    mask: Any = None
    """In float32, summed over the axes along which the mask is broadcast."""
    sinks: Any = None
    """In float32."""


def empty_gradients(arguments: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    q, results = arguments["q"], {}
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if name not in DIFFERENTIABLE:
            raise ValueError(f"wrt has {name!r}; it may have {', '.join(DIFFERENTIABLE)}")
        if (x := arguments.get(name)) is None:
            raise ValueError(f"wrt has {name!r}, but there is no such argument")
        if name in ("mask", "sinks"):
            results[name] = empty(q, x.shape if name == "mask" else [q.shape[1]], float32=True)
        else:
            results[name] = empty_stored_as(x, x.shape[3])
    return results
