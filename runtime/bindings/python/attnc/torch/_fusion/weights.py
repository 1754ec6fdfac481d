"""Parameters whose values live in a layer, and come back when anything else wants them.

A packed parameter is the object that it always was, so optimisers and state keep their meaning.
It has its shape and type, but no memory, and its class sees every use of it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..._layers.layer import Layer

Tensors = dict[str, Tensor]
Views = Callable[[Tensors], Tensors]
"""From a module's parameters to views of them, by the names of a layer's weights and biases."""

LOCK = threading.RLock()

_PROPERTIES = "device dtype grad grad_fn layout ndim requires_grad shape"
_FLAGS = "is_cpu is_cuda is_leaf is_meta is_nested is_sparse"
_METHODS = (
    "__len__ dim element_size is_complex is_floating_point nelement numel requires_grad_ size"
)
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in f"{_PROPERTIES} {_FLAGS}".split()),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch._has_compatible_shallow_copy_type, torch.is_floating_point, torch.numel),
}
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.float, Tensor.half, Tensor.bfloat16}
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Packing may fall inside any call, whose modes must not reach the parameters."""
    exact = torch.autocast("cpu", enabled=False)
    with LOCK, _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), exact:
        yield


def mode_of(parameter: Tensor) -> Any:
    """A parameter that was made in inference mode needs data that is made in it too."""
    return torch.inference_mode(parameter.is_inference())


class Packed(nn.Parameter):
    _store: "Store"

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Libraries often move a model to where it already is, and that must not unpack it.
        if func == _SET_DATA and args[0] is args[1]:
            return None
        if func in _NEED_NO_VALUES or func in _CONVERSIONS:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
            if func in _NEED_NO_VALUES or result is args[0]:
                return result
        unpack(*tree_leaves((args, kwargs)))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        unpack(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        unpack(self)
        return self.__deepcopy__(memo)


def unpack(*values: object) -> None:
    with LOCK:
        for each in values:
            if isinstance(each, Packed):
                each._store.give_back()


class Store:
    """Takes the memory of the parameters that a layer was made from."""

    def __init__(self, layer: Layer, parameters: dict[str, nn.Parameter], views: Views) -> None:
        self.layer: Layer | None = layer
        self._views = views
        # A cycle with the parameters would keep a deleted model's weights until a collection.
        self._parameters = {name: weakref.ref(each) for name, each in parameters.items()}
        self._matrices = {n: (p.shape, p.dtype) for n, p in parameters.items() if p.dim() > 1}
        self._vectors = {n: p.data.clone() for n, p in parameters.items() if p.dim() == 1}
        for each in parameters.values():
            with mode_of(each):
                each.data = each.new_full((), torch.nan).expand(each.shape)
            vars(each)["_store"], each.__class__ = self, Packed

    def give_back(self) -> None:
        with exclusively():
            if self.layer is None:
                return
            values = self._vectors | {
                name: torch.empty(shape, dtype=dtype, device="cpu")
                for name, (shape, dtype) in self._matrices.items()
            }
            unpacked = self.layer._unpacked()
            for name, view in self._views(values).items():
                if name.endswith("weight"):
                    view.copy_(torch.from_numpy(unpacked[name]).view(view.dtype).view(view.shape))
            for name, reference in self._parameters.items():
                if (each := reference()) is not None:
                    with torch._C.DisableTorchFunctionSubclass(), mode_of(each):
                        each.data = values[name].clone() if each.is_inference() else values[name]
                    each.__class__ = nn.Parameter
                    del vars(each)["_store"]
            self.layer, self._parameters = None, {}
