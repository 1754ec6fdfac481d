"""The kernels of PyTorch's scaled_dot_product_attention, which take a call or decline it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.backends.cuda import flash_sdp_enabled
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..._kernels import STOCK, Kernels
from ..._library import STOCK_LIBRARY, Library, Values
from ..._native import fused_layout, needs_dispatcher
from ..._tensors import may_have_tangents
from .._attention import Settings, attend_dense
from .._limits import shortfall
from .._nested import attend_nested
from .._operators import dropout_options
from . import checkpoints, sharded, state
from .copies import mask_to_save, writable
from .layouts import follows_query, stored_like

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_NATIVE = STOCK_LIBRARY.native

# This is the operator's `decompose`, less a look-up by name on each call.
_by_pytorch: Callable[..., Tensor] = functools.partial(
    _OPERATOR._op_dk, torch.DispatchKey.CompositeImplicitAutograd
)

# These are results of `fused_layout`.
_HEADS_INSIDE, _OTHER_ORDER = 1, 2


class _InGraph:
    """A compiled graph outlives the switch, so it reads the options each time that it runs."""

    def attend(self, q: Any, k: Any, v: Any, options: Values, *rest: Any) -> Any:
        result = _NATIVE.attend(q, k, v, options | (state.options or {}), *rest)
        if result is not None:
            state.count(state.TAKEN)
        return result

    def attend_backward(self, q: Any, k: Any, v: Any, options: Values, *rest: Any) -> Any:
        return _NATIVE.attend_backward(q, k, v, options | (state.options or {}), *rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(_NATIVE, name)


_EAGER = Kernels(Library(_NATIVE, "switch", on_decline=state.count))
_COMPILED = Kernels(Library(_InGraph(), "compiled-switch"))  # type: ignore[arg-type]


class _Call(NamedTuple):
    """The names are those of PyTorch's function."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """An ordinary call needs few checks, and without gradients it goes straight to native code."""
    if (
        (chosen := state.options) is not None
        and (layout := fused_layout(query, key, value, mask, enable_gqa)) is not None
        and (mask is None or not (causal or mask.requires_grad))
        and flash_sdp_enabled()
    ):
        options = {"mask": mask, "causal": causal, "scale": scale, "q_offset": 0, **chosen}
        options["heads_inside"] = layout == _HEADS_INSIDE and not dropout
        given = torch.empty_like(query) if layout == _OTHER_ORDER and not dropout else None
        out: Tensor | None = None
        try:
            if not dropout:
                out = _NATIVE.attend(query, key, value, options, {}, given, False, False)
            if out is None and _only_autograd_watches():
                options |= dropout_options(dropout, query, key, value) if dropout else {}
                options["mask"] = mask_to_save(mask, query, key, value)
                out = _EAGER._attend(query, key, value, options, {}, given)
        except ValueError:
            pass  # The general path finds the fault again, and declines the call.
        if out is not None:
            state.count(state.TAKEN)
            return writable(out) if dropout else out
    out = _offer(_Call(query, key, value, mask, dropout, causal, scale, enable_gqa))
    if out is None:
        out = _by_pytorch(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )
    return out


def attend_mapped(
    own: Callable[..., Tensor], keys: Any, *arguments: Any, **keywords: Any
) -> Tensor:
    """Under torch.vmap, PyTorch would choose one of its kernels before autograd sees the call."""
    result = _offer(_Call(*arguments, **keywords))
    return own(keys, *arguments, **keywords) if result is None else result


def attend_in_inference_mode(
    own: Callable[..., Tensor], keys: Any, *arguments: Any, **keywords: Any
) -> Tensor:
    """Without autograd, DTensor and the compiler would choose one of PyTorch's kernels."""
    call = _Call(*arguments, **keywords)
    result = _offer(call) if sharded.is_sharded(call.query) or _is_compiling() else None
    return own(keys, *arguments, **keywords) if result is None else result


def attend_jagged(own: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """If a batch axis is the ragged one, PyTorch makes a dense call, which the switch then sees."""
    call = _Call(*arguments, **keywords)
    result = _offer(call) if getattr(call.query, "_ragged_idx", 1) > 1 else None
    return own(*arguments, **keywords) if result is None else result


def _offer(call: _Call) -> Tensor | None:
    """Returns attnc's result, or None if PyTorch must make the call."""
    if (chosen := state.options) is None:
        return None
    try:
        if not (reason := _reason_to_decline(call)):
            return _take(call, chosen)
    except (IndexError, TypeError, ValueError):
        reason = state.INVALID
    state.count(reason)
    return None


def _only_autograd_watches() -> bool:
    return not (needs_dispatcher(()) or may_have_tangents(torch) or checkpoints.repeats_pytorch())


def _is_compiling() -> bool:
    return CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def _has_own_operators(x: Tensor | None) -> bool:
    return (
        x is not None
        and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not x.is_nested
        and not (isinstance(x, (FakeTensor, FunctionalTensor)) and _is_compiling())
    )


def _reason_to_decline(call: _Call) -> str | None:
    if not call.query.is_cpu:
        return f"device {call.query.device.type}"
    if reason := shortfall(call.query, call.value):
        return reason
    if not flash_sdp_enabled():
        return "sdpa_kernel"
    if checkpoints.repeats_pytorch():
        return "checkpoint from before the switch"
    return _who_needs_pytorchs_operators(call[:4]) if needs_dispatcher(call[:4]) else None


def _who_needs_pytorchs_operators(tensors: tuple[Any, ...]) -> str | None:
    for mode in _get_current_dispatch_mode_stack():
        # A saved graph must load without attnc, and the counter knows only PyTorch's operators.
        if mode.is_infra_mode() and not _is_compiling():
            return "tracing"
        if type(mode).__module__ == "torch.utils.flop_counter":
            return "counting FLOPs"
    if any(map(_has_own_operators, tensors)) and not sharded.are_sharded(*tensors):
        return "tensor subclass"
    return None


def _take(call: _Call, chosen: Values) -> Tensor:
    query, key, value, mask = call[:4]
    if sharded.is_sharded(query):
        rest = functools.partial(_OPERATOR, **dict(zip(call._fields[4:], call[4:], strict=True)))
        return sharded.attend(rest, query, key, value, mask, call.enable_gqa)
    if _is_compiling():
        return _compute(call, _COMPILED, {})
    if mask is not None:
        call = call._replace(attn_mask=mask_to_save(mask, query, key, value))
    out = _compute(call, STOCK if query.is_nested else _EAGER, chosen)
    state.count(state.TAKEN)
    return out


def _compute(call: _Call, kernels: Kernels, chosen: Values) -> Tensor:
    query, key, value, mask, dropout, causal, scale, enable_gqa = call
    options: Values = {"mask": mask, "causal": causal, "scale": scale, "q_offset": 0, **chosen}
    settings = Settings(enable_gqa, dropout, kernels, {})
    if query.is_nested:
        if mask is not None:
            raise ValueError("nested tensors take no mask")
        options["heads_inside"] = query.layout == torch.jagged
        return attend_nested(
            functools.partial(attend_dense, settings, **options), query, key, value
        )
    if not follows_query(query, key, value, mask, dropout, causal, enable_gqa):
        return writable(attend_dense(settings, query, key, value, heads_inside=False, **options))
    return stored_like(query, attend_dense(settings, query, key, value, **options))
