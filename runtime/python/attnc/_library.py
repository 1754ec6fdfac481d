"""Direct calls to one library of kernels, on arrays whose memory holds their values."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from . import _native
from ._arrays import (
    FLOATS,
    Array,
    checked,
    empty,
    empty_like,
    empty_stored_as,
    export,
    export_plain,
    small_array,
    workspace_beside,
)
from ._gpu import current_stream, on_gpu
from ._gradients import empty_gradients
from ._options import add_options, param_fields
from ._statistics import Statistics, prepare_statistics
from ._threads import workers

Values = Mapping[str, Any]

_CACHE_TYPES = (*FLOATS, "int8")
_RANK = (4,)


def _fill_unowned_rows(fields: dict[str, Any], result: Any, value: float) -> None:
    """The runtime writes only the rows of a ragged batch that belong to a sequence."""
    if result is None or (starts := fields.get("q_starts")) is None or len(starts) == 0:
        return
    first, end = (0, 0) if on_gpu(result) is not None else (starts[0], starts[-1])
    result[:, :, :first] = result[:, :, end:] = value


class Library:
    """Its methods take the options and the spec's params apart, since they may share a name."""

    def __init__(self, native: _native.Library, key: str) -> None:
        self.native = native
        self.params = native.params
        self.key = key
        """What a traced graph knows it by. It is the same in every process."""
        _by_key[key] = self

    def try_attend(
        self, q: Array, k: Array, v: Array, causal: bool, threads: int | None
    ) -> tuple[Array] | None:
        """The common call, checked by native code alone. The long way explains or mends a None."""
        try:
            if (exported := export_plain(q, k, v)) is None or q.shape[3] != v.shape[3]:
                return None
            out = empty_like(q)
            done = self.native.try_attend(*exported, export(out), causal, *workers(q, threads))
        except (BufferError, IndexError, RuntimeError, TypeError):
            return None
        return (out,) if done else None

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        options: Values,
        params: Values,
        *,
        with_lse: bool = True,
        heads_inside: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and the log-sum-exp or None."""
        gpu = on_gpu(q)
        q, v = checked(q, "q", FLOATS, _RANK, gpu), checked(v, "v", _CACHE_TYPES, _RANK, gpu)
        fields = self._fields(q, k, options, params)
        out, lse = empty_stored_as(q, v.shape[3], heads_inside), None
        fields["v"], fields["out"] = export(v), export(out)
        _fill_unowned_rows(fields, out, 0)
        if with_lse:
            lse = empty(q, q.shape[:3], float32=True)
            fields["lse"] = export(lse[..., None])
            _fill_unowned_rows(fields, lse, -math.inf)
        if gpu is None:
            self.native.attend(fields, *workers(q, options.get("threads")))
        else:
            with current_stream(gpu) as stream:
                self.native.attend_on_gpu(fields, stream, workspace_beside(q))
        return out, lse

    def attend_backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        options: Values,
        params: Values,
        *,
        results: tuple[Any, Any],
        d_results: tuple[Any, Any],
        wrt: Collection[str],
    ) -> dict[str, Any]:
        """Takes `attend`'s results and their gradients, and gives those that `wrt` names."""
        if on_gpu(q) is not None:
            raise NotImplementedError("attnc has no backward pass on CUDA; train on the CPU")
        (out, lse), (d_out, d_lse) = results, d_results
        fields = self._fields(checked(q, "q", FLOATS, _RANK), k, options, params)
        fields["v"] = export(checked(v, "v", _CACHE_TYPES, _RANK))
        fields["out"] = export(checked(out, "out", FLOATS, _RANK))
        fields["lse"] = export(checked(lse, "lse", ["float32"], [3])[..., None])
        given = {"d_out": export(checked(d_out, "d_out", FLOATS, _RANK))}
        if d_lse is not None:
            given["d_lse"] = export(checked(d_lse, "d_lse", ["float32"], [3])[..., None])
        gradients = empty_gradients({**options, "q": q, "k": k, "v": v}, wrt)
        given |= {f"d_{name}": export(each) for name, each in gradients.items()}
        self.native.attend_backward(fields, given, *workers(q, options.get("threads")))
        return gradients

    def weights(
        self, q: Array, k: Array, options: Values, params: Values, *, heads: Any, rows: Any
    ) -> Array:
        q = checked(q, "q", FLOATS, _RANK)
        fields = self._fields(q, k, options, params)
        shape = [*q.shape[:3], k.shape[2] * fields.get("pages_per_sequence", 1)]
        chosen = []
        for axis, name, indices in ((1, "heads", heads), (2, "rows", rows)):
            chosen.append(None if indices is None else small_array(indices, name, "int32", [None]))
            shape[axis] = shape[axis] if indices is None else len(indices)
        weights = empty(q, shape)
        threads = workers(q, options.get("threads"))
        self.native.attention_weights(fields, export(weights), chosen[0], chosen[1], *threads)
        return weights

    def statistics(
        self, q: Array, k: Array, options: Values, params: Values, *, keys: Any
    ) -> Statistics:
        q = checked(q, "q", FLOATS, _RANK)
        fields = self._fields(q, k, options, params)
        statistics, outputs = prepare_statistics(q, q.shape[:3], keys)
        for each in vars(statistics).values():
            _fill_unowned_rows(fields, each, 0)
        self.native.attention_statistics(fields, outputs, *workers(q, options.get("threads")))
        return statistics

    def describe(self, q: Array, k: Array, v: Array, options: Values, params: Values) -> str:
        q = checked(q, "q", FLOATS, _RANK, on_gpu(q))
        fields = self._fields(q, k, options, params)
        fields["v"] = export(checked(v, "v", _CACHE_TYPES, _RANK, on_gpu(q)))
        fields["out"] = export(empty(q, (*q.shape[:3], v.shape[3])))
        with current_stream(on_gpu(q)) as stream:
            return self.native.describe(fields, stream)

    def _fields(self, q: Any, k: Any, options: Values, params: Values) -> dict[str, Any]:
        gpu = on_gpu(q)
        fields = {"q": export(q), "k": export(checked(k, "k", _CACHE_TYPES, _RANK, gpu))}
        if params:
            fields["params"] = param_fields(params, self.params, gpu)
        add_options(fields, options, batch=q.shape[0], heads=q.shape[1], gpu=gpu)
        return fields


_by_key: dict[str, Library] = {}
STOCK_LIBRARY = Library(_native.Library.stock(), "stock")


def library_named(key: str) -> Library:
    if key not in _by_key:
        raise RuntimeError(
            f"the graph uses the kernels {key!r}, which this process has not loaded; "
            "call attnc.compile on the same spec and tuning file first"
        )
    return _by_key[key]
