"""A layer's weights and its rotary scaling, by the names that the native module knows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._arrays import FLOATS, checked, fetched
from .._gpu import on_gpu

Fields = dict[str, Any]


@dataclass
class Latent:
    """The inputs of latent attention, as in DeepSeek V3. They take the place of `qkv_weight`.

    A head's query and key have `own` components, and then `shared` ones, which alone rotate.
    """

    q_weight: Any
    """[heads * (own + shared), d_model], or with `q_down_weight`, q_rank columns"""
    kv_down_weight: Any
    """[rank + shared, d_model]: it makes what a cache holds."""
    kv_up_weight: Any
    """[heads * (own + value_dim), rank]: each head's key, and then its value"""
    kv_down_norm: Any = None
    """[rank]: the gains of an RMS normalisation"""
    q_down_weight: Any = None
    """[q_rank, d_model]"""
    q_down_norm: Any = None
    kv_down_bias: Any = None
    q_down_bias: Any = None


def _three(values: Any, kind: str) -> Fields:
    if not isinstance(values, tuple | list) or len(values) != 3:
        raise TypeError(f"with separate weights, qkv_{kind} must be a tuple of three: q, k and v")
    return {f"{role}_{kind}": value for role, value in zip("qkv", values, strict=True)}


def checked_weights(inputs: Any, bias: Any, **others: Any) -> Fields:
    """Those that are given. The first of them has d_model columns."""
    if isinstance(inputs, Latent):
        names = (
            "kv_down_weight",
            "kv_down_bias",
            "kv_up_weight",
            "q_weight",
            "q_down_weight",
            "q_down_bias",
        )
        given = {name: getattr(inputs, name) for name in names} | {"qkv_bias": bias}
        required = ["kv_down_weight", "kv_up_weight", "q_weight"]
    elif isinstance(inputs, tuple):
        given = _three(inputs, "weight") | ({} if bias is None else _three(bias, "bias"))
        borrows = inputs[1] is None and inputs[2] is None
        required = ["q_weight"] if borrows else ["q_weight", "k_weight", "v_weight"]
    else:
        given, required = {"qkv_weight": inputs, "qkv_bias": bias}, ["qkv_weight"]
    gpu = on_gpu(given[required[0]])
    return {
        name: checked(value, name, FLOATS, [1 if name.endswith("bias") else 2], gpu)
        for name, value in (given | others).items()
        if value is not None or name in required
    }


def scaling_options(scaling: Any) -> Fields | None:
    """Older configs of Transformers say "type" for "rope_type"."""
    if scaling is None:
        return None
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rotary_scaling is {scaling!r}; it must be a dict")
    given = {key: fetched(value, key) for key, value in scaling.items() if value is not None}
    return {"rope_type": given.pop("type", None)} | given
