"""The results of attention_backward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import empty, empty_heads, has_heads_inside

DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks")
PARAM = "params."
"""This comes before the name of a param, which might otherwise be one of those."""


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
    params: Mapping[str, Any] = field(default_factory=dict)
    """In float32, by name."""


def gathered(gradients: Mapping[str, Any]) -> Gradients:
    params = {key.removeprefix(PARAM): x for key, x in gradients.items() if key.startswith(PARAM)}
    return Gradients(
        **{key: x for key, x in gradients.items() if key in DIFFERENTIABLE}, params=params
    )


def empty_gradients(
    q: Any,
    k: Any,
    v: Any,
    options: Mapping[str, Any],
    params: Mapping[str, Any],
    wanted: Collection[str],
) -> dict[str, Any]:
    """`params` has all the spec's params, with None for a scalar that is left at its default."""
    arguments, results = {**options, "q": q, "k": k, "v": v}, {}
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if name not in DIFFERENTIABLE:
            if (param := name.removeprefix(PARAM)) not in params:
                raise ValueError(
                    f"wrt has {name!r}; it may have {', '.join([*DIFFERENTIABLE, *params])}"
                )
            x = params[param]
            results[PARAM + param] = empty(
                q, x.shape if hasattr(x, "shape") else np.shape(x), float32=True
            )
        elif (x := arguments.get(name)) is None:
            raise ValueError(f"wrt has {name!r}, but there is no such argument")
        elif name in ("mask", "sinks"):
            results[name] = empty(q, x.shape if name == "mask" else [q.shape[1]], float32=True)
        else:
            results[name] = empty_heads(x, x.shape, has_heads_inside(x))
    return results
