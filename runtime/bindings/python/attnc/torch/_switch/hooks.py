"""All that the switch changes in PyTorch."""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from ... import _native
from . import attention, checkpoints, fast_path, state, varlen

Kernel = Callable[..., Any]

# Inference mode skips the keys of autograd.
_CPU = ("AutogradCPU", "CPU", "AutogradNestedTensor", "NestedTensorCPU")
# These have kernels only so that their calls are counted.
_OTHER_DEVICES = ("AutogradCUDA", "AutogradMeta", "AutogradMPS", "AutogradXPU")

_retired: deque[list[Any]] = deque(maxlen=256)
"""Kernels that have been removed. A thread may still be waiting for the GIL inside one."""


def _hide_from_dynamo(kernel: Kernel) -> None:
    """Dynamo would compile a kernel as if it were the user's code.

    torch.compiler.disable would add a microsecond to each call, and import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))


class Hooks:
    """Installs them. While the switch is off, each passes its calls on unchanged."""

    def __init__(self, turn_on: checkpoints.TurnOn) -> None:
        from torch.nested._internal import ops as jagged  # noqa: PLC0415

        self._library = torch.library.Library("aten", "IMPL")
        self._kernels: list[Any] = []
        self._undo = contextlib.ExitStack()

        name = "scaled_dot_product_attention"
        for key in (*_CPU, *_OTHER_DEVICES):
            self._add(name, key, attention.attend)
        self._replace(name, "Python", attention.attend_in_inference_mode)
        self._replace(name, "FuncTorchVmapMode", attention.attend_mapped)
        for key in ("CPU", "NestedTensorCPU"):
            self._replace("_native_multi_head_attention", key, fast_path.attend)
        for name, kernel in varlen.KERNELS.items():
            if hasattr(torch.ops.aten, name):
                self._add(name, "CPU", kernel)

        # Jagged tensors and checkpoints never reach an operator that could stand for them.
        name = "jagged_scaled_dot_product_attention"
        self._patch(jagged, name, functools.partial(attention.attend_jagged, getattr(jagged, name)))
        for patch in checkpoints.patches(turn_on):
            self._patch(*patch)

        # The compiler's cache on disk knows a graph only as Dynamo saw it, before the switch acts.
        # Assigning the setting itself would affect only this thread.
        tag = f"{torch.compiler.config.cache_key_tag}+attnc-{_native.version}"
        setting = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
        self._patch(setting, "env_value_force", tag)

    def _add(self, name: str, key: str, kernel: Kernel) -> None:
        _hide_from_dynamo(kernel)
        self._register(name, key, kernel, with_keyset=False)

    def _replace(self, name: str, key: str, kernel: Kernel) -> None:
        """The kernel's first arguments are PyTorch's own, and the keys to call that with."""
        _hide_from_dynamo(kernel)
        own = torch.library.get_kernel(f"aten::{name}", key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._register(name, key, functools.partial(kernel, own.call_boxed), with_keyset=True)

    def _register(self, name: str, key: str, kernel: Kernel, *, with_keyset: bool) -> None:
        self._library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
        self._kernels.append(torch.library.get_kernel(f"aten::{name}", key))
        # The compiler's dispatcher remembers which key served an operator.
        forget = getattr(torch.ops.aten, name).default._dispatch_cache.clear
        forget()
        self._undo.callback(forget)

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        self._undo.callback(setattr, owner, name, inspect.getattr_static(owner, name))
        setattr(owner, name, value)

    def remove(self) -> bool:
        """Declines while another thread may be attending, since the dispatcher has no lock."""
        state.callers &= sys._current_frames().keys()
        if state.callers - {threading.get_ident()}:
            return False
        self._library._destroy()
        self._undo.close()
        _retired.append(self._kernels)
        return True
