"""Where each architecture keeps its attention, and what the tools share about a whole model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._arrays import refuse_booleans
from ._blocks import Block


@dataclass(frozen=True)
class _Architecture:
    """Paths: `layers` from the base model, `inputs` from attention, and the rest from a layer."""

    layers: str = "layers"
    attention: str = "self_attn"
    output: str = "self_attn.o_proj"
    norm: str | None = "input_layernorm"
    inputs: dict[str, str] = field(default_factory=lambda: {kind: f"{kind}_proj" for kind in "qkv"})
    """As in Block. Of several paths, the first that is not None counts."""
    gain_offset: float = 0


_LLAMA = _Architecture()
_BERT = _Architecture(
    "encoder.layer",
    "attention.self",
    "attention.output.dense",
    None,
    {"q": "query", "k": "key", "v": "value"},
)
_ARCHITECTURES = {
    "gpt2": _Architecture("h", "attn", "attn.c_proj", "ln_1", {"qkv": "c_attn"}),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _BERT),
    "distilbert": _Architecture(
        "transformer.layer",
        "attention",
        "attention.out_lin",
        None,
        {kind: f"{kind}_lin" for kind in "qkv"},
    ),
    "gpt_neox": replace(
        _LLAMA, attention="attention", output="attention.dense", inputs={"h": "query_key_value"}
    ),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gpt_oss"], _LLAMA),
    "phi3": replace(_LLAMA, inputs={"qkv": "qkv_proj"}),
    **dict.fromkeys(["gemma2", "gemma3_text"], replace(_LLAMA, gain_offset=1)),
    "deepseek_v3": replace(_LLAMA, inputs={"q": "q_b_proj q_proj", "l": "kv_b_proj"}),
}


def require_supported(config: Any) -> None:
    kind = getattr(config, "model_type", None)
    if kind not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"the architecture {kind!r} is not supported; attnc.heads knows {known}")


def is_causal(config: Any) -> bool:
    return _ARCHITECTURES[config.model_type].norm is not None or bool(
        getattr(config, "is_decoder", False)
    )


def blocks_of(model: Any) -> list[Block]:
    require_supported(config := getattr(model, "config", None))
    paths = _ARCHITECTURES[model.config.model_type]
    heads = model.config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)

    def block(layer: Any) -> Block:
        attention = attrgetter(paths.attention)(layer)
        inputs = {
            kinds: next(
                p for name in names.split() if (p := getattr(attention, name, None)) is not None
            )
            for kinds, names in paths.inputs.items()
        }
        output, norm = attrgetter(paths.output)(layer), paths.norm and getattr(layer, paths.norm)
        return Block(attention, inputs, output, norm, heads, kv_heads, paths.gain_offset)

    return [block(layer) for layer in attrgetter(paths.layers)(model.base_model)]


def checked_tokens(config: Any, tokens: Any, rank: int) -> Tensor:
    """With `rank` axes. A missing batch of one is added, and a needless one is dropped."""
    refuse_booleans(tokens, "the list of tokens")
    ids: Tensor = torch.atleast_2d(torch.as_tensor(tokens))
    if ids.dim() > 2 or (rank == 1 and len(ids) != 1):
        raise ValueError(f"the tokens have shape {list(ids.shape)}, which is too many sequences")
    if (unknown := ids[(ids < 0) | (ids >= config.vocab_size)]).numel() > 0:
        raise ValueError(f"token {int(unknown[0])} is not among the model's {config.vocab_size}")
    return ids[0] if rank == 1 else ids


def table_of(blocks: list[Block], rows: list[Tensor]) -> Tensor:
    """From each layer's values for its kept heads, along their first axis."""
    table = torch.full((len(blocks), blocks[0].heads, *rows[0].shape[1:]), torch.nan)
    for layer, (block, row) in enumerate(zip(blocks, rows, strict=True)):
        table[layer, block.kept_heads] = row.float()
    return table


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Without dropout or gradients. Each module's mode is restored."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
