"""What the two operators compute on real tensors, and the shapes that they give on others."""

from typing import Any

import torch
from torch import Tensor

from ..._arrays import empty_heads
from ..._cache_types import width_of
from ..._gradients import empty_gradients
from ..._library import Values, library_named
from ..._results import empty_lse
from .call import Call, keywords_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _arguments(call: Call) -> tuple[Any, Any, Any, Values, Values]:
    return call["q"], call["k"], call["v"], *keywords_of(call)


def forward(call: Call) -> Any:
    native = library_named(call["library"]).native
    return native.attend(*_arguments(call), None, True, True)


def backward(call: Call) -> list[Tensor]:
    native = library_named(call["library"]).native
    results = call["out"], call["lse"], call["d_out"], call.get("d_lse")
    gradients = native.attend_backward(*_arguments(call), results, call["wrt"].split())
    return list(gradients.values())


def fake_forward(call: Call) -> tuple[Tensor, Tensor]:
    _check_shapes(call)
    _check_devices(call)
    q, dim = call["q"], width_of(call["v"], call.get("cache_dtype"))
    return empty_heads(q, (*q.shape[:3], dim), call.get("heads_inside", False)), empty_lse(q)


def fake_backward(call: Call) -> list[Tensor]:
    return list(empty_gradients(*_arguments(call), call["wrt"].split()).values())


def _check_shapes(call: Call) -> None:
    q, k, v = call["q"], call["k"], call["v"]
    if q.dtype not in _FLOATS:
        raise TypeError(f"q has type {q.dtype}; it must be float32, float16 or bfloat16")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must have 4 dimensions")
    dim = width_of(k, call.get("cache_dtype"))
    torch._check_value(
        q.shape[3] == dim, lambda: f"k has head dimension {dim}, but q has {q.shape[3]}"
    )
    torch._check_value(
        k.shape[2] == v.shape[2], lambda: f"v has {v.shape[2]} rows, but k has {k.shape[2]}"
    )


def _check_devices(call: Call) -> None:
    """One meta tensor sends the whole call here, which would return a real tensor unwritten."""
    device = call["q"].device
    for name, x in call.items():
        may_be_on_host = name not in ("k", "v", "mask")
        if isinstance(x, Tensor) and x.device != device and not (may_be_on_host and x.is_cpu):
            raise ValueError(f"{name} is on the device '{x.device}', but q is on '{device}'")
