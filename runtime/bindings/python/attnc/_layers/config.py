"""A layer's arguments, checked and named as the fields of attnc_layer_config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._arrays import FLOATS, checked, fetched, small_array
from .._gpu import on_gpu
from .._scalars import flag, integer, real

Fields = dict[str, Any]

_ROTARY = {None: 0, "halves": 1, "interleaved": 2}
_ROPE_TYPES = {"linear": 1, "llama3": 2, "yarn": 3, "longrope": 4}
_ROPE_NUMBERS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
    "attention_factor",
)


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
        required = ["q_weight", "k_weight", "v_weight"]
    else:
        given, required = {"qkv_weight": inputs, "qkv_bias": bias}, ["qkv_weight"]
    gpu = on_gpu(given[required[0]])
    return {
        name: checked(value, name, FLOATS, [1 if name.endswith("bias") else 2], gpu)
        for name, value in (given | others).items()
        if value is not None or name in required
    }


def floats(value: Any, name: str, length: int) -> Fields:
    return (
        {}
        if value is None
        else {name: small_array(fetched(value, name), name, "float32", [length])}
    )


def positive(value: Any, name: str) -> Fields:
    """The C API takes 0 for a default, so that cannot be passed on."""
    if value is not None and not real(value, name) > 1e-38:
        raise ValueError(f"{name} is {value}; it must be positive, or None")
    return {} if value is None else {name: real(value, name)}


def size(value: int | None, name: str) -> int:
    return 0 if value is None else integer(value, name, 1)


def _scaling_fields(scaling: Mapping[str, Any], pairs: int) -> Fields:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rotary_scaling is {scaling!r}; it must be a dict")
    rest = {key: value for key, value in scaling.items() if value is not None}
    if (kind := rest.pop("rope_type", rest.pop("type", None))) not in _ROPE_TYPES:
        raise ValueError(f"rope_type is {kind!r}; it must be one of {', '.join(_ROPE_TYPES)}")
    original = "original_max_position_embeddings"
    fields = {
        "rope_type": _ROPE_TYPES[kind],
        "no_truncate": int(not flag(rest.pop("truncate", True), "truncate")),
        original: size(rest.pop(original, None), original),
    }
    for name in _ROPE_NUMBERS:
        fields |= positive(rest.pop(name, None), name)
    for name in ("short_factor", "long_factor"):
        fields |= floats(rest.pop(name, None), name, pairs)
    if rest:
        raise ValueError(
            f"rotary_scaling has the key {next(iter(rest))!r}, which attnc does not take"
        )
    return fields


def rotary_fields(
    pairing: Any, base: Any, dim: Any, frequencies: Any, scaling: Any, most: int
) -> Fields:
    """At most `most` components of a head may turn."""
    if pairing not in _ROTARY:
        raise ValueError(f"rotary is {pairing!r}; it must be 'halves', 'interleaved' or None")
    pairs = (size(dim, "rotary_dim") or most) // 2
    return {
        "rotary": _ROTARY[pairing],
        "rotary_base": 0.0 if base is None else real(base, "rotary_base"),
        "rotary_dim": size(dim, "rotary_dim"),
        **floats(frequencies, "rotary_frequencies", pairs),
        **({} if scaling is None else _scaling_fields(scaling, pairs)),
    }


def latent_norms(latent: Latent, weights: Fields) -> Fields:
    return {
        **floats(latent.kv_down_norm, "kv_down_norm", weights["kv_up_weight"].shape[1]),
        **floats(latent.q_down_norm, "q_down_norm", weights["q_weight"].shape[1]),
    }
