"""The libraries of kernels that this process has loaded."""

from collections.abc import Collection, Mapping
from typing import Any

from . import _native
from ._gradients import empty_gradients

Values = dict[str, Any]


class Library:
    """Its calls take the options and the spec's params apart, since they may share a name."""

    def __init__(self, native: _native.Library, key: str) -> None:
        self.native = native
        self.params: Mapping[str, tuple[str, int]] = native.params
        self.key = key
        """What a traced graph knows it by. It is the same in every process."""
        _by_key[key] = self

    def attend_backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        options: Values,
        params: Values,
        *,
        results: tuple[Any, Any, Any, Any],
        wrt: Collection[str],
    ) -> Values:
        """Takes out, lse, d_out and d_lse, and gives the gradients that `wrt` names."""
        arguments = {**options, "q": q, "k": k, "v": v}, {**dict.fromkeys(self.params), **params}
        return self.native.attend_backward(
            q, k, v, options, params, results, lambda: empty_gradients(*arguments, wrt)
        )


_by_key: dict[str, Library] = {}
STOCK_LIBRARY = Library(_native.Library.stock(), "stock")


def library_named(key: str) -> Library:
    if key not in _by_key:
        raise RuntimeError(
            f"the graph uses the kernels {key!r}, which this process has not loaded; "
            "call attnc.compile on the same spec and tuning file first"
        )
    return _by_key[key]
