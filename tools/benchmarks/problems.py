"""The shapes, and seeded inputs of them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnc
from timing import Contender, rotating

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    dtype: torch.dtype = torch.float32

    @property
    def flop(self) -> float:
        """Of visible pairs alone."""
        pairs = self.queries * (self.queries + 1) / 2 if self.causal else self.queries * self.keys
        return 4 * self.dim * self.batch * self.heads * pairs

    @property
    def cache_bytes(self) -> int:
        return 2 * self.batch * self.kv_heads * self.keys * self.dim * self.dtype.itemsize


def square(batch: int, heads: int, length: int, dim: int, causal: bool = False) -> Shape:
    return Shape(batch, heads, heads, length, length, dim, causal)


PREFILL = {
    "BERT, 128": square(1, 12, 128, 64),
    "BERT, 512": square(1, 12, 512, 64),
    "ViT, 197": square(1, 12, 197, 64),
    "MiniLM, 8 x 128": square(8, 12, 128, 32),
    "Whisper, 1500": square(1, 6, 1500, 64),
    "GPT-2, 256": square(1, 12, 256, 64, causal=True),
    "GPT-2, 1024": square(1, 12, 1024, 64, causal=True),
    "Llama, 2048": replace(square(1, 8, 2048, 128, causal=True), kv_heads=2),
    "Long, 8192": square(1, 2, 8192, 64, causal=True),
}

DECODE = {
    "GPT-2, 1024": Shape(1, 12, 12, 1, 1024, 64),
    "Llama, 8192": Shape(1, 32, 8, 1, 8192, 128),
    "Multi-query, 32768": Shape(1, 8, 1, 1, 32768, 128),
}

RAGGED_LENGTHS = [100, 4000, 650, 2900, 1200, 3400, 1800, 2300]

# batch, length, d_model, heads
LAYERS = {
    "Tiny, 16": (1, 16, 768, 12),
    "Short, 128": (1, 128, 768, 12),
    "GPT-2, 1024": (1, 1024, 768, 12),
    "MiniLM, 8 x 128": (8, 128, 384, 12),
    "Long, 4096": (1, 4096, 512, 8),
}

# A model's layers each have a cache, so by its next turn none of one is left in the CPU's.
COLD_BYTES = 400e6


@dataclass
class Problem:
    shape: Shape
    q: Tensor
    caches: list[tuple[Tensor, Tensor]]
    """Equal copies of the keys and values. Decode goes round enough of them to keep them cold."""

    @classmethod
    def of(cls, s: Shape) -> "Problem":
        torch.manual_seed(0)
        q = torch.randn(s.batch, s.heads, s.queries, s.dim).to(s.dtype)
        k, v = (torch.randn(s.batch, s.kv_heads, s.keys, s.dim).to(s.dtype) for _ in "kv")
        copies = math.ceil(COLD_BYTES / s.cache_bytes) if s.queries == 1 else 1
        return cls(s, q, [(k.clone(), v.clone()) for _ in range(copies)])

    def to(self, dtype: torch.dtype) -> "Problem":
        caches = [(k.to(dtype), v.to(dtype)) for k, v in self.caches]
        return Problem(replace(self.shape, dtype=dtype), self.q.to(dtype), caches)

    def expected(self, **options: Any) -> Tensor:
        k, v = self.caches[0]
        return torch.nn.functional.scaled_dot_product_attention(
            self.q.double(),
            k.double(),
            v.double(),
            is_causal=self.shape.causal,
            enable_gqa=True,
            **options,
        )

    def ungrouped(self) -> "Problem":
        """The same sums for a peer without grouped heads; reshape its result to q's shape.

        One query's heads become rows, which is the fastest form. Longer inputs repeat the keys.
        """
        s = self.shape
        group = s.heads // s.kv_heads
        if s.queries == 1:
            folded = self.q.view(s.batch, s.kv_heads, group, s.dim)
            return Problem(replace(s, heads=s.kv_heads, queries=group), folded, self.caches)
        k, v = (x.repeat_interleave(group, 1) for x in self.caches[0])
        return Problem(replace(s, kv_heads=s.heads), self.q, [(k, v)])


def ours(problem: Problem, **options: Any) -> Contender:
    attend = partial(attnc.attention, problem.q, causal=problem.shape.causal, **options)
    return Contender(rotating([partial(attend, k, v) for k, v in problem.caches]))
