"""The operators `attnc::attention` and `attnc::attention_backward`, and their autograd.

torch.library's own autograd cannot run under torch.func, so this needs some private names.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from ... import _native
from ..._gradients import DIFFERENTIABLE, PARAM
from ..._library import Library, Values, library_named
from ..._tensors import is_differentiated
from . import batching, composite, passes
from .call import PARAMETERS, Call, arguments_of, call_from, call_of

DEVICES = ("cpu", "cuda")

Kernel = Callable[[Call], Any]

_LIBRARY = torch.library.Library("attnc", "FRAGMENT")


class _Operator:
    def __init__(
        self,
        name: str,
        parameters: Mapping[str, str],
        results: str,
        *,
        kernel: Kernel,
        fake: Kernel,
        node: Any,
    ) -> None:
        _LIBRARY.define(f"{name}({', '.join(parameters.values())}) -> {results}")
        self.overload = getattr(torch.ops.attnc, name).default
        self._kernel, self._node = kernel, node

        def by_position(run: Kernel) -> Callable[..., Any]:
            return lambda *arguments: run(call_from(parameters, arguments))

        def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
            call = call_from(parameters, batching.leading(arguments, axes, info.batch_size))
            each = batching.mapped(self._dispatched, call)
            return (each if results == "Tensor[]" else tuple(each)), 0

        for device in DEVICES:
            _LIBRARY.impl(name, _disable_dynamo(by_position(kernel)), device.upper())
        _LIBRARY.impl(name, _disable_dynamo(by_position(self._at_autograd)), "Autograd")
        torch.library.register_fake(self.overload, by_position(fake), lib=_LIBRARY)
        torch.library.register_vmap(self.overload, vmap)

    def __call__(self, call: Call) -> Any:
        """Skips the dispatcher when it has nothing to add."""
        if torch.compiler.is_dynamo_compiling() or _native.needs_dispatcher(call.values()):
            return self._dispatched(call)
        return self._recorded(self._kernel, call)

    def _dispatched(self, call: Call) -> Any:
        return self.overload(**arguments_of(call))

    def _recorded(self, run: Kernel, call: Call) -> Any:
        if not is_differentiated(torch, call.values()):
            return run(call)
        # Autograd follows and guards only the tensors that it is given one by one.
        tensors = {name: x for name, x in call.items() if isinstance(x, Tensor)}
        others = {name: x for name, x in call.items() if name not in tensors}
        return self._node.apply(run, others, tuple(tensors), *tensors.values())

    def _below_autograd(self, call: Call) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self._dispatched(call)

    def _at_autograd(self, call: Call) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return self._recorded(self._below_autograd, call)
        # Each level of torch.func comes here in turn. A node turns gradients off while it runs,
        # but the outer levels must still record theirs.
        enabled = torch.is_grad_enabled()

        def outer_levels(call: Call) -> Any:
            with (
                torch.set_grad_enabled(enabled),
                torch.autograd.forward_ad._set_fwd_grad_enabled(True),
            ):
                return self._below_autograd(call)

        with enable_single_level_autograd_function():
            return self._recorded(outer_levels, call)


def _beside(x: Any, gradient: Tensor) -> Tensor:
    """Sinks and params may be on the host, though the call ran on a GPU."""
    return gradient.cpu() if x.is_cpu and not gradient.is_cpu else gradient


def _leaves_to_pytorch(call: Call, what: str) -> bool:
    if on_decline := library_named(call["library"]).on_decline:
        on_decline(what)
    return on_decline is not None


class _Node(_SingleLevelFunction):
    """Unlike an autograd.Function, it may run inside the dispatcher under torch.func."""

    @staticmethod
    def forward(_ctx: Any, run: Kernel, others: Call, names: Any, *tensors: Tensor) -> Any:
        return tuple(run(others | dict(zip(names, tensors, strict=True))))

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise NotImplementedError("an argument has a tangent, but attnc has no forward-mode AD")


class _Attention(_Node):
    @staticmethod
    def forward(ctx: Any, run: Kernel, others: Call, names: Any, *tensors: Tensor) -> Any:
        results = _Node.forward(ctx, run, others, names, *tensors)
        ctx.save_for_backward(*results, *tensors)
        ctx.others, ctx.names = others, names
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        needs = zip(ctx.names, ctx.needs_input_grad[3:], strict=True)
        wrt = [name for name, is_needed in needs if is_needed]
        if not all(name in DIFFERENTIABLE or name.startswith(PARAM) for name in wrt):
            raise NotImplementedError(
                f"attnc has gradients only for {', '.join(DIFFERENTIABLE)} and params"
            )
        if not wrt or (d_out is None and d_lse is None):
            return (None,) * len(ctx.needs_input_grad)
        call = ctx.others | dict(zip(("out", "lse", *ctx.names), ctx.saved_tensors, strict=True))
        call["d_out"] = torch.zeros_like(call["out"]) if d_out is None else d_out
        call |= {"d_lse": d_lse, "wrt": " ".join(wrt)}
        # autograd's own vmap, as in is_grads_batched, cannot map attnc's operator.
        is_batched = torch._C._functorch.is_legacy_batchedtensor(call["d_out"])
        is_left = is_batched and _leaves_to_pytorch(call, "batched gradients")
        results = composite.gradients(call) if is_left else _backward(call)
        gradients = {n: _beside(call[n], x) for n, x in zip(wrt, results, strict=True)}
        return None, None, None, *map(gradients.get, ctx.names)


class _AttentionBackward(_Node):
    """It may raise, where once_differentiable would let a second derivative be silently 0."""

    @staticmethod
    def forward(ctx: Any, run: Kernel, others: Call, names: Any, *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.others, ctx.names = others, names
        return _Node.forward(ctx, run, others, names, *tensors)

    @staticmethod
    def backward(ctx: Any, *d_gradients: Tensor) -> Any:
        if not _leaves_to_pytorch(ctx.others, "second derivative"):
            raise NotImplementedError("attnc cannot differentiate twice")
        call = ctx.others | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return None, None, None, *map(composite.second_gradients(call, d_gradients).get, ctx.names)


attention = _Operator(
    "attention",
    PARAMETERS,
    "(Tensor, Tensor)",
    kernel=passes.forward,
    fake=passes.fake_forward,
    node=_Attention,
)

_backward = _Operator(
    "attention_backward",
    {name: f"Tensor {name}" for name in ("out", "lse", "d_out")}
    | {"wrt": "str wrt", **PARAMETERS, "d_lse": "Tensor? d_lse=None"},
    "Tensor[]",
    kernel=passes.backward,
    fake=passes.fake_backward,
    node=_AttentionBackward,
)


def attend(library: Library, q: Any, k: Any, v: Any, options: Values, params: Values) -> Any:
    """Gives the output and the log-sum-exp, by a call that PyTorch sees."""
    return attention(call_of(library, q, k, v, options, params))
