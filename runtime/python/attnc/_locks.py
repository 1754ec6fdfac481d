"""The locks that let one call at a time use a cache."""

import os
import threading
import weakref


class Locked:
    """An object with a `_lock`, which is free again in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _alive.add(self)


_alive: weakref.WeakSet[Locked] = weakref.WeakSet()


def _unlock_all() -> None:
    """A forked child lacks the threads that hold locks. Their unfinished calls added no tokens."""
    for each in _alive:
        each._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_all)
