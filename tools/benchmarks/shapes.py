"""The drop-in against PyTorch's function, on the shapes of real models and on random ones."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnc.torch
from problems import TOLERANCES
from timing import OURS, Contender, Match, Matches

Mask = Literal["", "causal", "padding", "boolean", "shared bias", "bias for each head", "full bias"]
MASKS: list[Mask] = [
    "",
    "causal",
    "padding",
    "boolean",
    "shared bias",
    "bias for each head",
    "full bias",
]

# A random shape takes PyTorch at most about a tenth of a second, and its f64 check little more.
MOST_FLOP = 4e9
MOST_PAIRS = 2**24
MOST_ELEMENTS = 2**24


@dataclass(frozen=True)
class Call:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    mask: Mask = ""
    dtype: torch.dtype = torch.float32
    heads_inside: bool = True
    """Whether tensors are [batch, length, heads, dim] in memory, as a projection leaves them."""

    @property
    def pairs(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.heads}/{self.kv_heads}, {self.queries} x {self.keys}"
        layout = "BLHD" if self.heads_inside else "BHLD"
        parts = [sizes, str(self.dim), str(self.dtype).removeprefix("torch."), layout, self.mask]
        return ", ".join(filter(None, parts))


def _square(batch: int, heads: int, length: int, dim: int, mask: Mask = "") -> Call:
    return Call(batch, heads, heads, length, length, dim, mask)


_cached = partial(Call, heads_inside=False)

MODELS = {
    "One short query": _square(1, 12, 12, 64),
    "MiniLM, 16": _square(32, 12, 16, 32, "padding"),
    "MiniLM, 40": _square(32, 12, 40, 32, "padding"),
    "BERT": _square(8, 12, 256, 64, "padding"),
    "CLIP": _square(8, 8, 77, 64),
    "A table's columns": _square(1000, 6, 10, 32),
    "A video's frames": _square(1024, 8, 16, 40),
    "A small ViT": _square(32, 8, 50, 8),
    "Swin": _square(64, 3, 49, 32, "bias for each head"),
    "Triangle attention": _square(64, 4, 64, 32, "bias for each head"),
    "SAM": _square(4, 12, 196, 64, "full bias"),
    "T5": _square(1, 8, 512, 64, "bias for each head"),
    "ESM, 16": _square(1, 20, 600, 16),
    "ESM, 24": _square(1, 20, 600, 24),
    "SigLIP, 72": _square(1, 16, 729, 72),
    "SigLIP, 48": _square(1, 8, 1024, 48),
    "Stable Diffusion, 40": _square(1, 2, 4096, 40),
    "Stable Diffusion, cross": Call(1, 8, 8, 4096, 77, 40),
    "Stable Diffusion, 160": _square(2, 8, 256, 160),
    "Stable Diffusion's decoder": _square(1, 1, 2048, 512),
    "Gemma 4, a prompt": Call(1, 8, 2, 512, 512, 512),
    "Gemma 4, a token": _cached(1, 8, 2, 1, 4096, 512),
    "Drafts, 5": _cached(1, 32, 8, 5, 4096, 128),
    "Drafts, 8": _cached(1, 9, 3, 8, 4096, 64),
    "A chunk": _cached(1, 8, 8, 32, 4096, 64),
    "Whisper's decoder": _cached(1, 6, 6, 1, 1500, 64),
    "Whisper's beams": _cached(5, 6, 6, 1, 40, 64),
    "Pooling, 729": _cached(1, 16, 16, 1, 729, 72),
    "Pooling, 2048": _cached(1, 16, 16, 1, 2048, 72),
}


def _mask(c: Call) -> Tensor | None:
    if c.mask == "padding":
        lengths = torch.randint((c.keys + 1) // 2, c.keys + 1, (c.batch, 1, 1, 1))
        return torch.arange(c.keys) < lengths
    if c.mask == "boolean":
        return (torch.rand(c.batch, 1, c.queries, c.keys) < 0.7) | (torch.arange(c.keys) == 0)
    axes = {
        "shared bias": (c.batch, 1),
        "bias for each head": (1, c.heads),
        "full bias": (c.batch, c.heads),
    }
    return torch.randn(*axes[c.mask], c.queries, c.keys).to(c.dtype) if c.mask in axes else None


def match(name: str, c: Call) -> Match:
    def tensor(heads: int, length: int) -> Tensor:
        if c.heads_inside:
            return torch.randn(c.batch, length, heads, c.dim).to(c.dtype).transpose(1, 2)
        return torch.randn(c.batch, heads, length, c.dim).to(c.dtype)

    q, k, v = tensor(c.heads, c.queries), tensor(c.kv_heads, c.keys), tensor(c.kv_heads, c.keys)
    mask, causal, grouped = _mask(c), c.mask == "causal", c.heads != c.kv_heads
    contenders = {
        who: Contender(partial(attend, q, k, v, mask, is_causal=causal, enable_gqa=grouped))
        for who, attend in (
            (OURS, attnc.torch.scaled_dot_product_attention),
            ("PyTorch", scaled_dot_product_attention),
        )
    }
    if grouped and (not c.mask or c.mask == "padding"):
        rows = q.reshape(c.batch, c.kv_heads, -1, c.dim)
        contenders["PyTorch (ungrouped)"] = Contender(
            partial(scaled_dot_product_attention, rows, k, v, mask), lambda x: x.reshape(q.shape)
        )
    bias = mask if mask is None or mask.dtype == torch.bool else mask.double()
    expected = scaled_dot_product_attention(
        q.double(), k.double(), v.double(), bias, is_causal=causal, enable_gqa=grouped
    )
    return Match(name, contenders, expected, TOLERANCES[c.dtype], 4 * c.dim * c.pairs)


def shapes() -> Matches:
    return (match(name, call) for name, call in MODELS.items())


def draw(seed: int) -> Iterator[Call]:
    """Sizes are spread evenly over their logarithms."""
    rng = random.Random(seed)

    def size(least: int, most: int) -> int:
        return int(math.exp(rng.uniform(math.log(least), math.log(most + 1))))

    while True:
        kv_heads, keys, dim = size(1, 16), size(1, 4096), size(8, 512)
        call = Call(
            batch=size(1, 64),
            heads=kv_heads * rng.choice([1, 1, 1, 2, 3, 4, 8]),
            kv_heads=kv_heads,
            queries=rng.choice([keys, keys, size(1, 4096), size(1, 8)]),
            keys=keys,
            dim=dim if rng.random() < 0.2 else dim // 8 * 8,
            mask=rng.choice(["", *MASKS]),
            dtype=rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
            heads_inside=rng.random() < 0.5,
        )
        elements = call.batch * call.dim * max(call.heads * call.queries, kv_heads * keys)
        fits = call.pairs <= MOST_PAIRS and elements <= MOST_ELEMENTS
        if fits and 4 * call.dim * call.pairs <= MOST_FLOP:
            yield call


def drawn(seed: int = 0, count: int = 200) -> Matches:
    return (match(str(call), call) for _, call in zip(range(count), draw(seed), strict=False))
