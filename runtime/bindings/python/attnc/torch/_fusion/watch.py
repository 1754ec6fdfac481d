"""Whether a module still is what its layer was made from."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from .._projections import is_ordinary, linear_is_pytorchs
from .masks import DeclinedError

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LINEARS = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _changes_results(hook: Any) -> bool:
    """Transformers leaves its hooks in place once a call has asked for hidden states."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def _is_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind in _LINEARS or (kind.__module__, kind.__name__) == _CONV1D


_CONV1D = "transformers.pytorch_utils", "Conv1D"


def _submodule(module: nn.Module, name: str) -> nn.Module:
    try:
        return module.get_submodule(name)
    except AttributeError:
        raise DeclinedError(f"it has no {name}") from None


def require_plain(module: nn.Module, projections: Collection[str]) -> None:
    """Raises unless the module's submodules may go uncalled."""
    for name in projections:
        if not _is_linear(projection := _submodule(module, name)):
            kind = type(projection)
            raise DeclinedError(f"{name} is a {kind.__module__}.{kind.__name__}")
    for name, each in module.named_modules():
        if "forward" in vars(each):
            raise DeclinedError(f"{name or 'it'} has a forward of its own")
        hooks = *each._forward_hooks.values(), *each._forward_pre_hooks.values()
        if name and any(map(_changes_results, hooks)):
            raise DeclinedError(f"{name} has a hook")
    if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
        raise DeclinedError("every module has a hook")
    if not linear_is_pytorchs():
        raise DeclinedError("nn.Linear has been patched")


def plain_parameters(module: nn.Module, names: Collection[str]) -> dict[str, nn.Parameter]:
    """Only a bias may be absent."""
    found = {}
    for name in names:
        path, _, leaf = name.rpartition(".")
        own = _submodule(module, path)._parameters
        if (each := own.get(leaf)) is None and leaf in own and leaf.endswith("bias"):
            continue
        if type(each) is not nn.Parameter or not is_ordinary(each):
            raise DeclinedError(f"{name} is not an ordinary parameter")
        if not each.is_cpu or each.dtype not in _FLOATS:
            raise DeclinedError(f"{name} is {each.dtype} on {each.device}")
        found[name] = each
    return found


class Watch:
    """Every call asks it, so it holds only what is quick to compare."""

    def __init__(self, module: nn.Module) -> None:
        self._settings = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, float | int | str | list | None) and name != "training"
        }
        self._entries: list[tuple[Any, str, Any]] = []
        self._hooks: list[Any] = [
            module_globals._global_forward_hooks,
            module_globals._global_forward_pre_hooks,
        ]
        for each in module.modules():
            for table in (each._modules, each._parameters):
                self._entries += [(table, name, value) for name, value in table.items()]
            if each is not module:
                self._entries.append((vars(each), "forward", None))
                self._hooks += [each._forward_hooks, each._forward_pre_hooks]

    def is_intact(self, module: nn.Module) -> bool:
        for table, name, value in self._entries:
            if table.get(name) is not value:
                return False
        if any(self._hooks) and any(_changes_results(h) for t in self._hooks for h in t.values()):
            return False
        return self._settings.items() <= vars(module).items() and linear_is_pytorchs()
