"""Each kind of cache against a plain one. All are cold."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnc
from problems import COLD_BYTES, DECODE, TOLERANCES, TYPES, Problem, ours
from timing import OURS, Contender, Match, Matches, rotating

LATENT_DIM, LATENT_VALUE_DIM = 576, 512


def _cold(q: Tensor, arrays: dict[str, Tensor], **options: Any) -> Contender:
    count = math.ceil(COLD_BYTES / sum(x.nbytes for x in arrays.values()))
    copies = ({name: x.clone() for name, x in arrays.items()} for _ in range(count))
    return Contender(rotating([partial(attnc.attention, q, **copy, **options) for copy in copies]))


def _paged(problem: Problem, size: int) -> Contender:
    keys = problem.shape.keys
    order = torch.randperm(keys // size)
    k, v = (
        x[0].unflatten(1, (-1, size)).transpose(0, 1)[order].contiguous() for x in problem.caches[0]
    )
    table = order.argsort()[None].int().numpy()
    return _cold(problem.q, {"k": k, "v": v}, page_table=table, kv_lengths=[keys])


def _quantised(problem: Problem, dtype: Any, arithmetic: str) -> Contender:
    k, v = (attnc.quantize(x, dtype) for x in problem.caches[0])
    arrays = {"k": k, "v": v}
    if dtype == "i8":
        arrays = {"k": k[0], "k_scales": k[1], "v": v[0], "v_scales": v[1]}
    return _cold(problem.q, arrays, cache_dtype=dtype, arithmetic=arithmetic)


def _latent(heads: int, keys: int, chosen: int | None = None) -> Contender:
    """DeepSeek V3's cache in bf16, whose values are the start of its keys."""
    q = torch.randn(1, heads, 1, LATENT_DIM)
    k = torch.randn(1, 1, keys, LATENT_DIM).bfloat16()
    calls = []
    for _ in range(math.ceil(COLD_BYTES / k.nbytes)):
        copy = k.clone()
        attend = partial(attnc.attention, q, copy, copy[..., :LATENT_VALUE_DIM])
        if chosen is None:
            calls.append([attend])
        else:
            # The lists share no key, so each finds its own cold.
            lists = torch.randperm(keys).int().view(-1, 1, 1, 1, chosen)
            calls.append([partial(attend, indices=indices) for indices in lists])
    return Contender(rotating([call for turn in zip(*calls, strict=True) for call in turn]))


def serving() -> Matches:
    for type_name, dtype in TYPES.items():
        llama = Problem.of(replace(DECODE["Llama, 8192"], dtype=dtype))
        contenders = {OURS: _paged(llama, 16), f"contiguous {type_name}, Llama": ours(llama)}
        yield Match(f"Pages of 16, {type_name}", contenders, llama.expected(), TOLERANCES[dtype])

    for cache, tolerance in (("i8", 3e-2), ("q8_0", 3e-2), ("q4_0", 0.15)):
        for arithmetic in ("f32", "i8"):
            contenders = {OURS: _quantised(llama, cache, arithmetic), "bf16, Llama": ours(llama)}
            name = f"{cache} cache, {arithmetic} arithmetic"
            yield Match(name, contenders, llama.expected(), tolerance)

    for heads in (16, 128):
        contenders = {OURS: _latent(heads, 4096), "2,048 keys": _latent(heads, 2048)}
        flop = 2 * heads * 4096 * (LATENT_DIM + LATENT_VALUE_DIM)
        yield Match(f"Latent, {heads} heads, 4,096 keys", contenders, flop=flop)
        contenders = contenders | {OURS: _latent(heads, 65536, chosen=2048)}
        yield Match(f"Latent, {heads} heads, 2,048 of 65,536 keys", contenders)
