"""What every fused module has: a layer that is checked, kept current, and run in its place."""

import abc
import contextlib
import uuid
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from ..._layers.config import Fields
from ..._layers.layer import Layer
from .._projections import is_intercepted, is_ordinary
from .._switch import state
from .._switch.control import enable
from .calls import Call, Options, attend, attend_under_autograd
from .classes import Swapped, own_class
from .masks import DeclinedError
from .watch import Watch, plain_parameters, require_plain
from .weights import Store, Tensors, Views, exclusively, mode_of, unpack

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_TOLERANCE = 2e-4


class Recipe(NamedTuple):
    """How a module's parameters make a layer."""

    projections: list[str]
    parameters: list[str]
    views: Views


class Fusion(abc.ABC):
    """A fused module holds one, and passes itself to each method, so that there is no cycle."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.handle = ""
        """It names the module in a compiled graph."""
        self.outputs = 1
        """How many the module returns."""
        self._store: Store | None = None
        self._watch: Watch | None = None
        self._parameters: list[nn.Parameter] = []
        self._mismatch: str | None = None

    @abc.abstractmethod
    def recipe(self, module: Any) -> Recipe: ...

    @abc.abstractmethod
    def settings(self, module: Any, parameters: Tensors) -> tuple[Fields, Fields]:
        """The layer's fields that the reader gave, and its options."""

    @abc.abstractmethod
    def examples(self, module: Any, layer: Layer, x: Tensor) -> Iterator[Arguments]:
        """Calls on `x` to check the layer by. The first that the module takes is used."""

    @abc.abstractmethod
    def read(self, module: Any, *args: Any, **kwargs: Any) -> Call: ...

    @abc.abstractmethod
    def finish(self, module: Any, call: Call, y: Tensor, args: Any, kwargs: Any) -> Any:
        """Returns what the module would."""

    def arithmetic(self, _module: Any) -> str | None:
        return self.options.arithmetic

    def prepare(self, _call: Call) -> None:  # noqa: B027
        """Sees each call before the layer is fetched."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own parameters, on its first call."""
        return vars(self) | {"_store": None, "_watch": None, "_parameters": []}

    def release(self) -> None:
        if self._store is not None:
            self._store.give_back()
        self._store, self._watch, self._parameters = None, None, []

    def _current(self, module: nn.Module) -> Layer | None:
        store, watch = self._store, self._watch
        return store.layer if store and watch and watch.is_intact(module) else None

    def layer_of(self, module: nn.Module) -> Layer:
        if layer := self._current(module):
            return layer
        with exclusively():
            return self._current(module) or self._pack(module)

    def _pack(self, module: nn.Module) -> Layer:
        self.release()
        if self._mismatch:
            raise DeclinedError(self._mismatch)
        unpack(*module.parameters())
        recipe = self.recipe(module)
        require_plain(module, recipe.projections)
        parameters = plain_parameters(module, recipe.parameters)
        try:
            values = {name: _aligned(each.detach()) for name, each in parameters.items()}
            weights = {
                name: view.flatten(0, -2) if name.endswith("weight") else view.flatten()
                for name, view in recipe.views(values).items()
            }
            settings = self.settings(module, values)
            layer = Layer._from_fields(*settings, weights, None)
            self._check(module, layer, weights)
            if arithmetic := self.arithmetic(module):
                layer = Layer._from_fields(*settings, weights, arithmetic)
        except (RuntimeError, TypeError, ValueError) as failure:
            self._mismatch = str(failure)
            raise DeclinedError(self._mismatch) from None
        self._parameters = list(parameters.values())
        self._store, self._watch = Store(layer, parameters, recipe.views), Watch(module)
        return layer

    def _check(self, module: nn.Module, layer: Layer, weights: Tensors) -> None:
        """Compares in f32. The queries are about 1 in size, so that the softmax has a shape."""
        first = next(w for name, w in weights.items() if w.shape[-1] == layer.d_model)
        size = first[:16].float().norm(dim=1).mean().clamp(1e-3, 1e3)
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(2, 6, layer.d_model, generator=generator, dtype=torch.float32) / size
        with _in_f32(module):
            args, kwargs, expected = self._run_example(module, layer, x)
            self.outputs = len(expected) if isinstance(expected, tuple) else 1
            call = self.read(module, *args, **kwargs)
            y = attend(layer, call, self.options._replace(tolerance=None, skip_padding=False))
            actual = self.finish(module, call, y, args, kwargs)
        if isinstance(expected, tuple):
            actual, expected = actual[0], expected[0]
        error = (actual - expected).norm()
        if not error <= _TOLERANCE * expected.norm():
            raise DeclinedError(f"attnc's layer differs from it by {error / expected.norm():.1g}")

    def _run_example(self, module: nn.Module, layer: Layer, x: Tensor) -> Any:
        failure = None
        for args, kwargs in self.examples(module, layer, x):
            try:
                return args, kwargs, own_class(module).forward(module, *args, **kwargs)
            except (RuntimeError, TypeError, ValueError) as each:
                failure = failure or each
        raise DeclinedError(f"it could not be checked: {failure}")

    def run(self, module: nn.Module, call: Call) -> Tensor:
        x = call.x
        if not (is_ordinary(x) and x.is_cpu) or is_intercepted(x) or torch._C._is_tracing():
            raise DeclinedError("its input is not plain memory on the CPU, or is being traced")
        if module.training and _has_dropout(module):
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "a fused layer cannot train; call model.eval(), or attnc.torch.unfuse(model)"
                )
            raise DeclinedError("it is in training mode, with dropout")
        self.prepare(call)
        layer = self.layer_of(module)
        if not torch.is_grad_enabled():
            return attend(layer, call, self.options)
        trains = any(each.requires_grad for each in self._parameters)
        return attend_under_autograd(layer, call, self.options, trains=trains)

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            call = self.read(module, *args, **kwargs)
            y = self.run(module, call)
        except DeclinedError as reason:
            name = own_class(module).__name__
            warnings.warn(f"attnc leaves a call of {name} to PyTorch: {reason}", stacklevel=2)
        else:
            return self.finish(module, call, _autocast(y), args, kwargs)
        self.release()
        return own_class(module).forward(module, *args, **kwargs)

    def traced_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A cache is no tensor, so a call that has one runs outside the graph."""
        if torch.compiler.is_exporting():
            raise RuntimeError("a fused model cannot be exported; call attnc.torch.unfuse(model)")
        try:
            call = self.read(module, *args, **kwargs)
        except DeclinedError:
            call = None
        if (
            call is None
            or call.cache is not None
            or torch.is_grad_enabled()
            or not call.x.is_cpu
            or (module.training and _has_dropout(module))
        ):
            return _outside_graph(self, module, args, kwargs)
        y = _run_by_handle(self.handle, *call[:-1])
        return self.finish(module, call, _autocast(y), args, kwargs)


_outside_graph = _disable_dynamo(Fusion.forward)
_by_handle: weakref.WeakValueDictionary[str, "Fused"] = weakref.WeakValueDictionary()


class Fused(Swapped):
    """It goes before a module's own class."""

    _fusion: Fusion

    def adopt(self, fusion: Fusion) -> None:
        self._fusion, fusion.handle = fusion, uuid.uuid4().hex
        _by_handle[fusion.handle] = self

    def __setstate__(self, saved: Any) -> None:
        super().__setstate__(saved)  # type: ignore[no-untyped-call]
        twin = object.__new__(type(self._fusion))  # A shallow copy must not share it.
        vars(twin).update(self._fusion.__getstate__())
        self.adopt(twin)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._fusion.traced_forward(self, args, kwargs)
        return self._fusion.forward(self, args, kwargs)


@torch.library.custom_op("attnc::fused", mutates_args=(), device_types="cpu")
def _run_by_handle(
    handle: str,
    x: Tensor,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None,
    context: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    starts: Tensor | None,
) -> Tensor:
    module = _by_handle[handle]
    call = Call(x, causal, mask, bias, context, cos, sin, positions, starts)
    try:
        module._fusion.prepare(call)
        return attend(module._fusion.layer_of(module), call, module._fusion.options)
    except DeclinedError as reason:
        raise RuntimeError(
            f"a compiled model's fused layer cannot run: {reason}; call attnc.torch.unfuse(model)"
        ) from None


_run_by_handle.register_fake(lambda _handle, x, *_: x.new_empty(x.shape))


def _aligned(value: Tensor) -> Tensor:
    """A weight that is mapped from a file may start at any byte."""
    return value if value.data_ptr() % value.element_size() == 0 else value.clone()


def _autocast(y: Tensor) -> Tensor:
    return y.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else y


def _has_dropout(module: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0
        for each in module.modules()
        for name, value in vars(each).items()
        if "dropout" in name or (name == "p" and isinstance(each, nn.Dropout))
    )


@contextlib.contextmanager
def _in_f32(module: nn.Module) -> Iterator[None]:
    """Runs a module in evaluation, and as exactly as it can."""
    values = [(each, each.data) for each in module.parameters() if each.dtype != torch.float32]
    settings: list[Any] = [(each, "training", each.training, False) for each in module.modules()]
    if arithmetic := vars(module).get("arithmetic"):
        settings.append((module, "arithmetic", arithmetic, None))
    try:
        for each, value in values:
            with mode_of(each):
                each.data = value.float()
        for owner, name, _, exact in settings:
            setattr(owner, name, exact)
        with contextlib.nullcontext() if state.options is None else enable():
            yield
    finally:
        for each, value in values:
            each.data = value
        for owner, name, own, _ in settings:
            setattr(owner, name, own)
