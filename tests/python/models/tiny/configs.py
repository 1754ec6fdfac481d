"""Shrinks the default config of any Transformers model type, by the names of its fields."""

import copy
import functools
import inspect
import re

import transformers as hf

from .fields import FIELDS

WIDTH, HEADS, VOCABULARY, WINDOW = 64, 4, 320, 5
LAYERS = r"(\w+_)?(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|layers"
NEEDED = r"^(head_dim|num_key_value_heads|vocab_size|moe_intermediate_size|(n|num)_\w*experts\w*)$"

# The first pattern that matches a field's name gives the field's value.
SIZES = {
    r"num_kv_shared_layers|num_nextn_predict_layers|\w*mtp\w*": None,
    r"(num|n)_dense_layers|first_k_dense_replace": 1,
    LAYERS: 2,
    r"\w*vocab_size\w*": VOCABULARY,
    r"index_(n_|num_)?(kv_)?heads": None,
    r"(\w+_)?(num_|n_)?(attention_|key_value_|kv_|query_|attn_)?heads?(_kv)?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels": WIDTH // HEADS,
    r"(\w+_)?(intermediate|ffn|mlp|ff|feed_forward)_(hidden_)?(size|dim)\w*|d_ff|d_inner|dff": 32,
    r"(\w+_)?(hidden|embed|embedding|projection|proj|model)_(size|dim)s?\w*": WIDTH,
    r"d_model|n_embd|d_embed|dim|emb_dim|output_dim|lru_width": WIDTH,
    r"\w+_lora_rank": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group": 1,
    r"sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"attention_window|index_topk": 4,
    r"local_attention": 2 * WINDOW,
    r"(mamba_)?(d_state|state_size|chunk_size)": 8,
    r"(mamba_)?n_groups|n_shared_experts": 1,
    r"mamba_d_head": 2 * WIDTH // HEADS,
    r"num_queries|codebook_size": 16,
    r"max_position_embeddings": 512,
}


def _size_of(name):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def _is_count(value):
    return type(value) is int and value > 0


def _layers_to_keep(lists):
    """One layer of each kind, and at least two."""
    kinds = [repr(kind) for kind in zip(*lists, strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    return kept if len(kept) > 1 else [0, len(kinds) - 1]


def _shallower(values):
    """Shortens the lists that have an entry for each layer."""
    names = ("num_hidden_layers", "num_layers", "n_layer")
    depth = next((name for name in names if _is_count(values.get(name))), None)
    if depth is None or values[depth] <= 4:
        return {}
    lists = {n: v for n, v in values.items() if isinstance(v, list) and len(v) == values[depth]}
    if not lists:
        return {}
    kept = _layers_to_keep(lists.values())
    return {name: [each[n] for n in kept] for name, each in lists.items()} | {depth: len(kept)}


def _narrower(values):
    changes = {}
    for name, value in values.items():
        size = _size_of(name)
        if size and _is_count(value) and value > size:
            changes[name] = size
        elif re.search(r"token_(id|index)$|_idx$", name) and _is_count(value) and value >= 300:
            changes[name] = 300 + value % 20
    if "num_key_value_heads" in changes and "num_attention_heads" in changes:
        grouped = values["num_key_value_heads"] < values["num_attention_heads"]
        changes["num_key_value_heads"] = HEADS // 2 if grouped else HEADS
    return changes


def _smaller_images(values):
    size, patch = values.get("image_size"), values.get("patch_size")
    if _is_count(size) and _is_count(patch) and "depths" not in values:
        return {"image_size": min(size, 4 * patch)}
    return {"image_size": min(size, 64)} if _is_count(size) and "window_size" not in values else {}


def _fields(config):
    names = inspect.signature(type(config).__init__).parameters
    return {name: value for name, value in vars(config).items() if name in names}


def _chosen(config):
    """Returns the fields that a parent has set. The others are derived again after shrinking."""
    try:
        defaults = _fields(type(config)())
    except Exception:
        defaults = {}
    values = {n: v for n, v in _fields(config).items() if not isinstance(v, hf.PreTrainedConfig)}
    return {name: value for name, value in values.items() if value != defaults.get(name)}


def _same_heads(values, changes):
    """Rotary sections and the like add up to the head's size, so that size stays."""
    heads = values.get("num_attention_heads")
    changes = {n: v for n, v in changes.items() if not re.search("head_dim|rotary", n)}
    if _is_count(heads) and "hidden_size" in changes and not values.get("head_dim"):
        width = values["hidden_size"] // heads * min(heads, HEADS)
        changes |= {n: width for n in changes if values[n] == values["hidden_size"]}
    return changes


def _same_width(_values, changes):
    return {n: v for n, v in changes.items() if re.fullmatch(f"{LAYERS}|.*(vocab|token).*", n)}


def _filled(values, changes):
    """Some configs leave sizes as None that their models need."""
    unset = [name for name, value in values.items() if value is None]
    return changes | {name: _size_of(name) for name in unset if re.search(NEEDED, name)}


def _shrunk(config, adjust, asked):
    """`asked` has the fields that the parent's entry in FIELDS gives this part."""
    special = FIELDS.get(config.model_type, {}) | asked
    values = _fields(config)
    changes = adjust(values, _narrower(values) | _smaller_images(values)) | _shallower(values)
    for name, value in values.items():
        if name == "backbone_config" and value is not None and name not in special:
            changes[name] = value  # Its parent depends on its stages and their widths.
        elif isinstance(value, hf.PreTrainedConfig):
            changes[name] = _shrunk(value, adjust, special.pop(name, {}))
        elif name in ("depths", "layer_depths") and isinstance(value, list | tuple):
            changes[name] = [min(depth, 2) for depth in value]
    special.pop("model_type", None)
    return type(config)(**copy.deepcopy(_chosen(config) | changes | special))


def tiny_configs(kind):
    """Returns functions that each try to make a config, the smallest first."""

    def attempt(adjust):
        parts = {n: v for n, v in FIELDS.get(kind, {}).items() if _names_a_type(v)}
        return _shrunk(hf.CONFIG_MAPPING[kind](**copy.deepcopy(parts)), adjust, {})

    adjustments = (lambda _, changes: changes, _filled, _same_heads, _same_width)
    return [functools.partial(attempt, adjust) for adjust in adjustments]


def _names_a_type(part):
    return isinstance(part, dict) and "model_type" in part
