"""The locks that let one call at a time use a cache."""

import os
import threading
import weakref
from typing import Any


class Locked:
    """An object with a `_lock`, which is free again in a forked child."""

    def __init__(self) -> None:
        self._mutex: Any = threading.RLock()
        _alive.add(self)

    @property
    def _lock(self) -> Any:
        # A signal handler runs inside a call, on its thread, so it can neither wait nor go ahead.
        if self._mutex._is_owned():
            raise RuntimeError("the cache is in use by the call that this handler interrupted")
        return self._mutex


_alive: weakref.WeakSet[Locked] = weakref.WeakSet()


def _unlock_all() -> None:
    """A forked child lacks the threads that hold locks. Their unfinished calls added no tokens."""
    for each in _alive:
        each._mutex = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)
