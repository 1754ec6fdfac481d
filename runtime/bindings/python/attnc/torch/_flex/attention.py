"""PyTorch's flex_attention."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .._attention import autocast
from .._operators import require_tensors
from .blocks import Blocks, blocks_of
from .program import TYPES, prepare, run
from .tape import Tape

# These choose among Triton's kernels and schedules, so none of them changes a result.
_HINTS = frozenset(
    [*flex.FlexKernelOptions.__annotations__, "SPLIT_KV", "IS_DIVISIBLE", "FLOAT32_PRECISION"]
)

# The log-sum-exp of scores that are this much larger is their maximum, to within 2e-8.
_SHARPNESS = 2.0**30


def _record_and_run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask_mod: Any,
    blocks: Blocks | None,
    scale: float | None,
    with_lse: bool,
) -> Any:
    tape = Tape(q.device, lifts=True, beside=(q, k, v))
    key = prepare(tuple(tape.record(score_mod, mask_mod, blocks)), operator.index(q.shape[3]))
    captured = tape.captured
    tensors = [x for x in (q, k, v, *captured) if isinstance(x, Tensor)]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if torch.compiler.is_dynamo_compiling():
        # Dynamo keeps a real symbolic only while a tensor is multiplied by it.
        one = torch.ones((), dtype=torch.float32, device="cpu")
        captured = [one * x if isinstance(x, float) else x for x in captured]
    return run(key, q, k, v, scale, trains, with_lse, *captured)


_without_dynamo = torch.compiler.disable(_record_and_run)


def _attend(*arguments: Any) -> Any:
    # Dynamo must follow all of a recording or none. At a graph break in a loop it gives this frame
    # up, which then runs the other way.
    for way in [_record_and_run if torch.compiler.is_dynamo_compiling() else _without_dynamo]:
        results = way(*arguments)
    return results


def _check_hints(options: Mapping[str, Any]) -> None:
    for name in options:
        if name.removeprefix("fwd_").removeprefix("bwd_") not in _HINTS:
            raise ValueError(f"kernel_options has {name!r}, which is not one of FlexAttention's")


def _checked(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    require_tensors(query=query, key=key, value=value)
    query, key, value = autocast(query), autocast(key), autocast(value)
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("query, key and value must each have 4 dimensions")
    if query.dtype not in TYPES or not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"query, key and value have the types {query.dtype}, {key.dtype} and {value.dtype}; "
            "they must all be float32, float16 or bfloat16"
        )
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True"
        )
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    return query, key, value


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with a backward pass on the CPU.

    `mask_mod` takes the place of `block_mask`, which attnc does not need. The first call on a
    variant compiles it, as `attnc.compile` does. Captured tensors may change from call to call, and
    those of a score_mod get gradients.
    """
    q, k, v = _checked(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; use AuxRequest(lse=True)")
    if kernel_options:
        _check_hints(kernel_options)
    blocks = None
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("block_mask and mask_mod are both given; join them with and_masks")
        blocks, mask_mod = blocks_of(block_mask, q, k), block_mask.mask_mod
    if return_aux is None:
        return _attend(q, k, v, score_mod, mask_mod, blocks, scale, bool(return_lse))

    def sharpened(score: Any, *position: Any) -> Any:
        score = score if score_mod is None else score_mod(score, *position)
        return (score.float() if isinstance(score, Tensor) else score) * _SHARPNESS

    out, lse = _attend(q, k, v, score_mod, mask_mod, blocks, scale, True)
    peaks = None
    if return_aux.max_scores:
        with torch.no_grad():
            peaks = _attend(q, k, v, sharpened, mask_mod, blocks, scale, True)[1] / _SHARPNESS
            # Where that overflows, the two are equal already.
            peaks = torch.where(peaks.isfinite(), peaks, lse)
    return out, flex.AuxOutput(lse if return_aux.lse else None, peaks)
