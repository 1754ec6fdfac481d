"""Finding a model's attention by the runtime's list of families, and what the tools share."""

import contextlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arrays import refuse_booleans
from ._blocks import Block

_FAMILIES = _native.text_families()


def require_supported(config: Any) -> None:
    kind = getattr(config, "model_type", None)
    if kind not in _FAMILIES:
        known = ", ".join(_FAMILIES)
        raise ValueError(f"the architecture {kind!r} is not supported; attnc.heads knows {known}")


def is_causal(config: Any) -> bool:
    family = _FAMILIES[config.model_type]
    return bool(family.part == "decoder" or getattr(config, family.unless, False))


def _input_paths(family: Any, config: Any) -> dict[str, str]:
    """By the kinds of `Block.inputs`."""
    if family.kv_up:
        return {"q": family.q_up if config.q_lora_rank else family.q, "l": family.kv_up}
    if family.by_head:
        return {"h": family.q}
    return {"".join(kinds): path for path, kinds in groupby("qkv", vars(family).__getitem__)}


def blocks_of(model: Any) -> list[Block]:
    require_supported(getattr(model, "config", None))
    config, family = model.config, _FAMILIES[model.config.model_type]
    layers, _, scope = family.scope.partition(".{}.")
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)

    def block(layer: Any) -> Block:
        find = layer.get_submodule
        attention = find((scope + family.q).rpartition(".")[0])
        inputs = {kinds: find(scope + path) for kinds, path in _input_paths(family, config).items()}
        norm = find(family.input_norm) if family.input_norm else None
        return Block(
            attention, inputs, find(scope + family.out), norm, heads, kv_heads, family.gain_offset
        )

    return [block(layer) for layer in model.base_model.get_submodule(layers)]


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
