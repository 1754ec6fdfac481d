"""FlexAttention's own functions, on attnc and on compiled PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention, or_masks

import attnc.torch
from problems import Problem, square
from timing import OURS, Contender, Match, Matches

HEADS, TOKENS, SIDE = 4, 4096, 64

Function = Callable[..., Tensor]


def _variants() -> dict[str, tuple[Function | None, Function | None]]:
    doc = torch.arange(TOKENS) // 512
    slopes = 2.0 ** -(2.0 * torch.arange(1, HEADS + 1))
    bias = torch.randn(HEADS, 2 * TOKENS - 1)

    def causal(_b: Any, _h: Any, q: Any, k: Any) -> Any:
        return q >= k

    def documents(_b: Any, _h: Any, q: Any, k: Any) -> Any:
        return doc[q] == doc[k]

    def neighbours(_b: Any, _h: Any, q: Any, k: Any) -> Any:
        x, y = (each.clamp(6, SIDE - 7) for each in (q // SIDE, q % SIDE))
        return ((x - k // SIDE).abs() <= 6) & ((y - k % SIDE).abs() <= 6)

    return {
        "Causal": (None, causal),
        "Window of 512": (None, and_masks(causal, lambda _b, _h, q, k: q - k < 512)),
        "Dilated window": (None, lambda _b, _h, q, k: ((q - k).abs() <= 512) & ((q - k) % 2 == 0)),
        "Prefix LM": (None, or_masks(causal, lambda _b, _h, _q, k: k < 1024)),
        "8 documents": (None, and_masks(causal, documents)),
        "2-D neighbourhood, 13 x 13": (None, neighbours),
        "ALiBi, causal": (lambda s, _b, h, q, k: s + slopes[h] * (k - q), causal),
        "Softcap": (lambda s, _b, _h, _q, _k: 30 * torch.tanh(s / 30), None),
        "Relative bias": (lambda s, _b, h, q, k: s + bias[h, q - k + TOKENS - 1], None),
    }


def flex() -> Matches:
    problem = Problem.of(square(1, HEADS, TOKENS, 64))
    tensors = problem.q, *problem.caches[0]
    pairs = (
        0,
        torch.arange(HEADS)[:, None, None],
        torch.arange(TOKENS)[:, None],
        torch.arange(TOKENS),
    )
    for name, (score_mod, mask_mod) in _variants().items():
        torch.compiler.reset()  # After eight variants, Dynamo would stop compiling.
        blocks = mask_mod and create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device="cpu")
        theirs = torch.compile(flex_attention, dynamic=False)
        contenders = {
            OURS: Contender(partial(attnc.torch.flex_attention, *tensors, score_mod, blocks)),
            "FlexAttention": Contender(partial(theirs, *tensors, score_mod, blocks)),
        }
        visible = torch.tensor(True) if mask_mod is None else mask_mod(torch.tensor(0), *pairs[1:])
        scores = tensors[0].double() @ tensors[1].double().mT / 8
        scores = scores if score_mod is None else score_mod(scores, *pairs)
        expected = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ tensors[2].double()
        del scores
        flop = problem.shape.flop * visible.double().mean().item()
        yield Match(name, contenders, expected, flop=flop)
