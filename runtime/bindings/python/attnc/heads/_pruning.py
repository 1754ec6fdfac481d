"""Gating a model's heads for a while, and removing them for good."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._arrays import stacked
from .._scalars import integer
from ._blocks import Block, Update, install, own_config
from ._models import blocks_of, require_supported

Head = tuple[int, int]

_LOCATION = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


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
    own = {*blocks[layer].inputs.values(), blocks[layer].output}
    for other, block in enumerate(blocks):
        if other != layer and own & {*block.inputs.values(), block.output}:
            raise ValueError(f"a projection is layer {other}'s too; give each its own copy first")


@torch.inference_mode(False)  # Or the new weights could never be trained.
def prune(model: Any, heads: Iterable[Head]) -> None:
    """Shrinks the model's weights in place. Heads keep their numbers. An error changes nothing."""
    blocks = blocks_of(model)
    updates: list[Update] = []
    for layer, removed in by_layer(blocks, heads).items():
        try:
            _require_unshared(blocks, layer)
            updates += blocks[layer].updates(removed)
        except ValueError as error:
            raise ValueError(f"in layer {layer}, {error}") from None
    install(updates)
    kept = [block.kept_heads for block in blocks]
    if updates and kept != getattr(model.config, "attnc_kept_heads", None):
        own_config(model).attnc_kept_heads = kept  # So that `save_pretrained` records them.


def _removed_heads(config: Any) -> list[Head]:
    every = set(range(config.num_attention_heads))
    kept = getattr(config, "attnc_kept_heads", [sorted(every)] * config.num_hidden_layers)
    if not isinstance(kept, list) or len(kept) != config.num_hidden_layers:
        raise ValueError("the config's attnc_kept_heads must have a list for each layer")
    for layer, heads in enumerate(kept):
        if not isinstance(heads, list) or heads != [
            head for head in sorted(every) if head in heads
        ]:
            raise ValueError(
                f"the config's attnc_kept_heads is {heads!r} for layer {layer}; it must list some "
                "heads in ascending order"
            )
    return [(layer, head) for layer, heads in enumerate(kept) for head in every - set(heads)]


def load_pruned(folder: str | os.PathLike[str], **options: Any) -> Any:
    """Loads what `save_pretrained` wrote after `prune`. The options are `from_pretrained`'s."""
    import transformers  # noqa: PLC0415

    where = {name: value for name, value in options.items() if name in _LOCATION}
    config = transformers.AutoConfig.from_pretrained(folder, **where)
    require_supported(config)
    removed = _removed_heads(config)
    name = (config.architectures or [None])[0]
    if not isinstance(saved := getattr(transformers, str(name), None), type):
        raise ValueError(f"the config's architecture is {name!r}, which Transformers lacks")
    original: Any = saved

    # Transformers builds a model without memory and then fills it, so it is pruned in between.
    def build(self: Any, *arguments: Any, **keywords: Any) -> None:
        original.__init__(self, *arguments, **keywords)
        prune(self, removed)

    shrunk: Any = type(
        original.__name__, (original,), {"__init__": build, "__module__": original.__module__}
    )
    model, report = shrunk.from_pretrained(folder, **options | {"output_loading_info": True})
    if missing := report["missing_keys"]:
        raise ValueError(f"{folder}: the tensor {min(missing)!r} is missing")
    model.__class__ = original
    return (model, report) if options.get("output_loading_info") else model


def _scale(
    block: Block, row_of: Callable[[int], Any], layer: int, _module: Any, inputs: Any
) -> Any:
    if (row := row_of(layer)) is None:
        return None
    x, gates = inputs[0], row[block.kept_heads]
    return (torch.unflatten(x, -1, (len(gates), -1)) * gates[:, None].to(x)).flatten(-2)


@contextlib.contextmanager
def gated(model: Any, gates: Any) -> Iterator[None]:
    """Within it, each head's output is multiplied by its entry of the table `gates`."""
    blocks = blocks_of(model)
    table = stacked(gates)
    if list(table.shape) != (shape := [len(blocks), blocks[0].heads]):
        raise ValueError(f"gates has shape {list(table.shape)}; it must be {shape}")
    rows = dict(enumerate(table))

    # A copy of the model takes the hooks along, but shares this function, so its gates end too.
    def row_of(layer: int) -> Tensor | None:
        return rows.get(layer)

    with contextlib.ExitStack() as hooks:
        hooks.callback(rows.clear)
        for layer, block in enumerate(blocks):
            scale = partial(_scale, block, row_of, layer)
            hooks.enter_context(block.output.register_forward_pre_hook(scale))
        yield
