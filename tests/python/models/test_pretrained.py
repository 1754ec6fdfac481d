"""Layers that are read from a model's folder, against the model's own attention."""

import copy
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import attnc
from families import CONFIGS, GEMMA4, TOWERS, YARN, attention_calls, inputs_for, tiny_model
from support import BUILD, ROOT, cli, error, run

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def layer_for(folder, call):
    return attnc.Layer.from_pretrained(folder, layer=call.layer, part=call.part)


def token_by_token(layer, call, capacity=None):
    if call.part == "cross":
        options = {"context": layer.project_context(call.context)}
    else:
        options = {"cache": layer.cache(len(call.x), capacity or call.x.shape[1])}
    return torch.cat([layer(token, **options) for token in call.x.split(1, 1)], 1)


def check_every_layer(model, folder, **sizes):
    for call in attention_calls(model, **inputs_for(model.config, **sizes)):
        layer = layer_for(folder, call)
        assert error(layer(call.x, context=call.context), call.y) < 1e-4, (call.part, call.layer)
        if call.causal or call.part == "cross":
            assert error(token_by_token(layer, call), call.y) < 1e-4, (call.part, call.layer)


def saved(name, folder, **options):
    model = tiny_model(name)
    model.save_pretrained(folder, **options)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_matches_its_own_attention(name, tmp_path):
    check_every_layer(saved(name, tmp_path, max_shard_size="30KB"), tmp_path, length=25)


@pytest.mark.parametrize(
    "name",
    [
        SMOL,
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
        "facebook/dinov2-small",
        "google-t5/t5-small",
    ],
)
def test_every_layer_of_a_real_model(download, name):
    folder = download(name)
    torch.manual_seed(0)
    model = hf.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    check_every_layer(model, folder, batch=1, length=20)


def test_a_name_on_the_hub(download, tmp_path, monkeypatch):
    folder, x = download(SMOL), torch.randn(3, 576)
    monkeypatch.chdir(tmp_path)
    by_name = attnc.Layer.from_pretrained(SMOL, 2, revision="main")
    assert torch.equal(by_name(x), attnc.Layer.from_pretrained(folder, 2)(x))
    saved("llama", tmp_path / SMOL)
    assert attnc.Layer.from_pretrained(SMOL, 0).d_model == 64
    with pytest.raises(ValueError, match="revision is given"):
        attnc.Layer.from_pretrained(SMOL, 0, revision="main")


def test_a_name_that_cannot_be_downloaded(monkeypatch):
    def offline(*_args, **_options):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(ValueError, match=r"'a/b' is not a folder, .* downloaded: no network"):
        attnc.Layer.from_pretrained("a/b", 0)
    with pytest.raises(ValueError, match="this is not a folder"):
        attnc.Layer.from_pretrained(Path("a/b"), 0)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="install huggingface_hub"):
        attnc.Layer.from_pretrained("a/b", 0)


@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (64, 256), (8, 32), (13, 100)])
def test_every_distance_is_in_the_bucket_that_t5_gives_it(buckets, reach, tmp_path):
    sizes = {"relative_attention_num_buckets": buckets, "relative_attention_max_distance": reach}
    model = tiny_model("t5", **sizes, num_layers=1, num_decoder_layers=1)
    model.save_pretrained(tmp_path)
    check_every_layer(model, tmp_path, batch=1, length=reach + 20)
    call = attention_calls(model, **inputs_for(model.config))[0]
    assert error(pickle.loads(pickle.dumps(layer_for(tmp_path, call)))(call.x), call.y) < 1e-4


def test_dinov2_under_the_names_of_its_modules(tmp_path):
    check_every_layer(saved("dinov2", tmp_path, save_original_format=False), tmp_path)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_tower_that_is_saved_alone(name, tmp_path):
    model = tiny_model(name)
    for call in attention_calls(model, **inputs_for(model.config)):
        getattr(model, f"{call.part}_model").save_pretrained(tmp_path)
        assert error(attnc.Layer.from_pretrained(tmp_path, call.layer)(call.x), call.y) < 1e-4


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "granite 4"])
def test_a_hybrid_model_has_only_its_softmax_layers(name, tmp_path):
    saved(name, tmp_path)
    with pytest.raises(ValueError, match="layer 0 has no softmax attention"):
        output_of(tmp_path, 0)


def test_generate_skips_the_layers_that_do_not_attend(tmp_path):
    saved("lfm2", tmp_path)
    cli("generate", "--model", tmp_path, "--target", "avx2", "-o", tmp_path / "out")
    assert (tmp_path / "out" / "liblfm2.a").exists()


@pytest.mark.parametrize("name", ["gemma4", "gemma4 with values from keys"])
@pytest.mark.parametrize("step", [1, 30])
def test_the_last_layers_of_gemma_4_borrow_the_caches_of_earlier_ones(name, step, tmp_path):
    types = ["sliding_attention", "full_attention"] * 2
    fields = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": types}
    model = tiny_model(name, **({"text_config": GEMMA4 | fields} if name == "gemma4" else fields))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    unused = {key.replace(".0.", ".2."): x.clone() for key, x in tensors.items() if "k_" in key}
    save_file(unused | tensors, tmp_path / "model.safetensors")

    calls = attention_calls(model, **inputs_for(model.config))
    layers = [pickle.loads(pickle.dumps(layer_for(tmp_path, call))) for call in calls]
    caches = [layers[0].cache(2, 6 + step), layers[1].cache(2, 30)] * 2
    for part in torch.arange(30).split(step):
        for call, layer, cache in zip(calls, layers, caches, strict=True):
            assert error(layer(call.x[:, part], cache=cache), call.y[:, part]) < 1e-4


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("modernbert", {"position_embedding_type": "sans_pos", "global_rope_theta": 1.6e5}),
        ("smollm3", {"max_window_layers": 28}),
        ("lfm2", {}),
        ("qwen3_moe", {"max_window_layers": 48}),
        ("qwen3_5_moe", {"attn_output_gate": True}),
        ("gemma4 with values from keys", {"use_bidirectional_attention": "vision"}),
        ("t5", {}),
        ("clip", {"text_config": {"hidden_size": 8}, "text_config_dict": TOWERS["text_config"]}),
    ],
)
def test_a_config_that_leaves_transformers_to_derive_the_rest(name, published, tmp_path):
    model = saved(name, tmp_path)
    kind, fields = CONFIGS[name]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | fields | published))
    check_every_layer(model, tmp_path)


def test_longrope_never_mixes_its_factors_in_a_cache(tmp_path):
    model = saved("phi3 with longrope", tmp_path)
    tokens, layer = torch.randint(99, (1, 32)), attnc.Layer.from_pretrained(tmp_path, 0)
    short, long = (attention_calls(model, input_ids=tokens[:, :n])[0] for n in (27, 32))
    assert error(layer(long.x), long.y) < 1e-4
    cache = layer.cache(1, 32)

    def run(begin, end, **options):
        return layer(long.x[:, begin:end], cache=cache, **options)

    assert error(torch.cat([run(0, 25), run(25, 27)], 1), short.y) < 1e-4
    with pytest.raises(ValueError, match="takes LongRoPE's long factors"):
        run(27, 28)
    cache.truncate(0, 0)
    assert error(torch.cat([run(0, 28), run(28, 32)], 1), long.y) < 1e-4
    cache.truncate(0, 20)
    cache = pickle.loads(pickle.dumps(cache))
    with pytest.raises(ValueError, match="takes LongRoPE's short factors"):
        run(20, 21)
    assert error(run(20, 30), long.y[:, 20:30]) < 1e-4
    with pytest.raises(ValueError, match="takes LongRoPE's short factors"):
        run(30, 31, positions=[3])


def test_longrope_follows_a_sequence_that_is_reordered_or_forked(tmp_path):
    saved("phi3 with longrope", tmp_path)
    layer, x = attnc.Layer.from_pretrained(tmp_path, 0), torch.randn(2, 2, 64)
    late = layer(x[1:], positions=[40, 41])[:, 1:]
    cache = layer.cache(2, 4)
    layer(x[:, :1], cache=cache, positions=[[0], [40]])
    cache.reorder([1, 0])
    assert error(layer(x[[1, 0], 1:], cache=cache, positions=[[41], [1]])[:1], late) < 1e-5
    pages = attnc.PagedCache(pages=4, page_size=4, kv_heads=2, head_dim=16)
    parent = pages.create()
    layer(x[1:, :1], cache=pages, sequences=[parent], positions=[40])
    options = {"cache": pages, "sequences": [pages.fork(parent)]}
    with pytest.raises(ValueError, match="takes LongRoPE's short factors"):
        layer(x[1:, 1:], **options)
    assert error(layer(x[1:, 1:], **options, positions=[41]), late) < 1e-5


@pytest.mark.parametrize("name", ["llama", "phi3 with longrope", "deepseek_v3"])
def test_explicit_positions(name, tmp_path):
    model = saved(name, tmp_path)
    positions = torch.randint(20, 200, (2, 9))
    inputs = inputs_for(model.config, length=9) | {"attention_mask": torch.ones(2, 9)}
    call = attention_calls(model, **inputs, position_ids=positions)[1]
    assert error(layer_for(tmp_path, call)(call.x, positions=positions), call.y) < 1e-4


def test_a_cache_as_large_as_the_window_serves_any_length(tmp_path):
    model = saved("mistral", tmp_path)
    call = attention_calls(model, **inputs_for(model.config))[0]
    assert error(token_by_token(layer_for(tmp_path, call), call, capacity=7), call.y) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek_v3", "whisper"])
def test_16_bit_weights_are_read_and_pickled_exactly(name, dtype, tmp_path):
    tiny_model(name).to(dtype).save_pretrained(tmp_path)
    exact = hf.AutoModel.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    call = attention_calls(exact, **inputs_for(exact.config))[-1]
    layer = layer_for(tmp_path, call)
    y = layer(call.x, context=call.context)
    assert error(y, call.y) < 1e-4
    assert torch.equal(pickle.loads(pickle.dumps(layer))(call.x, context=call.context), y)


def output_of(folder, layer=1):
    return attnc.Layer.from_pretrained(folder, layer)(
        np.sin(np.arange(20 * 64, dtype="float32")).reshape(20, 64)
    )


def test_a_config_as_people_save_it(tmp_path):
    saved("qwen3", tmp_path)
    expected = output_of(tmp_path)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    older = config | {
        "rope_parameters": None,
        "rope_theta": 100,
        "layer_types": None,
        "attention_bias": None,
    }
    older["rope_scaling"] = {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 16,
        "beta_fast": None,
    }
    for text in (
        "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n"),
        json.dumps(older),
        json.dumps(
            {"model_type": "llava", "text_config": config, "vision_config": {"alibi": True}}
        ),
        json.dumps(config | {"quantization_config": {"modules": ["mlp"]}, "use_mrope": False}),
    ):
        path.write_bytes(text.encode())
        assert np.array_equal(output_of(tmp_path), expected)


def test_gemma_3_as_it_was_first_published(tmp_path):
    saved("gemma3", tmp_path)
    expected = [output_of(tmp_path, layer) for layer in (0, 1)]
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {f"language_model.model.{name}": x for name, x in tensors.items()}
    renamed["vision_tower.encoder.layers.0.self_attn.q_proj.weight"] = torch.ones(
        2, dtype=torch.int8
    )
    save_file(renamed, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": CONFIGS["gemma3"][1]})
    )
    assert np.array_equal([output_of(tmp_path, layer) for layer in (0, 1)], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, 'config.json: model_type is "falcon"'),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ({"rope_parameters": {"mrope_section": [2, 3]}}, "mrope_section is"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters says otherwise"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"clip_qkv": 8}, "clip_qkv is 8"),
        ({"is_causal": False}, "is_causal is false"),
        ({"num_attention_heads": "4"}, 'num_attention_heads is "4"'),
        ({"num_hidden_layers": 1}, "the layers are 0 to 0"),
        ({"num_key_value_heads": 4}, r"model.safetensors: '.*k_proj.weight' has shape \[48, 64\]"),
        ({"attention_bias": False}, "the tensor 'layers.1.self_attn.k_proj.bias'"),
        ({"attnc_kept_heads": [[0], [2, 1]]}, "ascending"),
        ({"auto_map": {"AutoModel": "modeling_llama.LlamaModel"}}, "auto_map gives AutoModel code"),
        ({"auto_map": {"AutoModel": "modeling_phi3.Phi3ForCausalLM"}}, "auto_map gives"),
        ({"attn_implementation": "someone/kernel"}, "attn_implementation is"),
        ({"quantization_config": {"quant_method": "bitnet"}}, 'quant_method is "bitnet"'),
        ({"quantization_config": {"load_in_8bit": True}}, "load_in_8bit is true"),
        ({"configuration_files": ["config.4.0.json"]}, "configuration_files is"),
        ({"transformers_weights": "../model.safetensors"}, "inside the folder"),
        ({"transformers_weights": "adapter_model.bin"}, "must name a safetensors file"),
        ({"transformers_weights": "gone.safetensors"}, "gone.safetensors: there is no such file"),
        ({"dtype": "float8_e4m3fn"}, "dtype is"),
        ({"text_config": {"model_type": "llama"}}, "text_config is"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention is"),
        ({"x": json.loads("[" * 40 + "]" * 40)}, "nests deeper than 32"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(changes, message, tmp_path):
    saved("llama", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        output_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bert", {"is_causal": True}, "is_causal is true"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "num_buckets is 64"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling is"),
        ("modernbert", {"sliding_window": 3}, "sliding_window is 3"),
        ("qwen3_5_moe", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("gemma4 with values from keys", {"use_bidirectional_attention": "all"}, '"all"'),
        ("gemma4 with values from keys", {"per_layer_config": {"01": {"skip": ["mlp"]}}}, "skip"),
        (
            "gemma2",
            {"model_type": "paligemma", "text_config": {"model_type": "gemma2"}},
            "paligemma",
        ),
        ("gemma2", {"sliding_window_pattern": 1}, "sliding_window_pattern is 1"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "an entry for each type of layer"),
        ("gemma3", {"original_max_position_embeddings": 8}, "original_max_position_embeddings"),
        ("gpt_neox", {"rope_parameters": None, "rope_theta": 100}, "rope_theta is 100"),
        (
            "gemma3",
            {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 8}},
            "must have a rope_type",
        ),
        ("gemma3", {"model_type": "gemma3"}, "text_config is null"),
        ("llama", {"model_type": "gemma3", "text_config": {"model_type": "llama"}}, '"llama"'),
        ("llama", {"model_type": "llava", "text_config": {}, "is_causal": False}, "is_causal"),
        (
            "llama",
            {
                "model_type": "llava",
                "text_config": {"quantization_config": {"quant_method": "hqq"}},
            },
            "hqq",
        ),
        ("phi3", {"auto_map": {"AutoModel": "me/it--modeling_phi3.Phi3ForCausalLM"}}, "auto_map"),
    ],
)
def test_a_setting_that_its_family_would_read_otherwise_is_refused(
    name, changes, message, tmp_path
):
    saved(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        output_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {"pooler_num_attention_heads": 12, "is_causal": False}),
        ("deepseek_v3", {"rope_interleave": None}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": None}}),
        (
            "gpt_neox",
            {"rope_parameters": None, "rotary_emb_base": 100, "rope_theta": 100, "rotary_pct": 0.5},
        ),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_an_edited_config_means_what_it_does_in_transformers(name, changes, tmp_path):
    saved(name, tmp_path)
    edit_config(tmp_path, **changes)
    check_every_layer(hf.AutoModel.from_pretrained(tmp_path, attn_implementation="eager"), tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("q_proj.weight", torch.ones(96, 64, dtype=torch.int8), "q_proj.weight' has type I8"),
        ("q_proj.weight_scale", torch.ones(1), "weight_scale', which attnc would not use"),
        ("o_proj.bias", None, "there is no tensor 'layers.1.self_attn.o_proj.bias'"),
    ],
)
def test_only_the_layers_own_tensors_matter(name, value, message, tmp_path):
    saved("llama", tmp_path)
    expected = output_of(tmp_path, 0)
    tensors = load_file(tmp_path / "model.safetensors") | {f"layers.1.self_attn.{name}": value}
    save_file(
        {key: x for key, x in tensors.items() if x is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=message):
        output_of(tmp_path)
    assert np.array_equal(output_of(tmp_path, 0), expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "phi3",
            {
                "auto_map": {
                    "AutoConfig": "configuration_phi3.Phi3Config",
                    "AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM",
                    "AutoTokenizer": "Xenova/gpt-4o",
                }
            },
        ),
        (
            "deepseek_v3",
            {
                "auto_map": {
                    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
                    "AutoModel": "modeling_deepseek.DeepseekV3Model",
                    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
                },
                "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"},
            },
        ),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
    ],
)
def test_the_code_and_the_quantisation_of_published_models(name, changes, tmp_path):
    saved(name, tmp_path)
    expected = output_of(tmp_path)
    edit_config(tmp_path, **changes)
    assert np.array_equal(output_of(tmp_path), expected)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("adapter_config.json", "merge it first"),
        ("shard-00001-model-00001-of-00001.safetensors", "distributed checkpoint"),
    ],
)
def test_a_file_that_would_change_the_weights_is_refused(file, message, tmp_path):
    saved("llama", tmp_path)
    (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=message):
        output_of(tmp_path)


@pytest.mark.parametrize("named", [None, "other.safetensors", "other.safetensors.index.json"])
def test_of_several_weights_those_that_transformers_takes_win(named, tmp_path):
    saved("llama", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    first, *rest = tensors
    save_file({name: x * 2 for name, x in tensors.items()}, tmp_path / "other.safetensors")
    # The index puts the layers in the earlier shard, but the later one has them too.
    save_file({name: x * -1 for name, x in tensors.items()}, tmp_path / "z.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(rest, "other.safetensors")}
    index["weight_map"][first] = "z.safetensors"
    (tmp_path / "other.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(
        tmp_path / "other.safetensors.index.json", tmp_path / "model.safetensors.index.json"
    )
    edit_config(tmp_path, transformers_weights=named)
    check_every_layer(hf.AutoModel.from_pretrained(tmp_path, attn_implementation="eager"), tmp_path)


def test_faults_of_shards(tmp_path):
    saved("llama", tmp_path, max_shard_size="20KB")
    path = tmp_path / "model.safetensors.index.json"
    shards = json.loads(path.read_text())["weight_map"]
    name = "layers.1.self_attn.q_proj.weight"
    expected = output_of(tmp_path, 0)
    (tmp_path / shards[name]).unlink()
    (tmp_path / shards["layers.1.self_attn.o_proj.weight"]).unlink()
    with pytest.raises(ValueError, match=f"{shards[name]}: this shard is missing"):
        output_of(tmp_path)
    assert np.array_equal(output_of(tmp_path, 0), expected)
    cli("generate", "--model", tmp_path, "--target", "x86-64", "-o", tmp_path / "out")
    assert (tmp_path / "out" / "libllama.a").exists()
    for outside in ("../other.safetensors", str(tmp_path.parent / "other.safetensors")):
        path.write_text(json.dumps({"weight_map": shards | {name: outside}}))
        with pytest.raises(ValueError, match=r"index\.json: the shard of .* is outside the folder"):
            output_of(tmp_path)


def test_the_command_runs_a_cross_layer(tmp_path):
    model = saved("whisper", tmp_path / "m")
    call = attention_calls(model, **inputs_for(model.config))[-1]
    np.save(tmp_path / "x.npy", call.x)
    np.save(tmp_path / "c.npy", call.context)
    flags = ["layer", "--model", "m", "--layer", 1, "--input", "x.npy", "-o", "y.npy"]
    assert "name one of encoder, decoder, cross" in cli(*flags, cwd=tmp_path, status=1)
    assert "requires --context" in cli(*flags, "--part", "cross", cwd=tmp_path, status=2)
    assert "excludes" in cli(*flags, "--weights", "w", cwd=tmp_path, status=2)
    cli(*flags, "--part", "cross", "--context", "c.npy", cwd=tmp_path)
    assert error(np.load(tmp_path / "y.npy"), call.y) < 1e-4


def test_generate_tune_and_link_for_a_model(tmp_path):
    saved("deepseek_v3", tmp_path / "m")
    printed = cli(
        "tune", "--model", "m", "--tokens", 32, "--budget", "1s", "-o", "t.jsonl", cwd=tmp_path
    )
    assert "t.jsonl covers 4 of the 4 shapes" in printed
    flags = ["--target", "host", "--tuning", "t.jsonl", "-o", "out"]
    assert cli("generate", "--model", "m", *flags, cwd=tmp_path) == ""
    source = (ROOT / "examples" / "pretrained.c").read_text()
    options = "&(attnc_options){sizeof(attnc_options), &deepseek_v3_library}"
    (tmp_path / "app.c").write_text(
        '#include "deepseek_v3.h"\n' + source.replace("(config, NULL", f"(config, {options}")
    )
    libraries = ["out/libdeepseek_v3.a", BUILD / "lib" / "libattnc.a", "-lstdc++", "-lm"]
    run("cc", "app.c", "-Iout", f"-I{ROOT}/runtime/include", *libraries, cwd=tmp_path)
    printed = run("./a.out", "m", 1, cwd=tmp_path)
    assert "deepseek_v3: " in printed
    assert "specialised" in printed
    assert "tuned prefill" in printed
    assert "decoded 8 tokens" in run(BUILD / "bin" / "example_pretrained", tmp_path / "m", 0)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (kind, _) in CONFIGS.items()
        if kind in attnc._native.text_families() and "cross" not in name and "as a" not in name
    ],
)
def test_a_pruned_model_is_saved_and_loaded(name, tmp_path):
    generates = "bert" not in name
    model = tiny_model(name, hf.AutoModelForCausalLM if generates else hf.AutoModelForMaskedLM)
    tokens = torch.randint(3, 99, (1, 12))
    with attnc.heads.gated(model, [[1, 0, 1, 1], [0, 0, 1, 0]]), torch.no_grad():
        gated = model(tokens).logits
    shared = model.config
    attnc.heads.prune(model, [(0, 1), (1, 3)])
    assert not hasattr(shared, "attnc_kept_heads")
    attnc.heads.prune(model, [(1, 0), (1, 1)])
    assert error(model(tokens).logits, gated) < 1e-5
    assert attnc.heads.head_statistics(model, tokens)["entropy"].isnan().sum() == 4

    model.save_pretrained(tmp_path)
    loaded = attnc.heads.load_pruned(
        tmp_path.parent, subfolder=tmp_path.name, attn_implementation="eager"
    )
    assert type(loaded) is type(model)
    assert error(copy.deepcopy(loaded)(tokens).logits, gated) < 1e-5
    if generates:
        before, after = (
            m.generate(tokens, max_new_tokens=6, do_sample=False) for m in (model, loaded)
        )
        assert torch.equal(before, after)
    check_every_layer(loaded, tmp_path, length=12)


@pytest.mark.parametrize("name", ["gpt_neox", "phi3", "gemma2"])
def test_the_ov_circuit_is_what_a_head_writes_for_a_lone_token(name):
    model = tiny_model(name)
    for path, parameter in model.named_parameters():
        if path.endswith("bias"):
            parameter.data.zero_()
    tokens = torch.tensor([[5]])
    call = attention_calls(model, input_ids=tokens)[0]
    stream = model.get_input_embeddings()(tokens)
    size = stream.std(correction=0) if name == "gpt_neox" else stream.square().mean().sqrt()
    assert error(stream / size @ attnc.heads.circuits(model).ov[0].dense().sum(0), call.y) < 1e-3
