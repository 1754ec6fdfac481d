"""Real models: GPT-2's layers through the command, and Transformers on attnc's kernels."""

import collections
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import attnc.torch
from support import cli, error, running_arithmetic

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The lighthouse keeper counted the ships each evening, and wrote their names in a green book. "
    "When the fog came in he could only listen, so he learned to tell them apart by their engines.",
    "Bread needs flour, water, salt and time.",
]

attnc.torch.register_transformers()


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Operators(TorchDispatchMode):
    """Counts the operators that run, to show whose attention it was."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


def on_attnc(model, calls, **inputs):
    with Operators() as operators:
        output = model(**inputs)
    assert operators.counts["attnc::attention"] == calls
    assert not [name for name in operators.counts if "softmax" in name or "scaled_dot" in name]
    return output[0]


def test_attnc_layer_matches_gpt2s_attention(download, tmp_path):
    folder = download(GPT2)
    model = hf.AutoModel.from_pretrained(folder, attn_implementation="eager")
    captured = {}
    for index in (0, 5, 11):
        model.h[index].attn.register_forward_hook(
            lambda _, args, output, index=index: captured.update({index: (args[0], output[0])})
        )
    model(**hf.AutoTokenizer.from_pretrained(folder)(" ".join(TEXTS * 6), return_tensors="pt"))

    assert len(captured) == 3
    best = cli("info").split("runs:")[1].splitlines()[0].split()[-1]
    for index, (x, expected) in captured.items():
        np.save(tmp_path / "x.npy", x.numpy())
        weights = ["--weights", Path(folder) / "model.safetensors", "--prefix", f"h.{index}.attn."]
        printed = cli(
            "layer", *weights, "--heads", 12, "--input", "x.npy", "-o", "y.npy", cwd=tmp_path
        )
        assert f"{best} f32" in printed
        assert error(np.load(tmp_path / "y.npy"), expected) < 1e-5


def english(folder, length):
    """Tokens from Python's language reference."""
    text = " ".join(topics["execmodel"].split())
    tokens = hf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert tokens.shape[1] >= length
    return tokens[:, :length]


def predictions(model, tokens):
    """The log-probabilities of each next token, and the perplexity."""
    logs = model(tokens, use_cache=False).logits[0].double().log_softmax(-1)
    return logs, logs[:-1].gather(1, tokens[0, 1:, None]).mean().neg().exp().item()


def divergence(exact, logs):
    return (exact.exp() * (exact - logs)).sum(-1).mean().item()


def attend_to_cache(q, k, v, dtype, **options):
    if dtype == "bf16":
        return attnc.attention(q, k.bfloat16(), v.bfloat16(), **options)
    k, v = (attnc.quantize(x, dtype) for x in (k, v))
    if dtype == "i8":
        return attnc.attention(q, k[0], v[0], k_scales=k[1], v_scales=v[1], **options)
    return attnc.attention(q, k, v, cache_dtype=dtype, **options)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_error_of_each_cache_type(download, name):
    """docs/serving.md quotes what this prints."""
    folder = download(name)
    tokens = english(folder, 512)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact, exact_perplexity = predictions(model, tokens)

    for dtype, bound in {"bf16": 1e-4, "i8": 3e-3, "q8_0": 2e-3, "q4_0": 0.3}.items():
        errors = []

        def attend(_layer, q, k, v, *_, dtype=dtype, errors=errors, **__):
            out = attend_to_cache(q, k, v, dtype, causal=True)
            errors.append(error(out, attnc.attention(q, k, v, causal=True)))
            return out.transpose(1, 2), None

        hf.AttentionInterface.register("rounded", attend)
        model.set_attn_implementation("rounded")
        logs, perplexity = predictions(model, tokens)
        print(
            f"{name}, {dtype}: output {np.median(errors):.1e}, KL {divergence(exact, logs):.1e}, "
            f"{perplexity / exact_perplexity - 1:+.2%}"
        )
        assert 0 < divergence(exact, logs) < bound


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])
def test_padded_batches_match_sdpa(download, name, side):
    folder = download(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    ours, theirs = (
        hf.AutoModel.from_pretrained(folder, attn_implementation=i) for i in ("attnc", "sdpa")
    )
    assert error(on_attnc(ours, 12, **inputs), theirs(**inputs)[0]) < 1e-4


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1]], ids=["padded", "alone"])
def test_greedy_generation_gives_the_same_tokens(download, texts):
    folder = download(GPT2)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(texts, padding=True, return_tensors="pt")

    def generate(implementation):
        model = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=implementation)
        return model.generate(**inputs, max_new_tokens=20, do_sample=False)

    with Operators() as operators:
        ours = generate("attnc")
    assert operators.counts["attnc::attention"] == 12 * 20
    assert torch.equal(ours, generate("sdpa"))


SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
GROUPED = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("config", "calls"),
    [
        (lambda: hf.LlamaConfig(**GROUPED), 2),
        (lambda: hf.MistralConfig(**GROUPED, sliding_window=7), 2),
        (lambda: hf.Gemma2Config(**GROUPED, head_dim=32, attn_logit_softcapping=0.5), 2),
        (
            lambda: hf.BartConfig(
                vocab_size=99, d_model=64, encoder_layers=1, decoder_layers=1, init_std=0.2
            ),
            3,
        ),
        (lambda: hf.T5Config(vocab_size=99, d_model=64, num_layers=1, d_ff=32), 3),
    ],
    ids=["grouped", "window", "softcap", "cross-attention", "position bias"],
)
@pytest.mark.parametrize("padded", [False, True])
def test_small_models_match_eager(config, calls, padded):
    theirs, ours = (
        hf.AutoModel.from_config(config(), attn_implementation=i).eval() for i in ("eager", "attnc")
    )
    ours.load_state_dict(theirs.state_dict())
    inputs = {
        "input_ids": torch.randint(3, 99, (2, 30)),
        "attention_mask": torch.ones(2, 30, dtype=int),
    }
    inputs["attention_mask"][1, 19:] = not padded
    # Padding that sees no key at all is zeros here, as with "sdpa", and a mean with "eager".
    real = inputs["attention_mask"].bool()
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 99, (2, 11))
        real = torch.ones(2, 11, dtype=bool)
    assert error(on_attnc(ours, calls, **inputs)[real], theirs(**inputs)[0][real]) < 1e-4


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_models_keep_their_predictions_in_each_arithmetic(download, name):
    """docs/arithmetic.md quotes what this prints."""
    folder = download(name)
    tokens = english(folder, 1024)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def predict(arithmetic):
        attnc.torch.register_transformers(f"attnc_{arithmetic}", arithmetic)
        model.set_attn_implementation(f"attnc_{arithmetic}")
        return predictions(model, tokens)

    exact, exact_perplexity = predict("f32")
    for arithmetic, bound in {"i16": 1e-5, "bf16": 1e-4, "i8": 1e-3}.items():
        logs, perplexity = predict(arithmetic)
        kl = divergence(exact, logs)
        change = perplexity / exact_perplexity - 1
        print(f"{name}, {running_arithmetic(arithmetic)}: KL {kl:.1e}, {change:+.3%}")
        assert kl < bound
        assert kl > 0 or running_arithmetic(arithmetic) == "f32"
        assert abs(change) < 0.003

    modules = [m for path, m in model.named_modules() if path.endswith((".attn", ".self_attn"))]
    assert len(modules) == model.config.num_hidden_layers
    for arithmetic, bound in {"i16": 1e-5, "bf16": 3e-4, "i8": 3e-3}.items():
        for index, module in enumerate(modules):
            layer = attnc.Layer.from_pretrained(folder, index, arithmetic=arithmetic)
            module.forward = lambda hidden_states, layer=layer, **_: (layer(hidden_states), None)
        kl = divergence(exact, predictions(model, tokens)[0])
        print(f"{name}, whole layers in {running_arithmetic(arithmetic)}: KL {kl:.1e}")
        assert kl < bound


@pytest.mark.parametrize("name", ["eager", "sdpa", "flash_attnc", "me/attnc", ""])
def test_a_name_that_means_something_else_is_refused(name):
    with pytest.raises(ValueError, match="name is"):
        attnc.torch.register_transformers(name)
