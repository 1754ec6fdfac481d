"""Direct calls to one library of kernels, on arrays whose memory holds their values."""

from collections.abc import Collection, Mapping
from typing import Any

from . import _native
from ._arrays import (
    FLOATS,
    Array,
    are_plain,
    are_plain_params,
    checked,
    empty,
    empty_like,
    export,
    small_array,
    workspace_beside,
)
from ._cache_types import checked_cache, width_of
from ._gpu import current_stream, on_gpu
from ._gradients import empty_gradients
from ._options import add_options, param_fields
from ._results import fill_unowned_rows, mark_written, write_results
from ._statistics import Statistics, prepare_statistics
from ._threads import workers

Values = Mapping[str, Any]

_RANK = (4,)


class Library:
    """Its methods take the options and the spec's params apart, since they may share a name."""

    def __init__(self, native: _native.Library, key: str) -> None:
        self.native = native
        self.params = native.params
        self.key = key
        """What a traced graph knows it by. It is the same in every process."""
        _by_key[key] = self

    def take_out(self, keywords: dict[str, Any]) -> Any:
        """Removes and returns the keyword `out`, unless the spec has a param of that name."""
        return None if "out" in self.params else keywords.pop("out", None)

    def try_attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        given: Any,
        *,
        causal: bool,
        keywords: dict[str, Any],
        threads: int | None,
    ) -> Any:
        """The common call, checked by native code alone. The long way explains or mends a None."""
        scale, params = None, keywords
        if "scale" in keywords and "scale" not in self.params:
            params = dict(keywords)
            scale = params.pop("scale")
        if not (scale is None or type(scale) is float) or not params.keys() <= self.params.keys():
            return None
        try:
            if not are_plain(q, k, v, given) or (
                params and not are_plain_params(q, params.values())
            ):
                return None
            out = empty_like(q) if given is None else given
            if not self.native.try_attend(
                q, k, v, out, causal, scale, params, *workers(q, threads)
            ):
                return None
        except (BufferError, IndexError, RuntimeError, TypeError):
            return None
        if given is not None:
            mark_written(given)
        return out

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        options: Values,
        params: Values,
        *,
        out: Any = None,
        with_lse: bool = True,
        heads_inside: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and the log-sum-exp or None."""
        gpu, stored = on_gpu(q), options.get("cache_dtype")
        q, v = checked(q, "q", FLOATS, _RANK, gpu), checked_cache(v, "v", stored, gpu)

        def run(fields: dict[str, Any]) -> bool:
            fields["v"] = export(v)
            if gpu is None:
                return self.native.attend(fields, *workers(q, options.get("threads")))
            with current_stream(gpu) as stream:
                return self.native.attend_on_gpu(fields, stream, workspace_beside(q))

        return write_results(
            run,
            lambda: self._fields(q, k, options, params),
            q,
            width_of(v, stored),
            out,
            with_lse=with_lse,
            heads_inside=heads_inside,
        )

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
        (out, lse), (d_out, d_lse), gpu = results, d_results, on_gpu(q)
        fields = self._fields(checked(q, "q", FLOATS, _RANK, gpu), k, options, params)
        fields["v"] = export(checked_cache(v, "v", options.get("cache_dtype"), gpu))
        fields["out"] = export(checked(out, "out", FLOATS, _RANK, gpu))
        fields["lse"] = export(checked(lse, "lse", ["float32"], [3], gpu)[..., None])
        given = {"d_out": export(checked(d_out, "d_out", FLOATS, _RANK, gpu))}
        if d_lse is not None:
            given["d_lse"] = export(checked(d_lse, "d_lse", ["float32"], [3], gpu)[..., None])
        gradients = empty_gradients(
            {**options, "q": q, "k": k, "v": v}, {**dict.fromkeys(self.params), **params}, wrt
        )
        given |= {f"d_{name}": export(each) for name, each in gradients.items()}
        with current_stream(gpu) as stream:
            if stream is None:
                self.native.attend_backward(fields, given, *workers(q, options.get("threads")))
            else:
                self.native.attend_backward_on_gpu(fields, given, stream, workspace_beside(q))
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
            fill_unowned_rows(fields, each, 0)
        self.native.attention_statistics(fields, outputs, *workers(q, options.get("threads")))
        return statistics

    def describe(self, q: Array, k: Array, v: Array, options: Values, params: Values) -> str:
        q = checked(q, "q", FLOATS, _RANK, on_gpu(q))
        fields = self._fields(q, k, options, params)
        stored = options.get("cache_dtype")
        fields["v"] = export(checked_cache(v, "v", stored, on_gpu(q)))
        fields["out"] = export(empty(q, (*q.shape[:3], width_of(v, stored))))
        with current_stream(on_gpu(q)) as stream:
            return self.native.describe(fields, stream)

    def query_fields(self, q: Any, options: Values, params: Values) -> dict[str, Any]:
        """The fields of a checked q, of the options and of the params."""
        gpu = on_gpu(q)
        fields = {"q": export(q)}
        if params:
            fields["params"] = param_fields(params, self.params, gpu)
        add_options(fields, options, q.shape, gpu)
        return fields

    def _fields(self, q: Any, k: Any, options: Values, params: Values) -> dict[str, Any]:
        keys = export(checked_cache(k, "k", options.get("cache_dtype"), on_gpu(q)))
        fields = self.query_fields(q, options, params)
        fields["k"] = keys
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
