"""How much the loss on a text needs each head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._scalars import integer
from ._models import blocks_of, checked_tokens, evaluating, is_causal, require_supported, table_of
from ._pruning import Head, by_layer, gated

Progress = Callable[[Sequence[Any]], Iterable[Any]]
"""Wraps a list of steps, as tqdm does."""

_WINDOW = 256
_UNSCORED = -100


@dataclass(frozen=True)
class Text:
    """Windows of tokens, each with the token that every position should predict."""

    windows: list[tuple[Tensor, Tensor]]

    @staticmethod
    def of(model: Any, tokenizer: Any, text: str | Sequence[int]) -> "Text":
        """From a string or its tokens. A model like BERT predicts every seventh token, masked."""
        require_supported(model.config)
        ids = (
            tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            if isinstance(text, str)
            else text
        )
        tokens = checked_tokens(model.config, ids, 1)
        if len(tokens) < 2 or (isinstance(text, str) and not text.strip()):
            raise ValueError("the text is empty, or has only one token")
        size = min(_WINDOW, model.config.max_position_embeddings - 4)
        if is_causal(model.config):
            return Text(list(zip(tokens[:-1].split(size), tokens[1:].split(size), strict=True)))
        windows = []
        for piece in tokens.split(size):
            inputs = torch.tensor([tokenizer.cls_token_id, *piece, tokenizer.sep_token_id])
            targets = torch.full_like(inputs, _UNSCORED)
            targets[1:-1:7] = inputs[1:-1:7]
            inputs[1:-1:7] = tokenizer.mask_token_id
            windows.append((inputs, targets))
        return Text(windows)


def _summed_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    if model.get_output_embeddings() is None:
        raise ValueError(
            "the model predicts no tokens; load it with AutoModelForCausalLM or ForMaskedLM"
        )
    logits = model(input_ids=inputs[None], use_cache=False).logits[0].float()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


def _predictions_in(text: Text) -> int:
    return sum(int((targets != _UNSCORED).sum()) for _, targets in text.windows)


def loss(model: Any, text: Text) -> float:
    """The mean cross-entropy of a predicted token, in nats."""
    with evaluating(model):
        total = sum(float(_summed_loss(model, *window)) for window in text.windows)
    return total / _predictions_in(text)


def _loss_without(model: Any, text: Text, heads: Iterable[Head]) -> float:
    blocks = blocks_of(model)
    gates = torch.ones(len(blocks), blocks[0].heads)
    for layer, removed in by_layer(blocks, heads).items():
        gates[layer, removed] = 0
    with gated(model, gates):
        return loss(model, text)


def ablation_importance(model: Any, text: Text, progress: Progress = iter) -> Tensor:
    """A table of how much the loss rises without each head alone. It runs the text once a head."""
    blocks = blocks_of(model)
    base = loss(model, text)
    table = torch.full((len(blocks), blocks[0].heads), torch.nan)
    for head in progress([(layer, h) for layer, b in enumerate(blocks) for h in b.kept_heads]):
        table[head] = _loss_without(model, text, [head]) - base
    return table


@torch.inference_mode(False)
def gradient_importance(
    model: Any, text: Text, progress: Progress = iter, *, normalize: bool = False
) -> Tensor:
    """A table of the size of the loss's gradient by each head's gate, averaged over the windows.

    This is the score of Michel, Levy and Neubig (2019), and needs one pass each way for all heads.
    `normalize` gives each layer's scores an L2 norm of 1, as they did.
    """
    blocks = blocks_of(model)
    gates = torch.ones(len(blocks), blocks[0].heads, requires_grad=True)
    total = torch.zeros(gates.shape)
    with evaluating(model), torch.enable_grad():
        for inputs, targets in progress(text.windows):
            with gated(model, gates):
                window_loss = _summed_loss(model, inputs.clone(), targets.clone())
            total += torch.autograd.grad(window_loss, gates)[0].abs()
    total = torch.nn.functional.normalize(total) if normalize else total / _predictions_in(text)
    return table_of(blocks, [row[b.kept_heads] for row, b in zip(total, blocks, strict=True)])


def pruning_order(importance: Tensor) -> list[Head]:
    """Those that change the loss least come first. Each layer's last is left out, so it stays.

    A head whose removal lowers the loss on one text is no safer to remove, so the sign is ignored.
    """
    ranked = []
    for layer, row in enumerate(importance.abs()):
        heads = [(float(value), layer, head) for head, value in enumerate(row) if not value.isnan()]
        ranked += sorted(heads)[:-1]
    return [(layer, head) for _, layer, head in sorted(ranked)]


def pruning_curve(
    model: Any, text: Text, order: Sequence[Head], points: int = 12, progress: Progress = iter
) -> list[tuple[int, float]]:
    """(n, the loss without the first n heads of `order`), at even steps. The model is unchanged."""
    by_layer(blocks_of(model), order)
    steps = integer(points, "points", 2) - 1
    counts = sorted({len(order) * step // steps for step in range(steps + 1)})
    return [(n, _loss_without(model, text, order[:n])) for n in progress(counts)]
