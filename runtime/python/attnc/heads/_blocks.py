"""Where each architecture keeps its attention weights, and how to put smaller ones there."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._arrays import refuse_booleans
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


@dataclass
class Block:
    """One layer's attention."""

    attention: Any
    """The module that calls the attention function."""
    inputs: list[Any]
    """Its projections: one for Q, K and V together, or one for each."""
    output: Any
    norm: Any
    """What normalises its input, and nothing else's. None where the norm comes after."""
    heads: int
    kv_heads: int

    @property
    def kept_heads(self) -> list[int]:
        return list(getattr(self.attention, "attnc_kept_heads", range(self.heads)))

    def weights(self) -> LayerWeights:
        inputs = [_read(projection, 0) for projection in self.inputs]
        proj_weight, proj_bias = _read(self.output, 1)
        biases = [w.new_zeros(len(w)) if bias is None else bias for w, bias in inputs]
        return LayerWeights(
            torch.cat([weight for weight, _ in inputs]),
            proj_weight,
            self.heads,
            kv_heads=self.kv_heads,
            qkv_bias=torch.cat(biases),
            proj_bias=proj_bias,
            kept_heads=self.kept_heads,
        )

    def updates(self, new: LayerWeights) -> Iterator[Update]:
        """What `install` must set for the block to have these weights. This changes nothing."""
        width, kv_width = (len(h) * new.head_dim for h in (new.kept_heads, new.kept_kv_heads))
        sizes = [width, kv_width, kv_width] if len(self.inputs) == 3 else [3 * width]
        weights, biases = new.qkv_weight.split(sizes), new.qkv_bias.split(sizes)
        for parts in zip(self.inputs, weights, biases, strict=True):
            yield from _resized(*parts)
        yield from _resized(self.output, new.proj_weight, None)

        readers = list(Counter(map(new.kv_head_of, new.kept_heads)).values())
        group = math.gcd(*readers)
        places = [place for place, count in enumerate(readers) for _ in range(count // group)]
        for projection in self.inputs[1:]:
            if hasattr(projection, "attnc_repeat"):
                yield projection.attnc_repeat, "places", places
            elif len(places) > len(readers):
                yield projection, "attnc_repeat", _Repeat(places, new.head_dim)

        counts = dict.fromkeys(["num_heads", "num_attention_heads"], len(new.kept_heads))
        counts |= {"split_size": width, "all_head_size": width, "num_key_value_groups": group}
        for name in counts.keys() & vars(self.attention).keys():
            yield self.attention, name, counts[name]
        yield self.attention, "attnc_kept_heads", new.kept_heads


def install(updates: list[Update]) -> None:
    for owner, name, value in updates:
        setattr(owner, name, value)
        if isinstance(value, _Repeat):
            owner.register_forward_hook(value)


def _gpt2(base: Any) -> Iterator[tuple[Any, ...]]:
    return ((h.attn, [h.attn.c_attn], h.attn.c_proj, h.ln_1) for h in base.h)


def _bert(base: Any) -> Iterator[tuple[Any, ...]]:
    for layer in base.encoder.layer:
        a = layer.attention.self
        yield a, [a.query, a.key, a.value], layer.attention.output.dense, None


def _llama(base: Any) -> Iterator[tuple[Any, ...]]:
    for layer in base.layers:
        a = layer.self_attn
        yield a, [a.q_proj, a.k_proj, a.v_proj], a.o_proj, layer.input_layernorm


_ARCHITECTURES = {
    "gpt2": _gpt2,
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _bert),
    **dict.fromkeys(["llama", "mistral", "qwen2"], _llama),
}


def require_supported(config: Any) -> None:
    kind = getattr(config, "model_type", None)
    if kind not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"the architecture {kind!r} is not supported; attnc.heads knows {known}")


def is_causal(config: Any) -> bool:
    return _ARCHITECTURES[config.model_type] is not _bert or bool(config.is_decoder)


def blocks_of(model: Any) -> list[Block]:
    require_supported(config := getattr(model, "config", None))
    heads = model.config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    parts = _ARCHITECTURES[model.config.model_type](model.base_model)
    return [Block(a, inputs, output, norm, heads, kv_heads) for a, inputs, output, norm in parts]


def checked_tokens(config: Any, tokens: Any, rank: int) -> Tensor:
    """With `rank` axes. A missing batch of one is added, and a needless one is dropped."""
    refuse_booleans(tokens, "the list of tokens")
    ids: Tensor = torch.atleast_2d(torch.as_tensor(tokens))
    if ids.dim() > 2 or (rank == 1 and len(ids) != 1):
        raise ValueError(f"the tokens have shape {list(ids.shape)}, which is too many sequences")
    if (unknown := ids[(ids < 0) | (ids >= config.vocab_size)]).numel() > 0:
        raise ValueError(f"token {int(unknown[0])} is not among the model's {config.vocab_size}")
    return ids[0] if rank == 1 else ids


def table_of(blocks: list[Block], rows: list[Tensor]) -> Tensor:
    """From each layer's values for its kept heads, along their first axis."""
    table = torch.full((len(blocks), blocks[0].heads, *rows[0].shape[1:]), torch.nan)
    for layer, (block, row) in enumerate(zip(blocks, rows, strict=True)):
        table[layer, block.kept_heads] = row.float()
    return table


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Without dropout or gradients. Each module's mode is restored."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
