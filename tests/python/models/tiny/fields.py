"""The fields of the model types that the general rules do not fit, alone or as parts of others.

A dictionary in place of a part's config holds fields of that part.
"""


def _rotary(**fields):
    return {"rope_type": "default", "rope_theta": 1e4, **fields}


def _stages(*numbers):
    return {"out_features": [f"stage{number}" for number in numbers], "out_indices": None}


_LOCAL_AND_FULL = ["sliding_attention", "full_attention"]
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _LOCAL_AND_FULL * 2,
}
_ONLY_SHARED_KEYS = _SHARED_KEYS | {
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32] * 4}
_SWIN = {"embed_dim": 32, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
_FOUR_STAGES = {"num_hidden_layers": 4} | _stages(1, 2, 3, 4)
_AUTOENCODER = {"base_channels": 32, "num_res_blocks": 1, "num_embeddings": 16}
_SAM = {"image_size": 64, "window_size": 2, "global_attn_indexes": [1]}

# A key lists the types that its fields are for.
_FIELDS = {
    "align": {"projection_dim": 80},
    "align_vision_model efficientnet": {
        "width_coefficient": 0.25,
        "depth_coefficient": 0.25,
        "hidden_dim": 320,
        "image_size": 64,
    },
    "apertus1p5": {"image_token_offset": 280, "audio_token_offset": 296},
    "apertus1p5_vision_tokenizer chameleon_vqgan emu3_vqgan": _AUTOENCODER,
    "autoformer": {
        "prediction_length": 4,
        "context_length": 8,
        "lags_sequence": [1],
        "num_time_features": 1,
        "label_length": 4,
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blip-2 instructblip": {"image_token_index": 300},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 2},
    "blt_local_decoder blt_local_encoder": {"hidden_size_global": 64},
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "chmv2": {
        "backbone_config": _FOUR_STAGES
        | {"return_class_token": True, "reshape_hidden_states": True}
    },
    "clap_audio_model": {
        "hidden_size": 64,
        "patch_embeds_hidden_size": 8,
        "num_attention_heads": [1] * 4,
    },
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _rotary(mrope_section=[3, 3, 2])}
    },
    "conditional_detr dab-detr detr table-transformer": {"backbone_config": _RESNET | _stages(4)},
    "d_fine deimv2 pp_doclayout_v3 pp_doclayout_v4 rt_detr rt_detr_v2": {
        "decoder_in_channels": [64] * 3
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 64]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "deformable_detr": {"backbone_config": _RESNET | _stages(2, 3, 4)},
    "depth_pro": {"patch_size": 56, "intermediate_hook_ids": [1, 0], "image_size": 224},
    "diffusion_gemma_text": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": [*_LOCAL_AND_FULL, "full_attention"]},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_kv_lora_rank": 16,
        "swa_q_lora_rank": 16,
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "esm": {"vocab_size": 320, "pad_token_id": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 32, "activation_sparsity_pattern": None},
    "gemma4_assistant": {"text_config": _ONLY_SHARED_KEYS | {"model_type": "gemma4_text"}},
    "gemma4_audio": {"subsampling_conv_channels": [80, 32]},
    "gemma4_text gemma4_unified_text": _SHARED_KEYS,
    "gemma4_unified_assistant": {"text_config": _SHARED_KEYS | {"num_kv_shared_layers": 4}},
    "glm4v_moe_text": {
        "rope_parameters": _rotary(mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
    },
    "glm4v_text glm_image_text": {"rope_parameters": _rotary(mrope_section=[2, 3, 3])},
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "grounding-dino mm-grounding-dino": {"backbone_config": _SWIN | _stages(2, 3, 4)},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _rotary(mrope_section=[2, 2, 2, 2])},
    "informer time_series_transformer": {
        "prediction_length": 4,
        "context_length": 8,
        "lags_sequence": [1],
        "num_time_features": 1,
    },
    "instructblipvideo": {"video_token_index": 300},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": _AUTOENCODER | {"num_patches": 4},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1]}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_compression": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 32}
    | {"projector_output_dim": 32, "vision_output_dim": 32},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "mamba2": {"head_dim": 32},
    "mask2former oneformer": {"backbone_config": _SWIN | _stages(1, 2, 3, 4)}
    | dict.fromkeys(["feature_size", "mask_feature_size", "conv_dim", "mask_dim"], 64),
    "mimi mimi_decoder pocket_tts_audio_tokenizer_decoder": {
        "upsample_groups": 64,
        "codebook_dim": 64,
        "vector_quantization_hidden_dimension": 64,
    },
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [64] * 4},
    "musicgen musicgen_melody": {
        "text_encoder": {"model_type": "t5"},
        "audio_encoder": {"model_type": "encodec"},
        "decoder": {"model_type": "musicgen_decoder"},
    },
    "musicgen_decoder musicgen_melody_decoder": {"num_codebooks": 1},
    "perceiver": {"num_latents": 8, "d_latents": 64, "num_self_attends_per_block": 2},
    "phi4_multimodal_audio": dict.fromkeys(
        ["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 64
    )
    | {"num_blocks": 2},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "pp_doclayout_v2": {
        "decoder_in_channels": [64] * 3,
        "class_thresholds": [0.5] * 2,
        "class_order": [0, 1],
    },
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 5},
    "sam sam_hq": {"prompt_encoder_config": {"image_size": 64, "image_embedding_size": 4}},
    "sam2": {"prompt_encoder_config": {"image_size": 64}},
    "sam2_hiera_det_model": {"image_size": [64, 64]},
    "sam2_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam3_tracker": {"prompt_encoder_config": {"image_size": 56}},
    "sam3_vision_model": {
        "backbone_config": {
            "image_size": 56,
            "window_size": 2,
            "global_attn_indexes": [1],
            "intermediate_size": 32,
        },
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
    },
    "sam_hq_mask_decoder": {"vit_dim": 64},
    "sam_vision_model sam_hq_vision_model": _SAM | {"output_channels": 64, "num_pos_feats": 32},
    "sapiens2": {"num_key_value_heads_per_layer": [4, 4]},
    "seggpt": {"image_size": [64, 32], "merge_index": 0, "intermediate_hidden_state_indices": [1]},
    "step3p5": {"sliding_window": 5},
    "t5gemma2_decoder t5gemma2_text": {"dropout_rate": 0.0},
    "tipsv2_dpt": {"backbone_config": _FOUR_STAGES},
    "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_decoder "
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "vitmatte": {
        "fusion_hidden_sizes": [32] * 4,
        "convstream_hidden_sizes": [16] * 3,
        "backbone_config": {"num_channels": 4} | _stages(2),
    },
    "vitpose": {"backbone_config": _stages(2)},
    "wavtokenizer wavtokenizer_encoder": {"codebook_dim": 64},
    "whisper": {"max_source_positions": 24},
    "xclip_vision_model": {"num_frames": 2},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_heads": 2, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zoedepth": {
        "backbone_config": _FOUR_STAGES | {"reshape_hidden_states": False},
        "bottleneck_features": 64,
        "neck_hidden_sizes": [16] * 4,
    },
}

FIELDS = {kind: fields for kinds, fields in _FIELDS.items() for kind in kinds.split()}
