"""The inputs of the model types that their arguments' names do not explain."""

import torch
from torch import randn

BATCH, LENGTH = 2, 12


def tokens(*shape):
    return torch.randint(5, 15, shape or (BATCH, LENGTH))


def _ones(*shape):
    return torch.ones(BATCH, *shape, dtype=torch.long)


def _states(width, length=LENGTH):
    return randn(BATCH, length, width)


def _image(config, *frames):
    return randn(BATCH, *frames, 3, config.image_size, config.image_size)


def _text_and_image(config):
    return {"input_ids": tokens(), "pixel_values": _image(config)}


def _with_image_tokens(config, *frames):
    """BLIP-2 and its heirs replace the first tokens with the Q-Former's results."""
    text = tokens(BATCH, config.num_query_tokens * (frames or [1])[0] + LENGTH)
    text[:, :-LENGTH] = 300
    return {"input_ids": text, "pixel_values": _image(config.vision_config, *frames)}


def _series(_):
    past = {"past_values": randn(BATCH, 9), "past_observed_mask": _ones(9).float()}
    future = {"future_values": randn(BATCH, 4), "future_time_features": _states(1, 4)}
    return past | future | {"past_time_features": _states(1, 9)}


def _patches(width):
    """Each patch begins with its row and column."""
    return {"flattened_patches": torch.cat([tokens(BATCH, LENGTH, 2), _states(width)], 2)}


def _siglip2(config):
    patches = {"pixel_values": _states(3 * config.patch_size**2), "spatial_shapes": _ones(2)}
    patches["spatial_shapes"] *= torch.tensor([3, 4])
    return patches | {"pixel_attention_mask": _ones(LENGTH)}


def _grid(width, name="grid_thw"):
    return {"pixel_values": randn(32, width), name: torch.tensor([[1, 4, 4]] * 2)}


def _trajectory(config):
    moves = {"states": _states(config.state_dim), "actions": _states(config.act_dim)}
    return moves | {"returns_to_go": _states(1), "timesteps": tokens()}


def _blt_part(config):
    text = {"input_ids": tokens(), "inputs_embeds": _states(config.hidden_size)}
    return text | {"patch_ids": torch.arange(LENGTH).expand(BATCH, -1) // 4, "num_patches": 3}


def _sam3_features(config):
    images = [randn(BATCH, config.hidden_size, 4, 4)]
    text = {"text_features": _states(config.hidden_size)}
    return text | {"vision_features": images, "vision_pos_embeds": images}


def _scene(config):
    return {
        "input_ids": torch.cat(
            [torch.full((BATCH, 16), config.vlm_config.image_token_id), tokens()], 1
        ),
        "attention_mask": _ones(16 + LENGTH),
        "pixel_values": _image(config.vlm_config.vision_config, 1),
        "pixel_attention_mask": _ones(1).bool(),
    }


def _draft(config):
    """Gemma 4's assistant reads the keys and values of the model that it drafts for."""
    text = config.text_config
    layers = zip(text.layer_types, text.per_layer_config, strict=True)
    shared = {n: randn(2, BATCH, c.num_key_value_heads, 4, c.head_dim).unbind() for n, c in layers}
    return {
        "inputs_embeds": _states(2 * config.backbone_hidden_size, 4),
        "shared_kv_states": shared,
    }


# A key lists the types that its function is for. The function takes the config.
_INPUTS = {
    "audio-spectrogram-transformer": lambda c: {
        "input_values": _states(c.num_mel_bins, c.max_length)
    },
    "audioflamingo3_encoder": lambda c: {
        "input_features": _states(2 * c.max_source_positions, c.num_mel_bins),
        "input_features_mask": _ones(2 * c.max_source_positions),
    },
    "autoformer informer time_series_transformer": _series,
    "blip-2": _with_image_tokens,
    "blip_2_qformer": lambda c: {
        "query_embeds": _states(c.hidden_size),
        "encoder_hidden_states": _states(c.encoder_hidden_size, 7),
    },
    "blt_local_decoder": lambda c: _blt_part(c) | {"patch_embeds": _states(64, 3)},
    "blt_local_encoder": _blt_part,
    "bridgetower": lambda c: _text_and_image(c.vision_config),
    "bridgetower_vision_model": lambda c: {"image": _image(c)},
    "bros": lambda _: {"input_ids": tokens(), "bbox": torch.rand(BATCH, LENGTH, 4)},
    "clap": lambda _: {"input_ids": tokens(), "input_features": randn(BATCH, 1, 48, 64)},
    "clap_audio_model": lambda _: {"input_features": randn(BATCH, 1, 48, 64)},
    "decision_transformer": _trajectory,
    "deepseek_ocr2_encoder": lambda c: {"inputs_embeds": _states(c.hidden_size), "num_patches": 6},
    "depth_pro": lambda _: {"pixel_values": randn(BATCH, 3, 224, 224)},
    "dia": lambda _: {"input_ids": tokens(), "decoder_input_ids": tokens(BATCH, 7, 9)},
    "dia_decoder": lambda c: {
        "input_ids": tokens(BATCH, LENGTH, 9),
        "encoder_hidden_states": _states(c.cross_hidden_size, 7),
    },
    "fastspeech2_conformer_hifigan speecht5_hifigan": lambda c: {
        "spectrogram": _states(c.model_in_dim)
    },
    "flava_multimodal_model": lambda c: {"hidden_states": _states(c.hidden_size)},
    "fun_asr_nano_encoder": lambda _: {
        "input_features": _states(560),
        "input_features_mask": _ones(LENGTH),
    },
    "gemma3n_audio": lambda c: {
        "audio_mel": _states(c.input_feat_size, 48),
        "audio_mel_mask": _ones(48) == 0,
    },
    "gemma4_assistant gemma4_unified_assistant": _draft,
    "gemma4_vision": lambda c: {
        "pixel_values": _states(3 * c.patch_size**2, 36),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).expand(BATCH, -1, -1),
    },
    "granite_speech5_ctc granite_speech5_encoder": lambda _: {"input_features": _states(320, 48)},
    "granite_speech_encoder granite_speech_plus_encoder": lambda c: {
        "hidden_states": _states(c.input_dim)
    },
    "idefics": lambda c: {
        "input_ids": tokens(),
        "pixel_values": _image(c.vision_config, 1),
        "image_attention_mask": _ones(LENGTH, 1),
    },
    "idefics2_perceiver": lambda c: {
        "context": _states(c.hidden_size),
        "attention_mask": _ones(LENGTH),
    },
    "inkling2_vision": lambda c: (
        _grid(3 * c.patch_size**2, "image_grid_thw") | {"pixel_values": randn(32, 40, 40, 3)}
    ),
    "inkling_audio": lambda c: {"audio_input_ids": tokens(BATCH, LENGTH, c.n_mel_bins)},
    "instructblip": lambda c: _with_image_tokens(c) | {"qformer_input_ids": tokens()},
    "instructblipvideo": lambda c: _with_image_tokens(c, 2) | {"qformer_input_ids": tokens()},
    "kosmos-2": lambda c: {
        "input_ids": tokens(),
        "image_embeds": _states(c.text_config.embed_dim, 2),
        "image_embeds_position_mask": torch.arange(LENGTH).expand(BATCH, -1) // 2 == 3,
    },
    "kosmos_2_5_vision_model": lambda c: _patches(c.patch_embed_hidden_size),
    "kyutai_speech_to_text": lambda c: {"input_ids": tokens(BATCH, LENGTH, c.num_codebooks + 1)},
    "liquid_codec liquid_codec_encoder": lambda _: {"input_features": _states(48, 1923)},
    "lxmert": lambda c: {
        "input_ids": tokens(),
        "visual_feats": _states(c.visual_feat_dim, 7),
        "visual_pos": _states(c.visual_pos_dim, 7),
    },
    "mimi": lambda _: {"input_values": randn(BATCH, 1, 4 * 1920)},
    "minicpm_ocr_vision minicpmv4_6_vision minicpmv4_7_vision": lambda c: {
        "pixel_values": randn(1, 3, c.patch_size, 32 * c.patch_size),
        "target_sizes": 4 * _ones(2),
    },
    "mllama_vision_model": lambda c: {
        "pixel_values": _image(c, 1, 4),
        "aspect_ratio_ids": _ones(1),
        "aspect_ratio_mask": _ones(1, 4),
    },
    "molmo2_vision molmo3_vision": lambda _: {"pixel_values": _states(588, 729)},
    "moshi_depth": lambda c: {
        "input_ids": tokens(BATCH, 6),
        "last_hidden_state": _states(c.input_size, 6),
    },
    "muse_glimmer_vision muse_spark_vision": lambda _: _grid(1176),
    "muse_spark_audio": lambda _: {"input_values": randn(BATCH, 4 * 1920)},
    "musicgen musicgen_melody": lambda _: {
        "input_ids": tokens(),
        "decoder_input_ids": tokens(BATCH, 7),
    },
    "nemotron3_5_transcribe_audio nemotron3_diarization": lambda _: {
        "input_features": _states(128, 48)
    },
    "oneformer": lambda c: {
        "pixel_values": randn(BATCH, 3, 64, 64),
        "task_inputs": tokens(BATCH, c.task_seq_len),
    },
    "paddleocr_vl_vision": lambda _: _grid(1) | {"pixel_values": randn(1, 32, 3, 14, 14)},
    "patchtsmixer patchtst": lambda c: {"past_values": _states(1, c.context_length)},
    "perceiver": lambda c: {"inputs": _states(c.d_model)},
    "phi4_multimodal_audio": lambda c: {"hidden_states": _states(c.input_size, 96), "mask": None},
    "pi0": lambda c: _scene(c) | {"state": randn(BATCH, c.max_state_dim)},
    "pi05": _scene,
    "pix2struct": lambda c: (
        _patches(c.vision_config.patch_embed_hidden_size) | {"decoder_input_ids": tokens(BATCH, 7)}
    ),
    "pix2struct_vision_model": lambda c: _patches(c.patch_embed_hidden_size),
    "qwen2_5_omni_audio_encoder qwen3_omni_moe_audio_encoder": lambda c: {
        "input_features": randn(c.num_mel_bins, 80),
        "feature_lens": torch.tensor([48, 32]),
    },
    "qwen2_5_omni_talker qwen3_omni_moe_talker_code_predictor voxtral_realtime_encoder": lambda c: {
        "inputs_embeds": _states(c.hidden_size)
    },
    "qwen3_asr_encoder": lambda c: {
        "input_features": _states(2 * c.n_window, c.num_mel_bins),
        "input_features_mask": _ones(2 * c.n_window),
    },
    "rag": lambda _: {
        "context_input_ids": tokens(10, LENGTH),
        "context_attention_mask": torch.ones(10, LENGTH, dtype=torch.long),
        "doc_scores": randn(BATCH, 5),
        "input_ids": tokens(),
        "decoder_input_ids": tokens(BATCH, 7),
    },
    "sam3_detr_decoder sam3_lite_text_detr_decoder": lambda c: {
        name: _states(c.hidden_size)
        for name in ("vision_features", "text_features", "vision_pos_encoding")
    },
    "sam3_detr_encoder sam3_lite_text_detr_encoder": _sam3_features,
    "sam3_tracker": lambda _: {"pixel_values": randn(BATCH, 3, 56, 56)},
    "seggpt": lambda c: {
        name: randn(BATCH, 3, c.image_size[0] // 2, c.image_size[1])
        for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "siglip2": lambda c: _siglip2(c.vision_config) | {"input_ids": tokens()},
    "siglip2_vision_model": _siglip2,
    "speech-encoder-decoder": lambda _: {
        "inputs": randn(BATCH, 4000),
        "decoder_input_ids": tokens(BATCH, 7),
    },
    "t5gemma2_decoder": lambda c: {
        "input_ids": tokens(),
        "encoder_hidden_states": _states(c.hidden_size, 7),
    },
    "timesfm": lambda _: {
        "past_values": randn(BATCH, 128),
        "past_values_padding": 0 * _ones(128),
        "freq": _ones(1),
    },
    "timesfm2_5": lambda _: {"past_values": randn(BATCH, 128)},
    "udop": lambda _: {
        "input_ids": tokens(),
        "bbox": torch.rand(BATCH, LENGTH, 4),
        "decoder_input_ids": tokens(BATCH, 7),
    },
    "unlimited_ocr_vision_encoder": lambda c: {"patch_embeds": randn(BATCH, c.hidden_size, 4, 4)},
    "video_llama_3_vision": lambda c: _grid(3 * c.patch_size**2) | {"merge_sizes": _ones()},
    "vilt": _text_and_image,
    "vitmatte": lambda _: {"pixel_values": randn(BATCH, 4, 64, 64)},
    "vitpose": lambda _: {"pixel_values": randn(BATCH, 3, 256, 192)},
    "voxtral_realtime": lambda c: {
        "input_ids": tokens(),
        "input_features": _states(8 * LENGTH, c.audio_config.num_mel_bins),
    },
    "voxtral_realtime_text": lambda c: {
        "inputs_embeds": _states(c.hidden_size),
        "t_cond": _states(c.hidden_size, 1),
    },
}

INPUTS = {kind: make for kinds, make in _INPUTS.items() for kind in kinds.split()}
