"""A layer that is read from a model's folder, against that model's own attention module."""

import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnc
from problems import TOLERANCES, TYPES
from timing import OURS, Contender, Match, Matches

PROMPT = 1024

# The shapes of those models, with random weights.
MODELS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "hidden_size": 576,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}


def _ours(folder: str, x: Tensor, first: int) -> Contender:
    layer = attnc.Layer.from_pretrained(folder, 0)
    cache = layer.cache(1, PROMPT + 1, "bf16" if x.dtype == torch.bfloat16 else "f32")
    layer(x[:, :first], cache=cache)
    tokens = x[:, first:]

    def run() -> Tensor:
        cache.truncate(0, first)
        return layer(tokens, cache=cache)

    return Contender(run)


def _theirs(model: Any, x: Tensor, first: int) -> Contender:
    """Its cosines and sines are not timed, since a model shares them among its layers."""
    import transformers  # noqa: PLC0415

    attend = partial(model.layers[0].self_attn, attention_mask=None)
    cos, sin = model.rotary_emb(x, torch.arange(x.shape[1])[None])
    cache = transformers.DynamicCache()
    tokens, angles = x[:, first:], (cos[:, first:], sin[:, first:])
    if first == 0:
        return Contender(lambda: attend(tokens, angles, cache=transformers.DynamicCache())[0])
    attend(x[:, :first], (cos[:, :first], sin[:, :first]), cache=cache)
    held = cache.layers[0]
    before = held.keys, held.values

    def run() -> Any:
        held.keys, held.values = before
        return attend(tokens, angles, cache=cache)[0]

    return Contender(run)


def pretrained() -> Matches:
    import transformers  # noqa: PLC0415

    for name, sizes in MODELS.items():
        config = transformers.AutoConfig.for_model(
            **sizes, num_hidden_layers=1, intermediate_size=8, vocab_size=8
        )
        for type_name, dtype in TYPES.items():
            torch.manual_seed(0)
            x = torch.randn(1, PROMPT + 1, config.hidden_size).to(dtype)
            with tempfile.TemporaryDirectory() as folder:
                transformers.AutoModel.from_config(config).to(dtype).save_pretrained(folder)
                model, exact = (
                    transformers.AutoModel.from_pretrained(
                        folder, dtype=each, attn_implementation="sdpa"
                    )
                    for each in (dtype, torch.float64)
                )
                for step, first, tokens in (("prompt", 0, x[:, :PROMPT]), ("token", PROMPT, x)):
                    contenders = {
                        OURS: _ours(folder, tokens, first),
                        "Transformers": _theirs(model, tokens, first),
                    }
                    expected = _theirs(exact, tokens.double(), first).run()
                    # Transformers finds its angles in f32, even for a model in f64.
                    tolerance = max(TOLERANCES[dtype], 1e-4)
                    yield Match(f"{name}, {type_name}, {step}", contenders, expected, tolerance)
