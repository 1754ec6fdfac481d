"""What the classes of a model reveal about its attention."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

_INTERFACE_NAMES = frozenset(["ALL_ATTENTION_FUNCTIONS", "AttentionInterface"])

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """torch.compile cannot trace the inspection of classes, so it takes the result as constant."""
    marked: _Function = torch.compiler.assume_constant_result(function)
    return marked


def _own_bases(cls: type) -> list[type]:
    """Returns the class and its bases, without those that all models share."""
    return [base for base in cls.__mro__ if base not in PreTrainedModel.__mro__]


def _globals_of(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def namespaces(cls: type) -> list[dict[str, Any]]:
    """Returns the globals of the files that define the class and its bases."""
    return list({base.__module__: _globals_of(base) for base in _own_bases(cls)}.values())


def _methods(cls: type) -> Iterator[FunctionType]:
    for base in _own_bases(cls):
        for member in vars(base).values():
            if callable(member) and isinstance(method := inspect.unwrap(member), FunctionType):
                yield method


def mentions(layer_class: type, name: str) -> bool:
    """Returns whether a method of the layer uses a global or an attribute of that name."""
    return any(name in method.__code__.co_names for method in _methods(layer_class))


@functools.cache
def calls_interface(layer_class: type) -> bool:
    """Returns whether a layer looks up the attention function that its config names."""
    return any(mentions(layer_class, name) for name in _INTERFACE_NAMES)


def _defines_own_attention(names: dict[str, Any]) -> bool:
    if not _INTERFACE_NAMES.isdisjoint(names):
        return False
    layers = (v for v in names.values() if isinstance(v, type) and issubclass(v, torch.nn.Module))
    return any("Attention" in v.__name__ and v.__module__ == names["__name__"] for v in layers)


def has_own_attention(model_class: type) -> bool:
    """Returns whether a model's file defines attention layers, but does not use the interface."""
    return any(map(_defines_own_attention, namespaces(model_class)))


def _names_sdpa(names: dict[str, Any]) -> bool:
    own = (v for v in names.values() if isinstance(v, type) and v.__module__ == names["__name__"])
    return any(
        constant == "sdpa" or (isinstance(constant, (tuple, frozenset)) and "sdpa" in constant)
        for cls in own
        for method in _methods(cls)
        for constant in method.__code__.co_consts
    )


def has_own_sdpa(model_class: type) -> bool:
    """Returns whether a model's own attention code looks for the name "sdpa", for its fast path."""
    return any(_defines_own_attention(n) and _names_sdpa(n) for n in namespaces(model_class))


def model_classes(base: type = PreTrainedModel) -> set[type]:
    """Returns every model class that has been imported."""
    children: list[type] = base.__subclasses__()
    return set(children).union(*map(model_classes, children))


def same_package(first: type, second: type) -> bool:
    """Transformers keeps a model's configs and layers in the files of one package."""
    packages = [c.__module__.rpartition(".")[0] or c.__module__ for c in (first, second)]
    return packages[0] == packages[1]


def _names_read(function: FunctionType) -> set[object]:
    """Returns the parameters, and the constants, which may be keys into **kwargs."""
    return {*inspect.signature(function).parameters, *function.__code__.co_consts}


def eager_attention_takes(layer_class: type, argument: str) -> bool:
    """Returns whether the function that the layer calls for "eager" takes the argument."""
    for method in _methods(layer_class):
        for name in method.__code__.co_names:
            function = method.__globals__.get(name) if "eager" in name else None
            if callable(function) and argument in _names_read(inspect.unwrap(function)):
                return True
    return False
