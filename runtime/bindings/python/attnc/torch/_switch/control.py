"""Turns the switch on and off."""

import os
import threading
from typing import Any

import torch

from ..._options import checked_arithmetic
from ..._scalars import real
from . import state
from .hooks import Hooks

_lock = threading.RLock()
_open: list["Calls"] = []
_hooks: Hooks | None = None


class Calls:
    """Counts the calls of all threads until its switch is turned off, in inner blocks too."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._before, self._after = state.totals.copy(), state.totals
        with _lock:
            _update([*_open, self])

    @property
    def taken(self) -> int:
        """How many calls ran on attnc."""
        return self._counts().get(state.TAKEN, 0)

    @property
    def declined(self) -> dict[str, int]:
        """How many calls were left to PyTorch, by reason."""
        return {reason: n for reason, n in self._counts().items() if reason != state.TAKEN}

    def _counts(self) -> dict[str, int]:
        counts = {key: n - self._before.get(key, 0) for key, n in self._after.copy().items()}
        return {key: n for key, n in counts.items() if n}

    def remove(self) -> None:
        """Undoes the `enable` that returned this, as the end of its block does."""
        with _lock:
            if self in _open:
                _update([each for each in _open if each is not self])
                self._after = state.totals.copy()

    def __enter__(self) -> "Calls":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<attnc.torch.Calls taken={self.taken} declined={self.declined}>"


def enable(arithmetic: str | None = None, tolerance: float | None = None) -> Calls:
    """Runs PyTorch's attention on CPU tensors on attnc, in all threads, whoever calls it.

    That holds until `disable`, or if the result is used in `with`, until the end of the block.
    What attnc lacks is left to PyTorch. The options are as for `attnc.attention`.
    """
    if arithmetic is not None:
        checked_arithmetic(arithmetic)
    if tolerance is not None and not 0 <= real(tolerance, "tolerance") <= 1:
        raise ValueError(f"tolerance is {tolerance}; it must be from 0 to 1")
    return Calls({"arithmetic": arithmetic, "tolerance": tolerance})


def disable() -> None:
    """Undoes every `enable`."""
    with _lock:
        for calls in _open[::-1]:
            calls.remove()


def _update(switches: list[Calls]) -> None:
    global _hooks  # noqa: PLW0603
    if switches and _hooks is None:
        _hooks = Hooks(Calls)
    _open[:] = switches
    state.options = _open[-1]._options if _open else None
    if not _open and _hooks is not None and _hooks.remove():
        _hooks = None


def _unlock() -> None:
    """A forked child lacks the thread that may hold the lock."""
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)
if hasattr(torch.nn.attention, "register_flash_attention_impl"):
    torch.nn.attention.register_flash_attention_impl("attnc", register_fn=enable)
