"""Gating a model's heads for a while, and removing them for good."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._arrays import stacked
from .._scalars import integer
from ._blocks import Block, Update, blocks_of, install

Head = tuple[int, int]


def by_layer(blocks: list[Block], heads: Iterable[Head]) -> dict[int, list[int]]:
    """Raises for a head that is out of range or repeated."""
    layers: dict[int, list[int]] = {}
    for layer, head in heads:
        listed = layers.setdefault(integer(layer, "a layer", 0, len(blocks) - 1), [])
        if integer(head, "a head", 0, blocks[0].heads - 1) in listed:
            raise ValueError(f"head {layer}.{head} is listed twice")
        listed.append(int(head))
    return layers


def _require_unshared(blocks: list[Block], layer: int) -> None:
    """Shrinking a module that two layers share would prune heads that were not listed."""
    own = {*blocks[layer].inputs, blocks[layer].output}
    for other, block in enumerate(blocks):
        if other != layer and own & {*block.inputs, block.output}:
            raise ValueError(f"a projection is layer {other}'s too; give each its own copy first")


@torch.inference_mode(False)  # Or the new weights could never be trained.
def prune(model: Any, heads: Iterable[Head]) -> None:
    """Shrinks the model's weights in place. Heads keep their numbers. An error changes nothing."""
    blocks = blocks_of(model)
    updates: list[Update] = []
    for layer, removed in by_layer(blocks, heads).items():
        try:
            _require_unshared(blocks, layer)
            updates += blocks[layer].updates(blocks[layer].weights().prune(removed))
        except ValueError as error:
            raise ValueError(f"in layer {layer}, {error}") from None
    install(updates)


def _scale(block: Block, row: Tensor, _module: Any, inputs: tuple[Tensor]) -> Tensor:
    x, gates = inputs[0], row[block.kept_heads]
    return (torch.unflatten(x, -1, (len(gates), -1)) * gates[:, None].to(x)).flatten(-2)


@contextlib.contextmanager
def gated(model: Any, gates: Any) -> Iterator[None]:
    """Within it, each head's output is multiplied by its entry of the table `gates`."""
    blocks = blocks_of(model)
    table = stacked(gates)
    if list(table.shape) != (shape := [len(blocks), blocks[0].heads]):
        raise ValueError(f"gates has shape {list(table.shape)}; it must be {shape}")
    with contextlib.ExitStack() as hooks:
        for block, row in zip(blocks, table, strict=True):
            scale = partial(_scale, block, row)
            hooks.enter_context(block.output.register_forward_pre_hook(scale))
        yield
