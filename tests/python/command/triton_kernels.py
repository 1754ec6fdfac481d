"""Kernels for test_emulator.py, compiled by Triton so that they owe nothing to attnc."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def product(a, b, c, depth, N: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    """c[m, n] = sum of a[m, k] b[k, n]. The rows of b run along n, so it is loaded transposed."""
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + m * depth + k[None, :], k[None, :] < depth, 0.0)
        right = tl.load(b + k[:, None] * N + n, k[:, None] < depth, 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total)


@triton.jit
def attention(q, k, v, out, length, scale, DIM: tl.constexpr, TILE: tl.constexpr):
    """Causal attention on [head, position, DIM], with `scale` in units of log 2."""
    columns = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    queries = tl.load(q + i * DIM + columns, i < length, 0.0)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        j = start + tl.arange(0, TILE)
        keys = tl.load(k + j[:, None] * DIM + columns, j[:, None] < length, 0.0)
        values = tl.load(v + j[:, None] * DIM + columns, j[:, None] < length, 0.0)
        scores = tl.where(j[None, :] <= i, tl.dot(queries, keys.T) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = higher
    tl.store(out + i * DIM + columns, total / mass[:, None], i < length)


@triton.jit
def mapped_product(a, b, c, depth, N: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    """As `product`, but TMA loads the factors through tensor maps."""
    m, n = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        total = tl.dot(a.load([m, start]), b.load([start, n]), total)
    tl.store(c + (m + tl.arange(0, TILE)[:, None]) * N + n + tl.arange(0, TILE)[None, :], total)


@triton.jit
def mapped_attention(q, k, v, out, length, scale, DIM: tl.constexpr, TILE: tl.constexpr):
    """As `attention`, through tensor maps of three dimensions."""
    head, first = tl.program_id(1), tl.program_id(0) * TILE
    i = first + tl.arange(0, TILE)[:, None]
    queries = q.load([head, first, 0]).reshape(TILE, DIM)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, DIM), tl.float32)
    for start in range(0, first + TILE, TILE):
        keys = k.load([head, start, 0]).reshape(TILE, DIM)
        values = v.load([head, start, 0]).reshape(TILE, DIM)
        visible = start + tl.arange(0, TILE)[None, :] <= i
        scores = tl.where(visible, tl.dot(queries, keys.T) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = higher
    columns = tl.arange(0, DIM)[None, :]
    tl.store(out + (head * length + i) * DIM + columns, total / mass[:, None], i < length)


@dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    threads: int
    shared_bytes: int
    capability: int
    maps: list
    """For each tensor map, the box and the swizzle that Triton chose."""


@functools.cache
def build(function, types, aligned, capability=80, warps=4, **constants):
    """The first `aligned` arguments are promised to be multiples of 16."""
    signature = dict(zip(function.arg_names, types.split(), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    promises = {
        (i,): [["tt.divisibility", 16]]
        for i in range(aligned)
        if "tensordesc" not in types.split()[i]
    }
    compiled = triton.compile(
        ASTSource(function, signature, constants, promises),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, "num_stages": 3, "enable_fp_fusion": True},
    )
    return Kernel(
        compiled.name,
        compiled.asm["ptx"],
        warps * 32,
        compiled.metadata.shared,
        capability,
        compiled.metadata.tensordesc_meta,
    )
