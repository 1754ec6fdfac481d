"""One layer's attention in a model, and how to put smaller weights there."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._layers.weights import LayerWeights
from ..torch._projections import parameter_like, require_no_adapter, require_own_weights


def _is_transposed(projection: Any) -> bool:
    """GPT-2's Conv1D is a Linear that stores its weight the other way round."""
    return not isinstance(projection, nn.Linear)


Update = tuple[Any, str, Any]
"""A module, one of its attributes, and the new value."""


def _read(projection: Any, axis: int) -> tuple[Tensor, Tensor | None]:
    """The weight as a Linear has it, with the heads along `axis`, and the bias."""
    kind = type(projection)
    if kind is not nn.Linear and kind.__name__ != "Conv1D":
        raise ValueError(
            f"a projection is a {kind.__name__}; merge adapters, remove parametrisations and "
            "dequantise first"
        )
    require_own_weights(projection, kind.__name__)
    weight = projection.weight.T if _is_transposed(projection) else projection.weight
    require_no_adapter(projection, "a projection", weight.shape[axis])
    return weight.detach(), None if projection.bias is None else projection.bias.detach()


def _resized(projection: Any, weight: Tensor, bias: Tensor | None) -> Iterator[Update]:
    transposed = _is_transposed(projection)
    yield projection, "nf" if transposed else "out_features", weight.shape[0]
    yield projection, "nx" if transposed else "in_features", weight.shape[1]
    stored = weight.T if transposed else weight
    yield projection, "weight", parameter_like(projection.weight, stored)
    if bias is not None and projection.bias is not None:
        yield projection, "bias", parameter_like(projection.bias, bias)


@dataclass
class _Repeat:
    """A forward hook that repeats some key heads, since Transformers needs groups of one size."""

    places: list[int]
    head_dim: int

    def __call__(self, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return torch.unflatten(output, -1, (-1, self.head_dim))[..., self.places, :].flatten(-2)


class _OwnHeads:
    """The model's config, but for its count of heads. Phi-3's layers read that in every call."""

    def __init__(self, config: Any, heads: int) -> None:
        self.whole: Any = config.whole if isinstance(config, _OwnHeads) else config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> Any:
        if name == "whole" or name.startswith("__"):  # Copying asks for these before it is filled.
            raise AttributeError(name)
        return getattr(self.whole, name)


def _chosen(x: Tensor, count: int, places: list[int], axis: int = 0) -> Tensor:
    """Some of the `count` equal pieces of an axis."""
    pieces = x.movedim(axis, 0).unflatten(0, (count, -1))
    return torch.cat([pieces[place] for place in places]).movedim(0, axis)


@dataclass
class Block:
    """One layer's attention."""

    attention: Any
    """The module that calls the attention function."""
    inputs: dict[str, Any]
    """The projections that make its heads, by what their rows hold in turn: "q", "k" and "v".

    "h" is each head's q, k and v together. "l" is each head's k and v, made from a latent row.
    """
    output: Any
    norm: Any
    """What normalises its input, and nothing else's. None where the norm comes after."""
    heads: int
    kv_heads: int
    gain_offset: float = 0
    """What the norm adds to its stored gain."""

    @property
    def kept_heads(self) -> list[int]:
        return list(getattr(self.attention, "attnc_kept_heads", range(self.heads)))

    def weights(self) -> LayerWeights:
        if "l" in self.inputs:
            raise ValueError(
                "latent attention normalises between its weights, so it has no circuits"
            )
        rows = torch.cat([_read(projection, 0)[0] for projection in self.inputs.values()])
        if "h" in self.inputs:
            rows = rows.unflatten(0, (len(self.kept_heads), 3, -1)).transpose(0, 1).flatten(0, 2)
        proj_weight, _ = _read(self.output, 1)
        return LayerWeights(
            rows, proj_weight, self.heads, kv_heads=self.kv_heads, kept_heads=self.kept_heads
        )

    def updates(self, removed: Iterable[int]) -> Iterator[Update]:
        """What `install` must set to remove these heads. This changes nothing."""
        before = self.kept_heads
        kept, _, places = _native.plan_pruning(before, list(removed), self.heads, self.kv_heads, 1)
        readers = Counter(map(self._kv_head_of, kept))
        group = math.gcd(*readers.values())
        repeated = [name for name, count in readers.items() for _ in range(count // group)]

        for kinds, projection in self.inputs.items():
            old, new = (
                self._pieces(kinds, heads, self._kv_heads_of(heads)) for heads in (before, kept)
            )
            rows = [old.index(piece) for piece in new]
            weight, bias = (
                x if x is None else _chosen(x, len(old), rows) for x in _read(projection, 0)
            )
            assert weight is not None
            yield from _resized(projection, weight, bias)
            outputs = [new.index(piece) for piece in self._pieces(kinds, kept, repeated)]
            if hasattr(projection, "attnc_repeat"):
                yield projection.attnc_repeat, "places", outputs
            elif len(outputs) > len(new):
                yield projection, "attnc_repeat", _Repeat(outputs, len(weight) // len(new))

        weight = _chosen(_read(self.output, 1)[0], len(before), places, axis=1)
        yield from _resized(self.output, weight, None)
        if (sinks := getattr(self.attention, "sinks", None)) is not None:
            yield (
                self.attention,
                "sinks",
                parameter_like(sinks, _chosen(sinks, len(before), places)),
            )

        counts = dict.fromkeys(["num_heads", "num_attention_heads", "n_heads"], len(kept))
        counts |= dict.fromkeys(["split_size", "all_head_size"], weight.shape[1])
        counts |= {"num_key_value_heads": len(repeated), "num_key_value_groups": group}
        for name in counts.keys() & vars(self.attention).keys():
            yield self.attention, name, counts[name]
        if hasattr(self.attention, "qkv_proj"):
            yield self.attention, "config", _OwnHeads(self.attention.config, len(kept))
        yield self.attention, "attnc_kept_heads", kept

    def _kv_head_of(self, head: int) -> int:
        return head // (self.heads // self.kv_heads)

    def _kv_heads_of(self, heads: list[int]) -> list[int]:
        return sorted(set(map(self._kv_head_of, heads)))

    @staticmethod
    def _pieces(kinds: str, heads: list[int], kv_heads: list[int]) -> list[tuple[str, int]]:
        return [(kind, name) for kind in kinds for name in (kv_heads if kind in "kv" else heads)]


def install(updates: list[Update]) -> None:
    for owner, name, value in updates:
        setattr(owner, name, value)
        if isinstance(value, _Repeat):
            owner.register_forward_hook(value)


def own_config(model: Any) -> Any:
    """Gives the model a copy of its config, which other models may share, and returns that."""
    old, new = model.config, copy.copy(model.config)
    for module in model.modules():
        held = vars(module).get("config")
        if held is old:
            module.config = new
        elif isinstance(held, _OwnHeads):
            held.whole = new
    return new
