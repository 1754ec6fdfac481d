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
  const std::string packed = "query_key_value";
  const Names neox =
      with(projections({packed, packed, packed, "dense"}, "attention_bias", "attention_bias"),
           &Names::by_head, true);
  const Names llama = usual("attention_bias", "attention_bias");
  const Names normalised =
      with(with(llama, &Names::q_norm, "q_norm.weight"), &Names::k_norm, "k_norm.weight");
  const Names latent = {.q = {"q_proj"},
                        .out = {"o_proj", "attention_bias"},
                        .q_down = {"q_a_proj", "attention_bias"},
                        .q_up = {"q_b_proj"},
                        .kv_down = {"kv_a_proj_with_mqa", "attention_bias"},
                        .kv_up = {"kv_b_proj"},
                        .q_down_norm = "q_a_layernorm.weight",
                        .kv_down_norm = "kv_a_layernorm.weight"};

  // clang-format off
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

      {.types = {"vit"},
       .parts = {{"encoder", "encoder.layer.{}.attention.", vit},
                 {"encoder", "layers.{}.attention.", usual("qkv_bias", kAlways)}},
       .defaults = R"({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
           "head_dim": null, "qkv_bias": true})",
       .reads_tokens = false},

      {.types = {"whisper"},
       .parts = {{"encoder", "encoder.layers.{}.self_attn.", whisper, "", "",
                  "encoder_layers", "encoder_attention_heads"},
                 {"decoder", "decoder.layers.{}.self_attn.", whisper, "", "",
                  "decoder_layers", "decoder_attention_heads"},
                 {"cross", "decoder.layers.{}.encoder_attn.", whisper, "", "",
                  "decoder_layers", "decoder_attention_heads"}},
       .defaults = R"({"hidden_size": 384, "encoder_layers": 4, "encoder_attention_heads": 6,
           "decoder_layers": 4, "decoder_attention_heads": 6})",
       .synonyms = {{"d_model", "hidden_size"}},
       .reads_tokens = false},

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

const std::map<std::string, Wrapper>& wrappers() {
  static const std::map<std::string, Wrapper> kAll = {{"gemma3", {"gemma3_text", true}},
                                                      {"llava", {"llama"}},
                                                      {"llava_next", {"llama"}},
                                                      {"llava_onevision", {"qwen2"}},
                                                      {"mistral3", {"mistral"}}};
  return kAll;
}

const std::vector<std::string>& roots() {
  static const std::vector<std::string> kAll = {"model.",
                                                "",
                                                "transformer.",
                                                "bert.",
                                                "roberta.",
                                                "distilbert.",
                                                "vit.",
                                                "gpt_neox.",
                                                "language_model.model.",
                                                "model.language_model.",
                                                "language_model."};
  return kAll;
}

// Older checkpoints hold a causal mask and the frequencies, which Transformers does not read
// either. BERT keeps the normalisation after its residual sum beside its attention.
const std::vector<std::string>& spare_tensors() {
  static const std::vector<std::string> kAll = {"bias", "masked_bias", "rotary_emb.inv_freq",
                                                "output.LayerNorm"};
  return kAll;
}

}  // namespace attnc::model
