"""PyTorch's flex_attention."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from ..._compile import compile as compile_spec
from ..._kernels import STOCK, Kernels
from .._ops.call import Call
from ..._tensors import needs_gradient
from .._attention import autocast
from .._operators import attention, require_tensors
from .blocks import mask_of
from .tape import FindSymbols, Tape
from .variant import Recording, Variant, record, variant_of

_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# These choose among Triton's kernels and schedules, so none of them changes a result.
_HINTS = frozenset(
    [*flex.FlexKernelOptions.__annotations__, "SPLIT_KV", "IS_DIVISIBLE", "FLOAT32_PRECISION"]
)

# The log-sum-exp of scores that are this much larger is their maximum, to within 2e-8.
_SHARPNESS = 2.0**30


@functools.lru_cache(maxsize=1024)
def _kernels_for(
    variant: Variant, dim: int, value_dim: int, dtype: torch.dtype, trains: bool, cuda: bool
) -> Kernels:
    if not variant.roots:
        return STOCK
    keys = {
        "name": '"flex"',
        "head_dim": str(dim),
        "value_dim": str(value_dim),
        "dtype": f'"{_TYPES[dtype]}"',
        "backward": "true" if trains else "false",
    }
    names = [f"p{n}" for n in range(max(variant.used, default=0) + 1)]
    return compile_spec(text=variant.text(keys, names, {}), cuda=cuda)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _library_for(recording: Recording, *signature: Any) -> tuple[str, tuple[int, ...]]:
    variant = variant_of(recording)
    return _kernels_for(variant, *signature)._library.key, tuple(variant.used)


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.scalar_tensor(x, dtype=torch.float32 if isinstance(x, float) else torch.int64)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask_mod: Any,
    scale: float | None,
    with_lse: bool,
) -> Any:
    tape = Tape(q.device, lifts=True)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        with FindSymbols():
            recording = record(tape, score_mod, mask_mod)
    else:
        recording = record(tape, score_mod, mask_mod)
    trains = any(map(needs_gradient, (q, k, v, *tape.captured)))
    signature = operator.index(q.shape[3]), operator.index(v.shape[3]), q.dtype, trains, q.is_cuda
    if is_compiling:
        # Dynamo has followed the recording, so its guards cover all that the functions read.
        library, used = _library_for(recording, *signature)
        names = " ".join([f"p{n}" for n in used])
        values = [_as_tensor(tape.captured[n]) for n in used] or None
        results = attention(
            *Call(q, k, v, scale=scale, library=library, param_names=names, params=values)
        )
        return results if with_lse else results[0]
    variant = variant_of(recording)
    variant.check((*q.shape[:3], k.shape[2]), tape.captured)
    keywords = {f"p{n}": tape.captured[n] for n in variant.used}
    if scale is not None:
        keywords["scale"] = scale
    return _kernels_for(variant, *signature).attention(q, k, v, return_lse=with_lse, **keywords)  # type: ignore[call-overload]


def _check_hints(options: Mapping[str, Any]) -> None:
    for name in options:
        if name.removeprefix("fwd_").removeprefix("bwd_") not in _HINTS:
            raise ValueError(f"kernel_options has {name!r}, which is not one of FlexAttention's")
    if (backend := options.get("BACKEND", "AUTO")) not in get_args(flex._Backend):
        raise ValueError(f"kernel_options has the unknown BACKEND {backend!r}")


def _checked(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    require_tensors(query=query, key=key, value=value)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError("query, key and value must each have 4 dimensions")
    if query.dtype not in _TYPES or not query.dtype == key.dtype == value.dtype:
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
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("block_mask and mask_mod are both given; join them with and_masks")
        mask_mod = mask_of(block_mask, q, k)
    if return_aux is None:
        return _attend(q, k, v, score_mod, mask_mod, scale, bool(return_lse))

    def sharpened(score: Any, *position: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *position)) * _SHARPNESS

    out, lse = _attend(q, k, v, score_mod, mask_mod, scale, True)
    peaks = None
    if return_aux.max_scores:
        with torch.no_grad():
            peaks = _attend(q, k, v, sharpened, mask_mod, scale, True)[1] / _SHARPNESS
            # Where that overflows, the two are equal already.
            peaks = torch.where(peaks.isfinite(), peaks, lse)
    return out, flex.AuxOutput(lse if return_aux.lse else None, peaks)
