#include "runtime/model/families.h"

#include <array>
#include <type_traits>

namespace attnc::model {
namespace {

constexpr std::string_view kAlways = Module::kAlways;

Names projections(const std::array<std::string, 4>& names, std::string_view inputs_bias,
                  std::string_view out_bias) {
  return {{names[0], inputs_bias},
          {names[1], inputs_bias},
          {names[2], inputs_bias},
          {names[3], out_bias}};
}

Names usual(std::string_view inputs_bias, std::string_view out_bias) {
  return projections({"q_proj", "k_proj", "v_proj", "o_proj"}, inputs_bias, out_bias);
}

template <class Value>
Names with(Names names, Value Names::* member, const std::type_identity_t<Value>& value) {
  names.*member = value;
  return names;
}

std::vector<Part> decoder(const Names& names) {
  return {{"decoder", "layers.{}.self_attn.", names}};
}

/// BART's layout, which Whisper has too.
std::vector<Part> encoder_and_decoder(const Names& names) {
  const auto in_decoder = [&](std::string_view name, std::string_view scope) {
    return Part{name, scope, names, "", "", "decoder_layers", "decoder_attention_heads"};
  };
  return {{"encoder", "encoder.layers.{}.self_attn.", names, "", "", "encoder_layers",
           "encoder_attention_heads"},
          in_decoder("decoder", "decoder.layers.{}.self_attn."),
          in_decoder("cross", "decoder.layers.{}.encoder_attn.")};
}

std::vector<Family> make_families() {
  const auto conv1d = [](const std::string& q) {
    return with(projections({q, "c_attn", "c_attn", "c_proj"}, kAlways, kAlways),
                &Names::transposed, true);
  };
  const Names bert =
      projections({"self.query", "self.key", "self.value", "output.dense"}, kAlways, kAlways);
  const Names vit = projections(
      {"attention.query", "attention.key", "attention.value", "output.dense"}, "qkv_bias", kAlways);
  const Names whisper = {
      {"q_proj", kAlways}, {"k_proj"}, {"v_proj", kAlways}, {"out_proj", kAlways}};
  const Names bart = projections({"q_proj", "k_proj", "v_proj", "out_proj"}, kAlways, kAlways);
  const auto tower = [&](std::string_view part, std::string_view scope) {
    return std::vector<Part>{{part, scope, bart}, {part, "encoder.layers.{}.self_attn.", bart}};
  };
  const std::string_view text = "text_model.encoder.layers.{}.self_attn.";
  const std::string_view vision = "vision_model.encoder.layers.{}.self_attn.";
  const auto relative = [](std::string_view bias, const std::string& owner) {
    return with(projections({"q", "k", "v", "o"}, bias, bias), &Names::buckets,
                owner.empty() ? "" : owner + ".relative_attention_bias.weight");
  };
  const std::string packed = "query_key_value";
  const Names neox =
      with(projections({packed, packed, packed, "dense"}, "attention_bias", "attention_bias"),
           &Names::by_head, true);
  const Names llama = usual("attention_bias", "attention_bias");
  const Names normalised =
      with(with(llama, &Names::q_norm, "q_norm.weight"), &Names::k_norm, "k_norm.weight");
  const Names gated = with(with(normalised, &Names::gate, normalised.q), &Names::by_head, true);
  const Names lfm2 = {.q = {"q_proj"},
                      .k = {"k_proj"},
                      .v = {"v_proj"},
                      .out = {"out_proj"},
                      .q_norm = "q_layernorm.weight",
                      .k_norm = "k_layernorm.weight"};
  const Names latent = {.q = {"q_proj"},
                        .out = {"o_proj", "attention_bias"},
                        .q_down = {"q_a_proj", "attention_bias"},
                        .q_up = {"q_b_proj"},
                        .kv_down = {"kv_a_proj_with_mqa", "attention_bias"},
                        .kv_up = {"kv_b_proj"},
                        .q_down_norm = "q_a_layernorm.weight",
                        .kv_down_norm = "kv_a_layernorm.weight"};

  // clang-format off
  const std::string vit_defaults = R"({"hidden_size": 768, "num_hidden_layers": 12,
      "num_attention_heads": 12, "head_dim": null, "qkv_bias": true})";
  const auto qwen3_5 = [&](std::string_view type, const std::string& sizes) {
    return Family{
        .types = {type},
        .parts = decoder(gated),
        .defaults = sizes + R"("num_attention_heads": 16, "head_dim": 256, "attention_bias": false,
            "attn_output_gate": true, "rms_norm_eps": 1e-6, "layer_types": null,
            "full_attention_interval": 4, "rope_theta": 1e4, "partial_rotary_factor": 0.25,
            "max_position_embeddings": 32768})",
        .fixed = {"attn_output_gate"},
        .partial_rotary = true,
        .position_axes = true,
        .gain_offset = 1,
        .is_hybrid = true,
        .has_head_tools = false};
  };
  return {
      {.types = {"gpt2"},
       .parts = {{"decoder", "h.{}.attn.", conv1d("c_attn")},
                 {"cross", "h.{}.crossattention.", conv1d("q_attn"), "add_cross_attention"}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
           "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
           "add_cross_attention": false})",
       .synonyms = {{"n_embd", "hidden_size"}, {"n_layer", "num_hidden_layers"},
                    {"n_head", "num_attention_heads"}},
       .input_norm = "ln_1"},

      {.types = {"bert", "roberta", "xlm-roberta"},
       .parts = {{"encoder", "encoder.layer.{}.attention.", bert, "", "is_decoder"},
                 {"decoder", "encoder.layer.{}.attention.", bert, "is_decoder"},
                 {"cross", "encoder.layer.{}.crossattention.", bert, "add_cross_attention"}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
           "is_decoder": false, "add_cross_attention": false})",
       .input_norm = ""},

      {.types = {"distilbert"},
       .parts = {{"encoder", "transformer.layer.{}.attention.",
                  projections({"q_lin", "k_lin", "v_lin", "out_lin"}, kAlways, kAlways)}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12})",
       .synonyms = {{"dim", "hidden_size"}, {"n_layers", "num_hidden_layers"},
                    {"n_heads", "num_attention_heads"}},
       .input_norm = ""},

      {.types = {"mpnet"},
       .parts = {{"encoder", "encoder.layer.{}.attention.attn.", relative(kAlways, "encoder")}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
           "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128})",
       .fixed = {"relative_attention_num_buckets", "relative_attention_max_distance"},
       .has_head_tools = false},

      {.types = {"modernbert"},
       .parts = {{"encoder", "layers.{}.attn.",
                  projections({"Wqkv", "Wqkv", "Wqkv", "Wo"}, "attention_bias", "attention_bias")}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 22, "num_attention_heads": 12,
           "attention_bias": false, "local_attention": 128, "global_attn_every_n_layers": 3,
           "layer_types": null, "rope_theta": 1.6e5, "rope_local_base_freq": 1e4,
           "max_position_embeddings": 8192})",
       .synonyms = {{"global_rope_theta", "rope_theta"},
                    {"local_rope_theta", "rope_local_base_freq"}},
       .fixed = {"rope_theta", "rope_local_base_freq", "rope_scaling",
                 "original_max_position_embeddings"},
       .unread = {"position_embedding_type"},
       .has_head_tools = false},

      {.types = {"dinov2"},
       .parts = {{"encoder", "encoder.layer.{}.attention.", vit},
                 {"encoder", "encoder.layer.{}.attention.", usual("qkv_bias", kAlways)}},
       .defaults = vit_defaults,
       .has_head_tools = false},

      {.types = {"clip_text_model"},
       .parts = tower("decoder", text),
       .defaults = R"({"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 8})",
       .has_head_tools = false},

      {.types = {"siglip_text_model"},
       .parts = tower("encoder", text),
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12})",
       .has_head_tools = false},

      {.types = {"clip_vision_model", "siglip_vision_model"},
       .parts = tower("encoder", vision),
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12})",
       .has_head_tools = false},

      {.types = {"vit"},
       .parts = {{"encoder", "encoder.layer.{}.attention.", vit},
                 {"encoder", "layers.{}.attention.", usual("qkv_bias", kAlways)}},
       .defaults = vit_defaults,
       .has_head_tools = false},

      {.types = {"whisper"},
       .parts = encoder_and_decoder(whisper),
       .defaults = R"({"hidden_size": 384, "encoder_layers": 4, "encoder_attention_heads": 6,
           "decoder_layers": 4, "decoder_attention_heads": 6})",
       .synonyms = {{"d_model", "hidden_size"}},
       .has_head_tools = false},

      {.types = {"bart"},
       .parts = encoder_and_decoder(bart),
       .defaults = R"({"hidden_size": 1024, "encoder_layers": 12, "encoder_attention_heads": 16,
           "decoder_layers": 12, "decoder_attention_heads": 16})",
       .synonyms = {{"d_model", "hidden_size"}, {"num_attention_heads", "encoder_attention_heads"}},
       .has_head_tools = false},

      {.types = {"t5"},
       .parts = {{"encoder", "encoder.block.{}.layer.0.SelfAttention.",
                  relative("", "encoder.block.0.layer.0.SelfAttention")},
                 {"decoder", "decoder.block.{}.layer.0.SelfAttention.",
                  relative("", "decoder.block.0.layer.0.SelfAttention"), "", "",
                  "num_decoder_layers"},
                 {"cross", "decoder.block.{}.layer.1.EncDecAttention.", relative("", ""), "", "",
                  "num_decoder_layers"}},
       .defaults = R"({"hidden_size": 512, "num_hidden_layers": 6, "num_decoder_layers": null,
           "num_attention_heads": 8, "head_dim": 64, "attention_multiplier": 1,
           "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128})",
       .synonyms = {{"d_model", "hidden_size"}, {"num_layers", "num_hidden_layers"},
                    {"num_heads", "num_attention_heads"}, {"d_kv", "head_dim"}},
       .fixed = {"attention_multiplier"},
       .has_head_tools = false},

      {.types = {"gpt_neox"},
       .parts = {{"decoder", "layers.{}.attention.", neox}},
       .defaults = R"({"hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64,
           "attention_bias": true, "rope_theta": 1e4, "partial_rotary_factor": 0.25,
           "max_position_embeddings": 2048})",
       .synonyms = {{"rotary_emb_base", "rope_theta"}, {"rotary_pct", "partial_rotary_factor"}},
       .fixed = {"rope_theta", "partial_rotary_factor"},
       .partial_rotary = true},

      {{"llama"}, decoder(llama),
       R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": null, "head_dim": null, "attention_bias": false,
           "rope_theta": 1e4, "max_position_embeddings": 2048})"},

      {{"mistral"}, decoder(usual("", "")),
       R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 8, "head_dim": null, "sliding_window": 4096,
           "layer_types": null, "rope_theta": 1e4, "max_position_embeddings": 131072})"},

      {{"mixtral"}, decoder(usual("", "")),
       R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 8, "head_dim": null, "sliding_window": null, "rope_theta": 1e6,
           "max_position_embeddings": 131072})"},

      {.types = {"granite", "granitemoe"},
       .parts = decoder(llama),
       .defaults = R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": null, "head_dim": null, "attention_bias": false,
           "attention_multiplier": 1, "rope_theta": 1e4, "max_position_embeddings": 2048})",
       .has_head_tools = false},

      {.types = {"granitemoehybrid"},
       .parts = decoder(llama),
       .defaults = R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": null, "head_dim": null, "attention_bias": false,
           "attention_multiplier": 1, "layer_types": null, "position_embedding_type": "nope",
           "rope_theta": 1e4, "max_position_embeddings": 2048})",
       .synonyms = {{"layers_block_type", "layer_types"}},
       .is_hybrid = true,
       .has_head_tools = false},

      {.types = {"smollm3"},
       .parts = decoder(llama),
       .defaults = R"({"hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
           "num_key_value_heads": 4, "head_dim": null, "attention_bias": false,
           "use_sliding_window": false, "sliding_window": null, "layer_types": null,
           "no_rope_layers": null, "no_rope_layer_interval": 4, "rope_theta": 2e6,
           "max_position_embeddings": 32768})",
       .unread = {"max_window_layers"}},

      {.types = {"olmo2"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": null, "head_dim": null, "attention_bias": false,
           "rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 2048})",
       .norm_across_heads = true,
       .has_head_tools = false},

      {.types = {"lfm2"},
       .parts = decoder(lfm2),
       .defaults = R"({"hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 8, "head_dim": null, "rms_norm_eps": 1e-5, "layer_types": null,
           "full_attn_idxs": true, "rope_theta": 1e6, "max_position_embeddings": 128000})",
       .synonyms = {{"norm_eps", "rms_norm_eps"}},
       .unread = {"rms_norm_eps"},
       .is_hybrid = true,
       .has_head_tools = false},

      {{"qwen2"}, decoder(usual(kAlways, "")),
       R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 32, "head_dim": null, "use_sliding_window": false,
           "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
           "rope_theta": 1e4, "max_position_embeddings": 32768})"},

      {{"qwen3"}, decoder(normalised),
       R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 32, "head_dim": 128, "attention_bias": false,
           "rms_norm_eps": 1e-6, "use_sliding_window": false, "sliding_window": 4096,
           "max_window_layers": 28, "layer_types": null, "rope_theta": 1e4,
           "max_position_embeddings": 32768})"},

      {.types = {"qwen3_moe"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32,
           "num_key_value_heads": 4, "head_dim": null, "attention_bias": false,
           "rms_norm_eps": 1e-6, "use_sliding_window": false, "sliding_window": 4096,
           "rope_theta": 1e4, "max_position_embeddings": 32768})",
       .unread = {"max_window_layers"}},

      {.types = {"qwen3_vl_text"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": 32, "head_dim": 128, "attention_bias": false,
           "rms_norm_eps": 1e-6, "rope_theta": 5e5, "max_position_embeddings": 128000})",
       .position_axes = true,
       .has_head_tools = false},

      {.types = {"qwen3_vl_moe_text"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16,
           "num_key_value_heads": 16, "head_dim": null, "attention_bias": false,
           "rms_norm_eps": 1e-6, "rope_theta": 5e5, "max_position_embeddings": 128000})",
       .position_axes = true,
       .has_head_tools = false},

      qwen3_5("qwen3_5_text",
              R"({"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4,)"),
      qwen3_5("qwen3_5_moe_text",
              R"({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,)"),

      {.types = {"phi3"},
       .parts = decoder(projections({"qkv_proj", "qkv_proj", "qkv_proj", "o_proj"}, "", "")),
       .defaults = R"({"hidden_size": 3072, "num_hidden_layers": 32, "num_attention_heads": 32,
           "num_key_value_heads": null, "head_dim": null, "sliding_window": null,
           "rope_theta": 1e4, "max_position_embeddings": 4096,
           "original_max_position_embeddings": 4096})",
       .synonyms = {{"su", "longrope"}, {"yarn", "longrope"}},
       .partial_rotary = true,
       .publisher = "microsoft",
       .own_code = {"configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM",
                    "modeling_phi3.Phi3ForSequenceClassification",
                    "modeling_phi3.Phi3ForTokenClassification"}},

      {.types = {"gemma2"},
       .parts = decoder(llama),
       .defaults = R"({"hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8,
           "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
           "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "sliding_window": 4096,
           "sliding_window_pattern": 2, "layer_types": null, "rope_theta": 1e4,
           "max_position_embeddings": 8192})",
       .fixed = {"sliding_window_pattern"},
       .gain_offset = 1},

      {.types = {"gemma3_text"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8,
           "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
           "rms_norm_eps": 1e-6, "query_pre_attn_scalar": 256, "sliding_window": 4096,
           "sliding_window_pattern": 6, "layer_types": null, "rope_theta": 1e6,
           "rope_local_base_freq": 1e4, "max_position_embeddings": 131072})",
       .fixed = {"original_max_position_embeddings"},
       .gain_offset = 1},

      {.types = {"gemma4_text"},
       .parts = decoder(normalised),
       .defaults = R"({"hidden_size": 2304, "num_hidden_layers": 30, "num_attention_heads": 8,
           "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
           "num_global_key_value_heads": null, "per_layer_config": true, "attention_bias": false,
           "attention_multiplier": 1, "attention_k_eq_v": false, "num_kv_shared_layers": 0,
           "use_bidirectional_attention": null, "rms_norm_eps": 1e-6, "sliding_window": 512,
           "sliding_window_pattern": 6, "layer_types": null, "rope_theta": 1e6,
           "rope_local_base_freq": 1e4, "max_position_embeddings": 131072})",
       .fixed = {"attention_multiplier", "sliding_window_pattern", "rope_theta",
                 "rope_local_base_freq", "rope_scaling", "partial_rotary_factor",
                 "original_max_position_embeddings"},
       .default_rope = R"({"sliding_attention": {},
           "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}})",
       .normalises_values = true,
       .last_is_full = true,
       .has_head_tools = false},

      {.types = {"gpt_oss"},
       .parts = decoder(with(llama, &Names::sinks, "sinks")),
       .defaults = R"({"hidden_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
           "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
           "sliding_window": 128, "sliding_window_pattern": 2, "layer_types": null,
           "rope_theta": 1.5e5, "max_position_embeddings": 131072})",
       .fixed = {"sliding_window_pattern"},
       .default_rope = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
           "original_max_position_embeddings": 4096})"},

      {.types = {"deepseek_v3"},
       .parts = decoder(latent),
       .defaults = R"({"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
           "num_key_value_heads": null, "attention_bias": false, "q_lora_rank": 1536,
           "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
           "v_head_dim": 128, "head_dim": null, "qk_head_dim": null, "rope_interleave": true,
           "rope_theta": 1e4, "max_position_embeddings": 4096})",
       .publisher = "deepseek-ai",
       .own_code = {"configuration_deepseek.DeepseekV3Config", "modeling_deepseek.DeepseekV3Model",
                    "modeling_deepseek.DeepseekV3ForCausalLM"}},
  };
  // clang-format on
}

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> kAll = make_families();
  return kAll;
}

const Family& lone_layers() {
  const auto part = [](const std::string& qkv, const std::string& out, bool transposed) {
    const Names names = {
        .out = {out, Module::kIfStored}, .transposed = transposed, .qkv = {qkv, Module::kIfStored}};
    return Part{.name = "decoder", .names = names, .heads = "heads"};
  };
  static const Family kBoth = {
      .parts = {part("qkv", "proj", false), part("c_attn", "c_proj", true)}};
  return kBoth;
}

const std::map<std::string, std::vector<Tower>>& wrappers() {
  static const std::map<std::string, std::vector<Tower>> kAll = {
      {"clip",
       {{"clip_text_model", true, "text_config", "text", "text_config_dict"},
        {"clip_vision_model", true, "vision_config", "vision", "vision_config_dict"}}},
      {"siglip",
       {{"siglip_text_model", true, "text_config", "text"},
        {"siglip_vision_model", true, "vision_config", "vision"}}},
      {"gemma3", {{"gemma3_text", true}}},
      {"gemma4", {{"gemma4_text", true}}},
      {"llava", {{"llama"}}},
      {"llava_next", {{"llama"}}},
      {"llava_onevision", {{"qwen2"}}},
      {"mistral3", {{"mistral"}}},
      {"qwen3_5", {{"qwen3_5_text", true}}},
      {"qwen3_5_moe", {{"qwen3_5_moe_text", true}}},
      {"qwen3_vl", {{"qwen3_vl_text", true}}},
      {"qwen3_vl_moe", {{"qwen3_vl_moe_text", true}}}};
  return kAll;
}

const std::vector<std::string>& roots() {
  static const std::vector<std::string> kAll = {"model.",
                                                "",
                                                "transformer.",
                                                "bert.",
                                                "roberta.",
                                                "distilbert.",
                                                "mpnet.",
                                                "vit.",
                                                "dinov2.",
                                                "gpt_neox.",
                                                "language_model.model.",
                                                "model.language_model.",
                                                "language_model."};
  return kAll;
}

// Older checkpoints hold a causal mask and the frequencies, which Transformers does not read
// either. BERT keeps the normalisation after its residual sum beside its attention. T5's first
// layer holds the buckets of all, and older checkpoints have unread ones for cross-attention.
const std::vector<std::string>& spare_tensors() {
  static const std::vector<std::string> kAll = {"bias", "masked_bias", "rotary_emb.inv_freq",
                                                "output.LayerNorm", "relative_attention_bias"};
  return kAll;
}

}  // namespace attnc::model
