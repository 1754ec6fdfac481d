"""What becomes of each keyword argument that a model passes to its attention function."""

import functools
import warnings
from typing import Any

import torch

from . import batching
from .classes import eager_attention_takes, untraced

_UNDERSTOOD = ("indices", "output_attentions", "position_bias", "s_aux", "sinks", "softcap")

_HARMLESS = (
    # The mask says the same. These are for FlashAttention, which takes no mask.
    *("sliding_window", "position_ids", "cache_position", "seq_idx", "deterministic"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    # Models pass their own options down to every layer.
    *("use_cache", "return_dict", "logits_to_keep", "labels", "num_items_in_batch"),
    *("input_ids", "output_hidden_states", "output_router_logits"),
    *batching.ARGUMENTS,
)

# These change the result, though the eager function does not take them.
_UNSUPPORTED = ("head_mask", "cache", "block_indices", "block_table")

CHANGE_ATTENTION = frozenset(_UNDERSTOOD + _UNSUPPORTED)
_ACCEPTED = frozenset(_UNDERSTOOD + _HARMLESS)


@functools.cache
def _judge(layer_class: type, name: str) -> bool:
    """Returns whether the argument may be ignored. The cache makes the warning come once."""
    if name in _UNSUPPORTED or eager_attention_takes(layer_class, name):
        return False
    warnings.warn(
        f"attnc ignores the argument {name!r} that {layer_class.__name__} passes to it, "
        "as the model's eager attention does not take it either",
        stacklevel=2,
    )
    return True


@untraced
def _may_ignore(layer_class: type, name: str) -> bool:
    return _judge(layer_class, name)


def refusal(layer: torch.nn.Module, what: str) -> NotImplementedError:
    kind = getattr(getattr(layer, "config", None), "model_type", None)
    model = type(layer).__name__ + (f" (model type {kind!r})" if kind else "")
    return NotImplementedError(
        f"attnc does not support {what} of {model}; use attn_implementation='eager'"
    )


def check_arguments(layer: torch.nn.Module, arguments: dict[str, Any]) -> None:
    """Refuses or warns about each argument that is neither understood nor harmless."""
    for name, value in arguments.items():
        if name not in _ACCEPTED and value is not None and not _may_ignore(type(layer), name):
            raise refusal(layer, f"the {name!r} argument")
