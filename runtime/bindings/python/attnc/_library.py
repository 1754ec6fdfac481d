"""The libraries of kernels that this process has loaded."""

from collections.abc import Callable, Mapping
from typing import Any

from . import _native

Values = dict[str, Any]


class Library:
    """Its calls take the options and the spec's params apart, since they may share a name."""

    def __init__(
        self, native: _native.Library, key: str, on_decline: Callable[[str], None] | None = None
    ) -> None:
        self.native = native
        self.params: Mapping[str, tuple[str, int]] = native.params
        self.key = key
        """What a traced graph knows it by. It is the same in every process."""
        self.on_decline = on_decline
        """With this, PyTorch computes the derivatives that attnc lacks, and this is told which."""
        _by_key[key] = self


_by_key: dict[str, Library] = {}
STOCK_LIBRARY = Library(_native.Library.stock(), "stock")


def library_named(key: str) -> Library:
    if key not in _by_key:
        raise RuntimeError(
            f"the graph uses the kernels {key!r}, which this process has not loaded; "
            "call attnc.compile on the same spec and tuning file first"
        )
    return _by_key[key]
