"""A module changes its class in place, so its name, its hooks and `isinstance` all stay."""

import functools
from typing import Any

from torch import nn


class Swapped(nn.Module):
    """The base of the classes that go before a module's own."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"


@functools.cache
def _joined(front: type, own: type) -> Any:
    """Libraries recognise some modules by the name of their class."""
    return type(own.__name__, (front, own), {})


def _blank(front: type, own: type) -> Any:
    return object.__new__(_joined(front, own))


def own_class(module: nn.Module) -> Any:
    return type(module).__bases__[1] if isinstance(module, Swapped) else type(module)


def swap(module: nn.Module, front: type) -> None:
    module.__class__ = _joined(front, own_class(module))
