"""The operators `attnc::attention` and `attnc::attention_backward`, and their autograd."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from ..._gradients import DIFFERENTIABLE, PARAM
from ..._library import Library, Values
from ..._tensors import is_differentiated, needs_dispatcher
from . import batching, passes
from .call import Call, call_of
from .passes import Backward, flattened

DEVICES = ("cpu", "cuda")

Kernel = Callable[..., Any]

_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor] | None: "Tensor[]?",
    bool: "bool",
    int | None: "SymInt?",
    list[int] | None: "SymInt[]?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


def _declarations() -> Call:
    """Each field of `Call`, as a schema declares it."""
    texts: list[Any] = []
    for place, (name, kind) in enumerate(Call.__annotations__.items()):
        is_optional = place >= Call._fields.index("heads_inside")
        default = f"={Call._field_defaults[name]!r}" if is_optional else ""
        texts.append(f"{_SCHEMA_TYPES[kind]} {name}{default}")
    return Call(*texts)


def _with_lists(arguments: Sequence[Any]) -> Sequence[Any]:
    lists = filter(list.__instancecheck__, arguments)
    return *arguments, *itertools.chain.from_iterable(lists)


class _Operator:
    """As torch.library.custom_op, whose wrappers would add a fifth to a step on 128 tokens."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Any],
        results: str,
        *,
        kernel: Kernel,
        fake: Kernel,
        vmap: Kernel,
        node: Any,
    ) -> None:
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {results}")
        self.overload = getattr(torch.ops.attnc, name).default
        self._kernel, self._node = kernel, node
        for device in DEVICES:
            _LIBRARY.impl(name, _disable_dynamo(kernel), device.upper())
        _LIBRARY.impl(name, _disable_dynamo(functools.partial(self._at_autograd)), "Autograd")
        torch.library.register_fake(self.overload, fake, lib=_LIBRARY)
        torch.library.register_vmap(self.overload, functools.partial(vmap, self.overload))

    def __call__(self, *arguments: Any) -> Any:
        """Skips the dispatcher when it has nothing to add."""
        if torch.compiler.is_dynamo_compiling() or needs_dispatcher(torch, _with_lists(arguments)):
            return self.overload(*arguments)
        return self._recorded(self._kernel, arguments)

    def _recorded(self, run: Kernel, arguments: Sequence[Any]) -> Any:
        if is_differentiated(torch, arguments):
            return self._node.apply(run, *self._node.inputs(arguments))
        return run(*arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def _at_autograd(self, *arguments: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return self._recorded(self._below_autograd, arguments)
        # Each level of torch.func comes here in turn. A node turns gradients off while it runs,
        # but the outer levels must still record theirs.
        enabled = torch.is_grad_enabled()

        def outer_levels(*arguments: Any) -> Any:
            with (
                torch.set_grad_enabled(enabled),
                torch.autograd.forward_ad._set_fwd_grad_enabled(True),
            ):
                return self._below_autograd(*arguments)

        with enable_single_level_autograd_function():
            return self._recorded(outer_levels, arguments)


# Autograd guards only the tensors that it is given, so a node keeps a call in three parts: its
# tensors, its params and the other fields.
_KINDS = Call.__annotations__
_TENSORS = [name for name in Call._fields if _KINDS[name] in (Tensor, Tensor | None)]
_OTHERS = [name for name in Call._fields if name not in (*_TENSORS, "params")]
_tensors_in, _others_in = operator.attrgetter(*_TENSORS), operator.attrgetter(*_OTHERS)
_in_order = operator.itemgetter(*map([*_TENSORS, *_OTHERS, "params"].index, Call._fields))


def _beside(x: Any, gradient: Tensor) -> Tensor:
    return gradient.cpu() if x.is_cpu and not gradient.is_cpu else gradient


class _Node(_SingleLevelFunction):
    """Unlike an autograd.Function, it may run inside the dispatcher under torch.func."""

    @staticmethod
    def inputs(arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise NotImplementedError("an argument has a tangent, but attnc has no forward-mode AD")


class _Attention(_Node):
    @staticmethod
    def inputs(arguments: Sequence[Any]) -> Sequence[Any]:
        """Autograd does not look inside a list, so the params follow the whole call."""
        call = Call(*arguments)
        return *call, *(call.params or ())

    @staticmethod
    def forward(ctx: Any, run: Kernel, *arguments: Any) -> Any:
        call = Call(*arguments[: len(Call._fields)])
        results = run(*call)
        ctx.save_for_backward(*results, *_tensors_in(call), *(call.params or ()))
        ctx.others = _others_in(call)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[1:]
        if any(needed[len(DIFFERENTIABLE) : len(Call._fields)]):
            raise NotImplementedError(
                f"attnc has gradients only for {', '.join(DIFFERENTIABLE)} and params"
            )
        if not any(needed) or (d_out is None and d_lse is None):
            return (None,) * len(ctx.needs_input_grad)
        out, lse, *tensors = ctx.saved_tensors
        call = Call(
            *_in_order((*tensors[: len(_TENSORS)], *ctx.others, tensors[len(_TENSORS) :] or None))
        )
        d_out = torch.zeros_like(out) if d_out is None else d_out
        names = *Call._fields, *(PARAM + name for name in call.param_names.split())
        wrt = " ".join(itertools.compress(names, needed))
        gradients = iter(_backward(*flattened(Backward(d_out, out, lse, call, wrt, d_lse))))
        # Sinks and params may be on the host, though the call ran on a GPU.
        inputs = zip((*call, *(call.params or ())), needed, strict=True)
        return None, *(_beside(x, next(gradients)) if wanted else None for x, wanted in inputs)


class _AttentionBackward(_Node):
    """It raises, where once_differentiable would let a second derivative be silently 0."""

    @staticmethod
    def forward(_ctx: Any, run: Kernel, *arguments: Any) -> Any:
        return tuple(run(*arguments))

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError("attnc cannot differentiate twice")


_OWN: Any = (
    "Tensor d_out",
    "Tensor out",
    "Tensor lse",
    _declarations(),
    "str wrt",
    "Tensor? d_lse=None",
)

attention = _Operator(
    "attention",
    _declarations(),
    "(Tensor, Tensor)",
    kernel=passes.forward,
    fake=passes.fake_forward,
    vmap=batching.map_forward,
    node=_Attention,
)
"""Takes the fields of a `Call`, and gives the output and the log-sum-exp."""

_backward = _Operator(
    "attention_backward",
    flattened(Backward(*_OWN)),
    "Tensor[]",
    kernel=passes.backward,
    fake=passes.fake_backward,
    vmap=batching.map_backward,
    node=_AttentionBackward,
)


def attend(library: Library, q: Any, k: Any, v: Any, options: Values, params: Values) -> Any:
    """As `Library.attend`, but PyTorch sees the call."""
    return attention(*call_of(library, q, k, v, options, params))
