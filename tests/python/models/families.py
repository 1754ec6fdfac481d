"""A tiny model of each family, and the calls that its attention modules get."""

import contextlib
import copy
import re
from dataclasses import dataclass
from functools import partial

import torch
import transformers as hf
from transformers.models.mpnet.modeling_mpnet import MPNetSelfAttention

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = SIZES | TOKENS | {"intermediate_size": 32}
GROUPED = DENSE | {"num_key_value_heads": 2}
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 7.0, 9.0],
    "partial_rotary_factor": 0.75,
}
LATENT = DENSE | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
IMAGES = DENSE | {"image_size": 20, "patch_size": 4}
TOWERS = {
    "text_config": DENSE | {"projection_size": 48},
    "vision_config": IMAGES | {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1},
}
STACKS = (
    TOKENS
    | {"vocab_size": 99, "d_model": 64}
    | {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}
)
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8, "num_experts": 2}
AXES = {"rope_parameters": {"mrope_section": [4, 2, 2], "mrope_interleaved": True}}
PATCHES = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
WITH_IMAGES = {
    "vision_config": PATCHES | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    "image_token_id": 1,
}
RECURRENT = (
    GROUPED
    | {"head_dim": 32, "rms_norm_eps": 0.1, "full_attention_interval": 2}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
)
GEMMA4 = (
    GROUPED
    | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "rms_norm_eps": 0.1}
    | {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 4}
)

CONFIGS = {
    "gpt2": ("gpt2", SIZES | TOKENS | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2 with cross": (
        "gpt2",
        SIZES | TOKENS | {"add_cross_attention": True, "scale_attn_weights": False},
    ),
    "bert": ("bert", DENSE),
    "bert as a decoder": ("bert", DENSE | {"is_decoder": True, "add_cross_attention": True}),
    "roberta": ("roberta", DENSE),
    "distilbert": ("distilbert", SIZES | {"hidden_dim": 32}),
    "vit": ("vit", IMAGES | {"qkv_bias": False}),
    "dinov2": ("dinov2", IMAGES),
    "clip": ("clip", TOWERS),
    "siglip": ("siglip", TOWERS),
    "mpnet": ("mpnet", DENSE | {"pad_token_id": 1}),
    "modernbert": (
        "modernbert",
        DENSE
        | {"local_attention": 9, "local_rope_theta": 50.0, "attention_bias": True}
        | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    "bart": ("bart", STACKS),
    "t5": (
        "t5",
        {"vocab_size": 99, "d_model": 64, "d_kv": 8, "d_ff": 8, "num_heads": 4, "num_layers": 2}
        | {"num_decoder_layers": 3, "decoder_start_token_id": 0}
        | {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20},
    ),
    "whisper": ("whisper", STACKS | {"num_mel_bins": 8, "max_source_positions": 20}),
    "gpt_neox": ("gpt_neox", DENSE),
    "llama": ("llama", GROUPED | {"head_dim": 24, "attention_bias": True}),
    "llama 3": (
        "llama",
        GROUPED
        | {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 0.5,
                "high_freq_factor": 2.0,
                **SHORT,
            }
        },
    ),
    "mistral": ("mistral", GROUPED | {"sliding_window": 7}),
    "mixtral": ("mixtral", GROUPED | {"sliding_window": 7, "num_local_experts": 2}),
    "granite": ("granite", GROUPED | {"attention_multiplier": 0.4}),
    "granitemoe": ("granitemoe", GROUPED | {"num_local_experts": 2, "attention_multiplier": 0.1}),
    "granite 4": (
        "granitemoehybrid",
        GROUPED
        | {"layer_types": ["mamba", "attention"], "attention_multiplier": 0.2}
        | {"num_local_experts": 2, "shared_intermediate_size": 8}
        | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    ),
    "smollm3": (
        "smollm3",
        GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    ),
    "olmo2": ("olmo2", GROUPED | {"rms_norm_eps": 0.1, "attention_bias": True}),
    "lfm2": ("lfm2", GROUPED | {"full_attn_idxs": [1], "norm_eps": 0.1, "block_multiple_of": 8}),
    "qwen2": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32, "rms_norm_eps": 0.1, "rope_parameters": YARN}),
    "qwen3_moe": (
        "qwen3_moe",
        GROUPED | EXPERTS | {"use_sliding_window": True, "sliding_window": 7},
    ),
    "qwen3_vl": ("qwen3_vl", WITH_IMAGES | {"text_config": GROUPED | AXES | {"head_dim": 16}}),
    "qwen3_vl_moe": ("qwen3_vl_moe", WITH_IMAGES | {"text_config": GROUPED | AXES | EXPERTS}),
    "qwen3_5": ("qwen3_5", WITH_IMAGES | {"text_config": RECURRENT | {"attention_bias": True}}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 8},
    ),
    "phi3": ("phi3", GROUPED | {"sliding_window": 9}),
    "phi3 with longrope": (
        "phi3",
        GROUPED | {"original_max_position_embeddings": 27, "rope_parameters": LONGROPE},
    ),
    "gemma2": (
        "gemma2",
        GROUPED
        | {
            "head_dim": 8,
            "sliding_window": 7,
            "query_pre_attn_scalar": 5,
            "attn_logit_softcapping": 2.0,
        },
    ),
    "gemma3": (
        "gemma3_text",
        GROUPED
        | {
            "head_dim": 16,
            "sliding_window": 7,
            "query_pre_attn_scalar": 9,
            "sliding_window_pattern": 2,
        }
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4", {"text_config": GEMMA4}),
    "gemma4 with values from keys": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
    ),
    "gpt_oss": (
        "gpt_oss",
        GROUPED
        | {"head_dim": 16, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 20, "attention_bias": True}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v3 without q_lora": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False},
    ),
}


def tiny_model(name, auto=hf.AutoModel, **changes):
    """Its gains, biases and sinks are random too, so that leaving one out shows."""
    kind, fields = CONFIGS[name]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **copy.deepcopy(fields | changes))
    model = auto.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.15 if parameter.dim() > 1 else 0.7)
    return model


def inputs_for(config, batch=2, length=30):
    tokens = torch.randint(3, 99, (batch, length))
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    if size:
        images = {"pixel_values": torch.randn(batch, 3, size, size)}
        return images | ({"input_ids": tokens} if hasattr(config, "text_config") else {})
    if config.model_type == "whisper":
        sound = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": sound, "decoder_input_ids": tokens}
    if config.model_type in ("bart", "t5"):
        return {"input_ids": tokens.flip(1)[:, 2:], "decoder_input_ids": tokens}
    if getattr(config, "add_cross_attention", False):
        return {"input_ids": tokens, "encoder_hidden_states": torch.randn(batch, 11, 64)}
    return {"input_ids": tokens}


@dataclass
class Call:
    part: str
    layer: int
    x: torch.Tensor
    context: torch.Tensor | None
    causal: bool
    y: torch.Tensor | None = None


def attention_calls(model, **inputs):
    """Runs the model. An attention's output is that of its last projection."""
    calls = []

    def enter(path, module, args, kwargs):
        x = args[0] if args else kwargs["hidden_states"]
        causal = kwargs.get("is_causal", getattr(module, "is_causal", False))
        part = "decoder" if causal else "encoder"
        if tower := re.match(r"(text|vision)_model", path):
            part = tower[1]
        context = None
        if re.search("cross|encoder_attn|EncDec", path):
            part, context = (
                "cross",
                kwargs.get("key_value_states", kwargs.get("encoder_hidden_states")),
            )
        calls.append(Call(part, int(re.search(r"\d+", path)[0]), x, context, causal))

    def leave(_module, _args, output):
        calls[-1].y = output

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, module in model.named_modules():
            # SigLIP pools with PyTorch's own module, and Qwen's images attend in their own way.
            if re.search(r"head\.attention|visual", path):
                continue
            if isinstance(module, MPNetSelfAttention) or hasattr(module, "is_causal"):
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(enter, path), with_kwargs=True)
                )
            if (
                re.search(
                    r"(attn|[aA]ttention)\.(c_proj|o_proj|out_proj|out_lin|o|Wo|(output\.)?dense)$",
                    path,
                )
                and "linear_attn" not in path
            ):
                hooks.enter_context(module.register_forward_hook(leave))
        model(**inputs)
    assert calls
    return calls
