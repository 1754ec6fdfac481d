"""Continuous batching, as in `generate_batch`: the requests of a step are one ragged batch."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

ARGUMENTS = ("read_index", "write_index", "logits_indices", "logits_processor_args")
"""It passes these down to every layer, for the cache and the head."""


def admit(names: Collection[str]) -> None:
    """Transformers has a fixed list of the implementations that may batch, so it is not asked."""
    choose = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(choose)
    def switch_to_cb_friendly_attn(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation not in names:
            choose(self, model, *arguments, **options)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn


def is_batched(extras: dict[str, Any]) -> bool:
    return extras.get("write_index") is not None


def _window(layer: Any) -> list[int] | None:
    """The cache goes by the config, and not every model passes its window to attention."""
    size = getattr(layer.config, "sliding_window", None)
    kinds = getattr(layer.config, "layer_types", None)
    slides = kinds is None or kinds[layer.layer_idx] == "sliding_attention"
    return [size - 1, 0] if slides and size is not None else None


def ragged_mask(options: dict[str, Any], query: Tensor, key: Tensor) -> Tensor:
    """The mask that `ragged_options` stand for."""
    q_starts, kv_starts = options["q_starts"].long(), options["kv_starts"].long()
    rows, keys = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    request = (torch.searchsorted(q_starts, rows, right=True) - 1).clamp(max=len(q_starts) - 2)
    last = rows - q_starts[request + 1] + kv_starts[request + 1]
    first = kv_starts[request]
    if options["window"] is not None:
        first = first.maximum(last - options["window"][0])
    return keys.ge(first[:, None]) & keys.le(last[:, None])


def ragged_options(layer: torch.nn.Module, extras: dict[str, Any]) -> dict[str, Any]:
    """The options that stand for the mask, which Transformers does not build."""
    return {
        "causal": True,
        "q_offset": None,
        "q_starts": extras["cu_seq_lens_q"],
        "kv_starts": extras["cu_seq_lens_k"],
        "window": _window(layer),
    }
