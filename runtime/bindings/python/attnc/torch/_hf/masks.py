"""Which of Transformers' two conventions a model's masks follow.

In the "eager" convention a mask is added to the scores, and without one every key is visible.
In the "sdpa" convention a mask is boolean, and a causal layer without one is plainly causal.
The second spares the dense mask, but only a model that was written for it may be given it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import eager_mask, sdpa_mask

from .._ops.composite import causal_mask
from .classes import has_own_attention, model_classes, same_package, untraced

# These models declare that they support "sdpa", but with its masks they differ from "eager".
_ONLY_EAGER = frozenset(
    [
        *("blt", "blt_global_transformer", "blt_local_decoder", "blt_local_encoder"),
        *("aimv2_text_model", "t5gemma2", "t5gemma2_decoder", "videoprism_text_model"),
    ]
)

# These layers see every key, though their `is_causal` is true or missing.
_NEVER_CAUSAL = frozenset(
    ["LightGlueAttention", "MllamaTextCrossAttention", "Phi4MultimodalVisionAttention"]
)


def _allows_no_mask(model_class: Any) -> bool:
    """Gemma 2 and gpt-oss lack the first flag only because PyTorch has no soft cap or sinks."""
    return bool(
        model_class._supports_sdpa
        or (model_class._supports_flash_attn and model_class._supports_attention_backend)
    )


@functools.cache
def _follows_sdpa(cls: type) -> bool:
    """Decides for a config's class, or for the class of a layer that keeps no config."""
    if getattr(cls, "model_type", None) in _ONLY_EAGER:
        return False
    models = model_classes()
    for base in cls.__mro__:
        if base in (PreTrainedConfig, torch.nn.Module):
            break
        users = {model for model in models if getattr(model, "config_class", None) is base}
        family = {model for model in models if same_package(model, base)}
        # Another package's wrapper inherits no flags, and says nothing about the layers in it.
        if deciding := (users & family) or users or family:
            return all(map(_allows_no_mask, deciding)) and not any(
                map(has_own_attention, users | deciding)
            )
    # Nothing is known about the model. A layer that is used alone behaves as it does with "sdpa".
    return True


forget_conventions = _follows_sdpa.cache_clear


@untraced
def follows_sdpa(cls: type) -> bool:
    return _follows_sdpa(cls)


def _drops_queries(config: Any) -> bool:
    """Gemma 4 runs the layers that share keys only on the queries of `logits_to_keep`."""
    return bool(getattr(config, "num_kv_shared_layers", 0))


def _forbid_misread_skips(config: Any, options: dict[str, Any]) -> None:
    """Makes `sdpa_mask` build the mask where a Gemma's layers would misread the lack of one."""
    queries, keys = options.get("q_length", 1), options.get("kv_length", 1)
    # These layers call themselves bidirectional, whatever mask the model asks for.
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") and queries > 1:
        options["allow_is_causal_skip"] = False
    if _drops_queries(config) and queries > 1:
        # Gemma 4's assistant runs causal layers under a bidirectional mask.
        options["allow_is_bidirectional_skip"] = False
        if keys > queries:  # Nothing else tells a cache's empty end from queries that were dropped.
            options["allow_is_causal_skip"] = False


def make_mask(*arguments: Any, **options: Any) -> Any:
    """The function that Transformers' `create_causal_mask` and its like call."""
    config = options.get("config")
    if config is not None and not follows_sdpa(type(config)):
        return eager_mask(*arguments, **options)
    _forbid_misread_skips(config, options)
    return sdpa_mask(*arguments, **options)


def _is_causal(layer: torch.nn.Module, config: Any) -> bool:
    if not getattr(layer, "is_causal", True) or type(layer).__name__ in _NEVER_CAUSAL:
        return False
    return follows_sdpa(type(config if isinstance(config, PreTrainedConfig) else layer))


def implied_mask(
    layer: torch.nn.Module, query: Tensor, key: Tensor, is_causal: bool | None
) -> tuple[Tensor | None, bool]:
    """Returns the mask and the causality that a call without a mask stands for."""
    if query.shape[2] <= 1:  # A single query sees its whole cache.
        return None, False
    config = getattr(layer, "config", None)
    if is_causal is None:
        is_causal = _is_causal(layer, config)
    if is_causal and query.shape[2] < key.shape[2] and _drops_queries(config):
        return causal_mask(query, key, key.shape[2] - query.shape[2]), False
    return None, bool(is_causal)


def first_position(
    layer: torch.nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool | None
) -> int | Tensor:
    """The `q_offset` that says where the queries are among the keys, for a spec's `q`.

    A static cache has room after the last query. There a causal layer's mask shows the place, since
    a query that is not padding sees its own key and no later one.
    """
    rows, keys = query.shape[2], key.shape[2]
    if is_causal is None:
        is_causal = getattr(layer, "is_causal", True) and type(layer).__name__ not in _NEVER_CAUSAL
    if not is_causal or rows >= keys:
        return 0
    if mask is None:
        return keys - rows
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    ahead = torch.arange(keys, device=mask.device) - torch.arange(rows, device=mask.device)[:, None]
    return (ahead * visible).amax().clamp(0, keys - rows).expand(key.shape[0])
