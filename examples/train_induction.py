"""Trains a two-layer, attention-only model on repeated tokens, and finds its induction head.

The same model is trained twice from one start: on attnc's kernels, and on PyTorch's.
"""

import argparse
import copy
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import attnc.torch
from attnc import heads

VOCABULARY, LENGTH, BATCH = 64, 64, 32


class NoFeedForward(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


def make_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=1,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=LENGTH + 4,
        initializer_range=0.05,
    )
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp = NoFeedForward()
    return model


def repeated_tokens(random: torch.Generator) -> Tensor:
    """Each row repeats a random run. Its length varies, so copying from a fixed distance fails."""
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=random)
    periods = torch.randint(8, LENGTH // 2, (BATCH, 1), generator=random)
    return tokens.gather(1, torch.arange(LENGTH) % periods)


def train(model: Any, implementation: str, steps: int) -> list[float]:
    model.set_attn_implementation(implementation)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    random = torch.Generator().manual_seed(1)
    losses, start = [], time.perf_counter()
    for _ in range(steps):
        tokens = repeated_tokens(random)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{implementation}: {steps} steps in {time.perf_counter() - start:.0f} s")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    attnc.torch.register_transformers()
    model = make_model()
    theirs = train(copy.deepcopy(model), "sdpa", steps)
    ours = train(model, "attnc", steps)

    print("\nstep   attnc  PyTorch")
    for step in range(0, steps, max(steps // 10, 1)):
        print(f"{step:4} {ours[step]:7.4f} {theirs[step]:8.4f}")

    text = heads.Text([(row[:-1], row[1:]) for row in repeated_tokens(torch.Generator())])
    print()
    for title, table in {
        "previous-token": heads.previous_token_scores(model, length=20),
        "induction": heads.induction_scores(model, length=20),
        "most important": heads.gradient_importance(model, text),
    }.items():
        layer, head = divmod(int(table.argmax()), table.shape[1])
        print(f"{title} head: {layer}.{head}, with a score of {table.max():.2f}")


if __name__ == "__main__":
    main()
