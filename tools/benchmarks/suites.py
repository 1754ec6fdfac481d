"""What is raced against what."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

import attnc
import attnc.torch
import peers
from flex import flex
from minilm import i16_onnx, onnx
from pretrained import pretrained
from problems import (
    DECODE,
    LAYERS,
    PREFILL,
    RAGGED_LENGTHS,
    TOLERANCES,
    TYPES,
    Problem,
    Shape,
    ours,
    square,
)
from serving import serving
from shapes import drawn, shapes
from timing import OURS, OURS_IN_F32, Contender, Match, Matches, rotating

SPECS = Path(__file__).resolve().parents[2] / "examples" / "specs"


def _against(name: str, shape: Shape, others: Callable[[Problem], Any]) -> Match:
    problem = Problem.of(shape)
    contenders = {OURS: ours(problem), **dict(others(problem))}
    memory = shape.cache_bytes if shape.queries == 1 else 0
    return Match(name, contenders, problem.expected(), TOLERANCES[shape.dtype], shape.flop, memory)


def prefill() -> Matches:
    return (_against(name, shape, peers.all_peers) for name, shape in PREFILL.items())


def avx2() -> Matches:
    return (_against(name, shape, peers.pytorch) for name, shape in PREFILL.items())


def _narrow(arithmetic: str, dtype: torch.dtype, others: Callable[[Problem], Any]) -> Matches:
    tolerance = {"bf16": 8e-3, "i16": 2e-3, "i8": 3e-2}[arithmetic]
    for name, shape in PREFILL.items():
        problem = Problem.of(replace(shape, dtype=dtype))
        contenders = {
            OURS: ours(problem, arithmetic=arithmetic),
            OURS_IN_F32: ours(problem.to(torch.float32)),
            **dict(others(problem)),
        }
        yield Match(name, contenders, problem.expected(), tolerance, shape.flop, 0, arithmetic)


def bf16() -> Matches:
    return _narrow("bf16", torch.bfloat16, peers.all_peers)


def i16() -> Matches:
    """It is more exact than bf16, so its peers run in f32."""
    return _narrow("i16", torch.float32, peers.all_peers)


def _peers_in_both_types(problem: Problem) -> dict[str, Contender]:
    wide = peers.all_peers(problem.to(torch.float32))
    return peers.all_peers(problem) | {f"{name} (f32)": peer for name, peer in wide.items()}


def i8() -> Matches:
    """No peer has integer attention, and their fastest type depends on the CPU."""
    return _narrow("i8", torch.bfloat16, _peers_in_both_types)


def i16_avx2() -> Matches:
    return _narrow("i16", torch.float32, peers.pytorch)


def _step(attend: Callable[..., Tensor], inputs: list[Tensor], d_out: Tensor) -> Any:
    with torch.enable_grad():
        return torch.autograd.grad(attend(*inputs), inputs, d_out)


def _joined(gradients: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([each.flatten() for each in gradients])


def _training(type_name: str) -> Matches:
    """A forward and a backward pass, both through autograd."""
    for name, s in PREFILL.items():
        problem = Problem.of(replace(s, dtype=TYPES[type_name]))
        inputs = [x.requires_grad_() for x in (problem.q, *problem.caches[0])]
        d_out = torch.randn_like(problem.q)
        mine, theirs = (
            partial(f, is_causal=s.causal, enable_gqa=s.heads != s.kv_heads)
            for f in (attnc.torch.scaled_dot_product_attention, scaled_dot_product_attention)
        )
        forms: dict[str, Callable[..., Tensor]] = {OURS: mine, "PyTorch": theirs}
        if s.heads != s.kv_heads:
            forms["PyTorch (ungrouped)"] = partial(_with_repeated_keys, theirs)
        contenders = {
            who: Contender(partial(_step, f, inputs, d_out), _joined) for who, f in forms.items()
        }
        if type_name != "f32":
            wide = [x.detach().float().requires_grad_() for x in inputs]
            contenders[OURS_IN_F32] = Contender(partial(_step, mine, wide, d_out.float()), _joined)
        exact = _step(
            theirs, [x.detach().double().requires_grad_() for x in inputs], d_out.double()
        )
        tolerance = TOLERANCES[d_out.dtype]
        yield Match(name, contenders, _joined(exact), tolerance, 3.5 * s.flop, 0, type_name)


def training() -> Matches:
    return _training("f32")


def bf16_training() -> Matches:
    return _training("bf16")


def _with_repeated_keys(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)))


def _ragged(name: str, dtype: torch.dtype) -> Match:
    whole = replace(DECODE["Llama, 8192"], keys=sum(RAGGED_LENGTHS), dtype=dtype)
    problem = Problem.of(whole)
    q = torch.randn(len(RAGGED_LENGTHS), whole.heads, 1, whole.dim).to(dtype)
    folded = q.view(-1, 1, whole.kv_heads, whole.heads // whole.kv_heads, whole.dim)

    def one_by_one(queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = zip(queries, k.split(RAGGED_LENGTHS, 2), v.split(RAGGED_LENGTHS, 2), strict=True)
        return torch.cat([scaled_dot_product_attention(*part) for part in parts]).view(q.shape)

    together = partial(attnc.attention, q, kv_starts=np.cumsum([0, *RAGGED_LENGTHS]))
    forms: dict[str, Any] = {OURS: together, "PyTorch (ungrouped)": partial(one_by_one, folded)}
    contenders = {
        who: Contender(rotating([partial(f, k, v) for k, v in problem.caches]))
        for who, f in forms.items()
    }
    expected = one_by_one(folded.double(), *(x.double() for x in problem.caches[0]))
    return Match(name, contenders, expected, TOLERANCES[dtype], whole.flop, whole.cache_bytes)


def decode() -> Matches:
    for type_name, dtype in TYPES.items():
        for name, shape in DECODE.items():
            yield _against(f"{name}, {type_name}", replace(shape, dtype=dtype), peers.all_peers)
        yield _ragged(f"Llama, ragged, {type_name}", dtype)


def _torch_layer(x: Tensor, heads: int, qkv: peers.Linear, proj: peers.Linear) -> Tensor:
    q, k, v = qkv(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return proj(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def _layers(
    make: Callable[[attnc.torch.MultiHeadAttention], Any], type_name: str = "f32"
) -> Matches:
    """A peer may pack the weights ahead of time, as attnc does."""
    for name, (batch, length, d_model, heads) in LAYERS.items():
        module = attnc.torch.MultiHeadAttention(d_model, heads)
        x = torch.randn(batch, length, d_model)
        contenders = (
            {} if type_name == "f32" else {OURS_IN_F32: Contender(partial(make(module), x))}
        )
        module, x = module.to(TYPES[type_name]), x.to(TYPES[type_name])
        weights = (module.qkv.weight, module.proj.weight)
        contenders[OURS] = Contender(partial(make(module), x))
        forms = (peers.pytorch_linears(w, batch * length) for w in weights)
        for (who, qkv), (_, proj) in zip(*forms, strict=True):
            contenders[who] = Contender(partial(_torch_layer, x, heads, qkv, proj))
        exact = _torch_layer(
            x.double(), heads, *(partial(linear, weight=w.double()) for w in weights)
        )
        flop = (
            8 * batch * length * d_model**2
            + square(batch, heads, length, d_model // heads, True).flop
        )
        yield Match(name, contenders, exact, TOLERANCES[x.dtype], flop, 0, type_name)


def _packed_layer(m: attnc.torch.MultiHeadAttention) -> attnc.Layer:
    return attnc.Layer(m.qkv.weight, m.proj.weight, m.n_heads)


def layer() -> Matches:
    return _layers(_packed_layer)


def bf16_layer() -> Matches:
    return _layers(_packed_layer, type_name="bf16")


def _fused_copy(m: attnc.torch.MultiHeadAttention) -> attnc.torch.MultiHeadAttention:
    twin = copy.deepcopy(m)
    attnc.torch.fuse(twin)
    return twin


def module() -> Matches:
    return _layers(_fused_copy)


def heads() -> Matches:
    """GPT-2's layer without every other head, against the whole of it."""
    module = attnc.torch.MultiHeadAttention(768, 12)
    weights = attnc.LayerWeights(module.qkv.weight, module.proj.weight, 12)
    halves = {
        "pruned": weights.prune(range(0, 12, 2)).layer(),
        "gated": weights.layer(gates=[0, 1] * 6),
    }
    for length in (16, 1024):
        x = torch.randn(1, length, 768)
        whole = Contender(partial(weights.layer(), x))
        for name, half in halves.items():
            contenders = {OURS: Contender(partial(half, x)), "all 12 heads": whole}
            yield Match(f"6 heads {name}, {length} tokens", contenders)


def _masks() -> Iterator[tuple[str, Problem, Contender]]:
    problem = Problem.of(square(1, 4, 4096, 64))
    doc = torch.arange(4096, dtype=torch.int32) // 512
    rules: dict[str, tuple[str, dict[str, Any]]] = {
        "Window of 512": ("sliding_window", {"keep": 0}),
        "8 documents": ("documents", {"doc": doc}),
    }
    for name, (spec, params) in rules.items():
        attend = attnc.compile(SPECS / f"{spec}.toml").attention
        yield name, problem, Contender(partial(attend, problem.q, *problem.caches[0], **params))


def options() -> Matches:
    """attnc with a feature against attnc without it."""
    for name, problem, contender in _masks():
        causal = ours(replace(problem, shape=replace(problem.shape, causal=True)))
        yield Match(name, {OURS: contender, "causal, 4096": causal})

    plain = Problem.of(PREFILL["GPT-2, 1024"])
    variants = {
        "f16 prefill": Problem.of(replace(plain.shape, dtype=torch.float16)),
        "Q scaled by 30": replace(plain, q=30 * plain.q),
    }
    for name, variant in variants.items():
        yield Match(name, {OURS: ours(variant), "f32, GPT-2, 1024": ours(plain)})

    # Both do the same useful work.
    long, short = (
        Problem.of(square(1, heads, n, 64, causal=True)) for heads, n in ((1, 40960), (100, 4096))
    )
    yield Match("1 head of 40,960 tokens", {OURS: ours(long), "100 heads of 4,096": ours(short)})


def scaling() -> Matches:
    """One call that is ten times as large, against as many of GPT-2's as do the same work."""

    def step(batch: int, heads: int, length: int) -> Callable[[], Any]:
        q, k, v, d_out = torch.randn(4, batch, heads, length, 64)

        def both_passes() -> Any:
            out, lse = attnc.attention(q, k, v, causal=True, return_lse=True)
            return attnc.attention_backward(d_out, q, k, v, out, lse, causal=True)

        return both_passes

    def repeat(call: Callable[[], Any], times: int) -> None:
        for _ in range(times):
            call()

    for name, sizes, times in (
        ("10 times the batch", (10, 12, 1024), 10),
        ("10 times the heads", (1, 120, 1024), 10),
        ("10 times the length", (1, 12, 10240), 100),
    ):
        usual = Contender(partial(repeat, step(1, 12, 1024), times))
        yield Match(name, {OURS: Contender(step(*sizes)), f"{times} usual calls": usual})


def model() -> Matches:
    import transformers  # noqa: PLC0415

    attnc.torch.register_transformers()
    tokens = torch.randint(50000, (1, 1024))
    contenders = {}
    for name, implementation in ((OURS, "attnc"), ("sdpa", "sdpa")):
        gpt2 = transformers.AutoModel.from_pretrained(
            "openai-community/gpt2", attn_implementation=implementation
        )
        contenders[name] = Contender(
            partial(gpt2, tokens, use_cache=False), lambda output: output[0]
        )
    yield Match("GPT-2 forward, 1024", contenders, contenders["sdpa"].run()[0], 1e-4)


def overhead() -> Matches:
    """The microbenchmark `smallest_call` is the same call from C."""
    x = torch.randn(1, 1, 1, 32)
    forms: dict[str, tuple[Any, Any]] = {
        "NumPy arrays": (x.numpy(), {}),
        "PyTorch arrays": (x, {}),
        "PyTorch arrays and out": (x, {"out": torch.empty_like(x)}),
    }
    for name, (array, given) in forms.items():
        contenders = {
            OURS: Contender(partial(attnc.attention, array, array, array, **given)),
            "PyTorch": Contender(partial(scaled_dot_product_attention, x, x, x)),
        }
        yield Match(f"One query and key, {name}", contenders, x)


SUITES: dict[str, Callable[[], Matches]] = {
    suite.__name__: suite
    for suite in (
        prefill,
        shapes,
        drawn,
        bf16,
        i16,
        i8,
        training,
        bf16_training,
        decode,
        serving,
        layer,
        bf16_layer,
        pretrained,
        module,
        heads,
        flex,
        options,
        scaling,
        avx2,
        i16_avx2,
        model,
        onnx,
        i16_onnx,
        overhead,
    )
}
