"""Models of Transformers give the same results fused as not."""

import contextlib
import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
import transformers as hf

from attnc.torch import fuse, unfuse
from attnc.torch._fusion.cache import HeldLayer, HeldSlidingLayer
from attnc.torch._fusion.weights import Packed
from families import CONFIGS, inputs_for, tiny_model
from support import error

# A call that is left to PyTorch warns, and would make a comparison empty.
pytestmark = pytest.mark.filterwarnings("error:attnc leaves a call")

AUTO = {
    "bart": hf.AutoModelForSeq2SeqLM,
    "t5": hf.AutoModelForSeq2SeqLM,
    "whisper": hf.AutoModelForSpeechSeq2Seq,
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5"], hf.AutoModelForImageTextToText),
}
ENCODERS = {
    "bert",
    "roberta",
    "distilbert",
    "vit",
    "dinov2",
    "clip",
    "siglip",
    "mpnet",
    "modernbert",
}
SHARE_KEYS = {name for name, (_, fields) in CONFIGS.items() if "num_kv_shared" in str(fields)}
TOKENS = torch.randint(3, 99, (3, 12), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(12) >= torch.tensor([[0], [3], [9]])).long()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair(name, auto=None, implementation="sdpa", **options):
    """A model and its fused copy. Those that lack "sdpa" stay eager."""
    # Transformers sizes T5's cache by its encoder.
    changes = {"num_decoder_layers": 2} if name == "t5" else {}
    model = tiny_model(name, auto or AUTO.get(name, hf.AutoModelForCausalLM), **changes)
    if model._supports_sdpa and name != "gemma2":
        model.set_attn_implementation(implementation)
    fused = copy.deepcopy(model)
    report = fuse(fused, **options)
    assert report.fused, report.left
    return model, fused


def is_packed(model):
    return any(isinstance(each, Packed) for each in model.parameters())


def generated(model, tokens=TOKENS, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 9, "do_sample": False, "eos_token_id": None} | options
    out = model.generate(
        tokens, return_dict_in_generate=True, output_logits=True, pad_token_id=0, **options
    )
    return out, torch.stack(out.logits)


def assert_generate_agrees(model, fused, **options):
    (expected, theirs), (actual, ours) = (generated(each, **options) for each in (model, fused))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(ours, theirs) < 1e-4
    return expected, actual


def states(output):
    if "last_hidden_state" in output:
        return output.last_hidden_state
    return output.text_model_output.last_hidden_state


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_gives_the_same_outputs(name):
    if name == "siglip":  # Its pooling asks for the weights of attention.
        warnings.filterwarnings("ignore", ".*need_weights")
    model, fused = pair(name, hf.AutoModel, skip_padding=True)
    inputs = inputs_for(model.config, batch=3, length=14)
    width = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    end = torch.arange(width) < torch.tensor([[width], [9], [10]])
    masks = [] if width == 0 else [end, end.flip(1), end & (torch.arange(width) % 4 != 1)]
    expected = [states(model(**inputs, attention_mask=mask.long())) for mask in masks]
    for mask, each in zip(masks[:2], expected, strict=False):
        real = slice(None) if "decoder_input_ids" in inputs else mask
        assert error(states(fused(**inputs, attention_mask=mask.long()))[real], each[real]) < 1e-4

    report = fuse(fused)
    reasons = {why for where, why in report.left.items() if "visual" not in where}
    assert reasons == ({"it shares its keys with another layer"} if name in SHARE_KEYS else set())
    with warnings.catch_warnings():
        if name == "gemma2":  # It has only "eager", whose left padding looks outside the window.
            warnings.filterwarnings("ignore", ".*try skip_padding")
        assert error(fused(**inputs)[0], model(**inputs)[0]) < 1e-4
        for mask, each in zip(masks, expected, strict=True):
            assert error(states(fused(**inputs, attention_mask=mask.long())), each) < 1e-4


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ENCODERS | {"whisper"}])
def test_a_family_generates_the_same_tokens(name):
    model, fused = pair(name, skip_padding=name == "gemma2")
    mask = LEFT.flip(1) if name in ("bart", "t5") else LEFT
    assert_generate_agrees(model, fused, max_new_tokens=4)
    _, out = assert_generate_agrees(model, fused, attention_mask=mask, max_new_tokens=4)
    entries = getattr(out.cache, "self_attention_cache", out.cache).layers
    assert any(isinstance(each, HeldLayer | HeldSlidingLayer) for each in entries)


def test_whisper_generates_and_hands_back_its_cache():
    model, fused = pair("whisper")
    sound = inputs_for(model.config)["input_features"]
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "decoder_start_token_id": 1}
    expected, actual = (each.generate(sound, **options) for each in (model, fused))
    assert torch.equal(actual.sequences, expected.sequences)
    for ours, theirs in zip(actual.cache, expected.cache, strict=True):
        assert max(error(ours[n], theirs[n]) for n in (0, 1, 3, 4)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "mistral", "t5", "deepseek_v3"])
def test_beams_and_samples(name):
    model, fused = pair(name)
    assert_generate_agrees(model, fused, attention_mask=LEFT, num_beams=3)
    assert_generate_agrees(
        model, fused, attention_mask=LEFT, do_sample=True, num_return_sequences=2
    )


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_drafts_are_taken_back(name):
    model, fused = pair(name)
    draft = copy.deepcopy(fused)
    draft.lm_head.weight.add_(0.05 * torch.randn_like(draft.lm_head.weight))
    expected, _ = generated(model, TOKENS[:1], max_new_tokens=20)
    for way in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}):
        actual, _ = generated(fused, TOKENS[:1], max_new_tokens=20, **way)
        assert torch.equal(actual.sequences, expected.sequences)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_cache_is_kept_between_padded_turns(name, skip_padding):
    model, fused = pair(name, skip_padding=skip_padding)
    results = []
    for each in (model, fused):
        cache, tokens, mask = hf.DynamicCache(config=model.config), TOKENS, LEFT
        for _ in range(3):
            cache = copy.deepcopy(cache)
            out, logits = generated(
                each, tokens, attention_mask=mask, cache=cache, max_new_tokens=3
            )
            tokens = torch.cat([out.sequences, TOKENS[:, :5]], 1)
            mask = torch.cat([mask, torch.ones(3, 3).long(), LEFT.flip(0)[:, 6:11]], 1)
        results.append(logits)
    assert error(results[1], results[0]) < 1e-4


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_grows_or_slides_and_is_handed_back(name):
    model, fused = pair(name)
    tokens = torch.randint(3, 99, (3, 600))
    mask = torch.cat([LEFT, torch.ones(3, 588).long()], 1)
    caches = [hf.DynamicCache(config=model.config) for _ in range(2)]
    for begin, end in [
        (0, 20),
        (20, 255),
        (255, 256),
        (256, 257),
        (257, 598),
        (598, 599),
        (599, 600),
    ]:
        if begin == 599:
            unfuse(fused)
        expected, actual = (
            each(tokens[:, begin:end], attention_mask=mask[:, :end], cache=cache).logits
            for each, cache in zip((model, fused), caches, strict=True)
        )
        assert error(actual, expected) < 1e-4
    assert type(caches[1].layers[0]) is type(caches[0].layers[0])


def test_a_cache_selects_repeats_and_resets():
    results = []
    for each in pair("llama"):
        cache = each(TOKENS, attention_mask=LEFT).cache
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 2]))
        cache.crop(-2)
        mask = torch.cat([LEFT[[2, 1], :10], torch.ones(2, 1).long()], 1)
        results.append(each(TOKENS[:2, :1], attention_mask=mask, cache=cache).logits)
        cache.reset()
        results.append(each(TOKENS, cache=cache).logits)
    assert max(error(results[2], results[0]), error(results[3], results[1])) < 1e-4


def test_cached_padding_may_not_be_seen_later():
    _, fused = pair("llama")
    cache = fused(TOKENS, attention_mask=LEFT).cache
    with pytest.raises(RuntimeError, match="was padding"):
        fused(TOKENS[:, :1], cache=cache)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"cache_dtype": "q8_0"}, 1e-4, 5e-2), ({"arithmetic": "i16"}, 1e-6, 1e-2)],
)
def test_narrow_caches_and_arithmetic_are_used(options, least, most):
    model, fused = pair("qwen3", **options)
    tokens = TOKENS.repeat(1, 4)
    assert least < error(fused(tokens).logits, model(tokens).logits) < most


def test_a_tolerance_reaches_the_steps_after_a_prompt():
    model, fused = pair("llama", tolerance=0.2)
    tokens = torch.randint(3, 99, (1, 1500), generator=torch.Generator().manual_seed(0))
    expected, actual = (generated(each, tokens, max_new_tokens=2)[1] for each in (model, fused))
    assert error(actual[0], expected[0]) < 1e-4 < error(actual[1], expected[1]) < 0.2


def test_a_quantised_cache_grows_and_is_handed_back():
    keys, logits = [], []
    tokens = torch.randint(3, 99, (2, 300), generator=torch.Generator().manual_seed(0))
    for each in pair("qwen3", cache_dtype="q8_0"):
        cache = each(tokens[:, :100]).cache
        logits.append(each(tokens[:, 100:], cache=cache).logits)
        keys.append(cache.layers[0].keys)
    assert error(logits[1], logits[0]) < 5e-2
    assert error(keys[1], keys[0]) < 1e-2


def test_eager_padding_that_sees_nothing_is_a_mean():
    model, fused = pair("llama", implementation="eager")
    expected, actual = (each(TOKENS, attention_mask=LEFT).logits for each in (model, fused))
    assert error(actual, expected) < 1e-4
    assert_generate_agrees(model, fused, attention_mask=LEFT)


def test_padding_that_sees_nothing_is_a_mean_beside_a_bias():
    model, fused = pair("t5")
    source = torch.tensor([[1], [0], [1]]).expand(3, 12)
    inputs = {"attention_mask": source, "decoder_input_ids": TOKENS, "decoder_attention_mask": LEFT}
    assert error(fused(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits) < 1e-4


def test_masks_of_any_kind_are_followed_and_read_anew():
    model, fused = pair("llama")
    mask = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    packed = {"position_ids": torch.arange(12)[None] % 5, "use_cache": False}
    for options in ({"attention_mask": mask}, {"attention_mask": mask}, packed):
        assert error(fused(TOKENS, **options).logits, model(TOKENS, **options).logits) < 1e-4
        mask.numpy()[0, 0, :4, :4] = True


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"output_attentions": True}, "output_att"),
    ],
)
def test_what_the_layer_cannot_do_is_left_to_the_model(options, reason):
    model, fused = pair("llama", implementation="eager")
    with pytest.warns(UserWarning, match=reason):
        assert_generate_agrees(model, fused, **options)
    assert not is_packed(fused)
    assert_generate_agrees(model, fused)
    assert is_packed(fused)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen3_5", "gpt_oss", "deepseek_v3", "bert"])
def test_the_state_comes_back_bit_for_bit(name):
    model = tiny_model(name).bfloat16()
    before = copy.deepcopy(model.state_dict())
    parameters = list(model.parameters())
    assert fuse(model).fused
    assert [p.shape for p in model.parameters()] == [
        before[n].shape for n, _ in model.named_parameters()
    ]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    unfuse(model)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_the_layer_has_the_only_copy_of_its_weights():
    model = tiny_model("llama")
    weight = model.layers[0].self_attn.q_proj.weight
    memory = weakref.ref(weight.untyped_storage())
    fuse(model)
    assert memory() is None
    model.to("cpu", torch.float32).eval().requires_grad_(False).zero_grad()
    assert model.num_parameters() > 0
    assert type(weight) is Packed
    layer = weakref.ref(weight._store.layer)
    gc.disable()
    del model, weight
    gc.enable()
    assert layer() is None


def test_saving_loading_and_copying(tmp_path):
    model, fused = pair("llama")
    expected = model(TOKENS).logits
    fused.save_pretrained(tmp_path)
    assert torch.equal(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, expected)
    for make in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        fused(TOKENS)
        twin = make(fused)
        assert error(twin(TOKENS).logits, expected) < 1e-4
        assert is_packed(twin)


def scale_through_numpy(model):
    model.model.layers[0].self_attn.k_proj.weight.detach().numpy()[:5] *= 3


def replace_parameter(model):
    model.model.layers[1].self_attn.o_proj.weight = torch.nn.Parameter(torch.eye(64, 96))


def load(model, **options):
    model.load_state_dict({name: 0.8 * p for name, p in model.state_dict().items()}, **options)


def set_scale(model):
    model.model.layers[0].self_attn.scaling = 1.0


def hook(model):
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _m, _x, y: 2 * y)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (scale_through_numpy, None),
        (replace_parameter, None),
        (load, None),
        (lambda model: load(model, assign=True), None),
        (lambda model: model.bfloat16().float(), None),
        (lambda model: model.double(), "float64"),
        (set_scale, "differs from it"),
        (hook, "v_proj has a hook"),
    ],
)
def test_nothing_goes_stale(change, reason):
    model, fused = pair("llama")
    change(model)
    change(fused)
    with pytest.warns(UserWarning, match=reason) if reason else contextlib.nullcontext():
        assert error(fused(TOKENS).logits, model(TOKENS).logits) < 1e-4


def test_the_report_says_what_is_left():
    model = tiny_model("llama", num_hidden_layers=5)
    modules = [layer.self_attn for layer in model.layers]
    modules[0].q_proj = torch.nn.Sequential(modules[0].q_proj)
    modules[1].scaling *= 1.1
    modules[2].k_proj.weight = modules[2].v_proj.weight
    modules[3].o_proj.register_forward_pre_hook(lambda *_: None)
    report = fuse(model)
    assert report.fused == ["layers.4.self_attn"]
    for n, words in enumerate(["Sequential", "differs", "shared", "hook"]):
        assert words in report.left[f"layers.{n}.self_attn"]
    other = hf.AutoModel.from_config(hf.BloomConfig(vocab_size=9, n_layer=1))
    assert "bloom" in fuse(other).left["h.0.self_attention"]


def test_positions_may_have_three_axes():
    model, fused = pair("qwen3_vl")
    positions = torch.randint(40, (3, 3, 12))
    expected, actual = (each(TOKENS, LEFT, position_ids=positions) for each in (model, fused))
    assert error(actual.logits, expected.logits) < 1e-4


def test_a_part_of_a_model_may_be_fused_alone():
    assert fuse(tiny_model("whisper").encoder).fused == ["layers.0.self_attn"]
    assert len(fuse(torch.nn.ModuleList([tiny_model("bert"), tiny_model("gpt2")])).fused) == 4


def test_hidden_states_leave_the_layers_fused():
    model, fused = pair("bert", hf.AutoModel)
    expected, actual = (each(TOKENS, output_hidden_states=True) for each in (model, fused))
    assert error(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states)) < 1e-4


def test_gradients_are_an_error_until_unfuse():
    model, fused = pair("llama")
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, fused)]
    with torch.enable_grad():
        loss = fused(TOKENS, labels=TOKENS).loss
        with pytest.raises(RuntimeError, match="unfuse"):
            loss.backward()
        unfuse(fused)
        for each, optimiser in zip((model, fused), optimisers, strict=True):
            optimiser.zero_grad()
            each(TOKENS, labels=TOKENS).loss.backward()
            optimiser.step()
    torch.testing.assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_inference_mode_and_autocast():
    with torch.inference_mode():
        model, fused = pair("llama")
        for each in (model, fused):
            load(each.bfloat16())
        assert error(fused(TOKENS).logits, model(TOKENS).logits) < 3e-2
        model, fused = model.float(), fused.float()
        assert error(fused(TOKENS).logits, model(TOKENS).logits) < 1e-4
    unfuse(fused)
    fuse(fused)
    with torch.autocast("cpu"):
        assert error(fused(TOKENS).logits, model(TOKENS).logits) < 3e-2


@pytest.mark.parametrize(("name", "whole"), [("bert", True), ("llama", False)])
def test_torch_compile(name, whole):
    torch.compiler.reset()
    model, fused = pair(name, hf.AutoModel)
    compiled = torch.compile(fused, fullgraph=whole, backend="eager")
    assert error(compiled(TOKENS, LEFT)[0], model(TOKENS, LEFT)[0]) < 1e-4
    assert is_packed(fused)
