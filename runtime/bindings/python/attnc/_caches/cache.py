"""A layer's cache of keys and values."""

from typing import Any

from .. import _native
from .._arrays import fetched, small_array
from .._kernels import Kernels
from .._locks import Locked
from .._scalars import integer


class Cache(Locked):
    """The keys and values that one layer has seen. `Layer.cache` makes one.

    Any copy has its own keys and values, so it can go on with other tokens.
    """

    def __init__(self, native: _native.Cache, batch: int, kernels: Kernels) -> None:
        self._native = native
        self._batch = batch
        self._kernels = kernels
        super().__init__()

    @property
    def lengths(self) -> list[int]:
        """How many tokens each sequence has."""
        with self._lock:
            return [self._native.length(b) for b in range(self._batch)]

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets all but the first `length` tokens of a sequence."""
        with self._lock:
            self._native.truncate(integer(sequence, "sequence"), integer(length, "length"))

    def reorder(self, sources: Any) -> None:
        """For beam search: sequence b becomes what sequence `sources[b]` was."""
        listed = small_array(
            fetched(sources, "sources"), "sources", "int32", [self._batch]
        ).tolist()
        with self._lock:
            self._native.reorder(listed)

    def select(self, sources: Any, capacity: int) -> "Cache":
        """A new cache with that capacity, whose sequence b is a copy of sequence `sources[b]`."""
        listed = small_array(fetched(sources, "sources"), "sources", "int32", [None]).tolist()
        with self._lock:
            native = self._native.select(listed, integer(capacity, "capacity", 0))
        return Cache(native, len(listed), self._kernels)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return vars(self) | {"_native": self._native.save(), "_mutex": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._native = self._kernels._library.native.load_cache(state["_native"])
        super().__init__()
