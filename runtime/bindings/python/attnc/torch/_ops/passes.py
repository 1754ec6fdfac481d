"""What the two operators compute on real tensors, and the shapes that they give on others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._arrays import empty, empty_stored_as
from ..._cache_types import width_of
from ..._gradients import empty_gradients
from ..._library import library_named
from .call import Call, keywords_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SPLIT = Call._fields.index("heads_inside")


class Backward(NamedTuple):
    """The arguments of `attnc::attention_backward`."""

    d_out: Tensor
    out: Tensor
    lse: Tensor
    call: Call
    wrt: str
    """The names of the gradients that are wanted, with spaces between."""
    d_lse: Tensor | None = None


def flattened(b: Backward) -> tuple[Any, ...]:
    """In the operator's order, where the fields that have defaults come last."""
    return b.d_out, b.out, b.lse, *b.call[:_SPLIT], b.wrt, b.d_lse, *b.call[_SPLIT:]


def backward_of(d_out: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Backward:
    """The inverse of `flattened`. The dispatcher drops trailing defaults."""
    call = Call(*rest[:_SPLIT], *rest[_SPLIT + 2 :])
    return Backward(d_out, out, lse, call, *rest[_SPLIT : _SPLIT + 2])


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    return library_named(call.library).attend(
        call.q, call.k, call.v, *keywords_of(call), heads_inside=call.heads_inside
    )


def backward(*arguments: Any) -> list[Tensor]:
    d_out, out, lse, call, wrt, d_lse = backward_of(*arguments)
    gradients = library_named(call.library).attend_backward(
        call.q,
        call.k,
        call.v,
        *keywords_of(call),
        results=(out, lse),
        d_results=(d_out, d_lse),
        wrt=wrt.split(),
    )
    return list(gradients.values())


def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    _check_shapes(call)
    _check_devices(call)
    out = empty_stored_as(call.q, width_of(call.v, call.cache_dtype), call.heads_inside)
    return out, empty(call.q, call.q.shape[:3], float32=True)


def fake_backward(*arguments: Any) -> list[Tensor]:
    b = backward_of(*arguments)
    return list(empty_gradients(b.call._asdict(), keywords_of(b.call)[1], b.wrt.split()).values())


def _check_shapes(call: Call) -> None:
    q, k, v = call[:3]
    if q.dtype not in _FLOATS:
        raise TypeError(f"q has type {q.dtype}; it must be float32, float16 or bfloat16")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must have 4 dimensions")
    dim = width_of(k, call.cache_dtype)
    torch._check_value(
        q.shape[3] == dim, lambda: f"k has head dimension {dim}, but q has {q.shape[3]}"
    )
    torch._check_value(
        k.shape[2] == v.shape[2], lambda: f"v has {v.shape[2]} rows, but k has {k.shape[2]}"
    )


def _check_devices(call: Call) -> None:
    """One meta tensor sends the whole call here, which would return a real tensor unwritten."""
    params = zip(call.param_names.split(), call.params or (), strict=True)
    for name, x in (*call._asdict().items(), *params):
        may_be_on_host = name not in ("k", "v", "mask")
        if (
            isinstance(x, Tensor)
            and x.device != call.q.device
            and not (may_be_on_host and x.is_cpu)
        ):
            raise ValueError(f"{name} is on the device '{x.device}', but q is on '{call.q.device}'")
