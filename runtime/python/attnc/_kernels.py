"""Attention on one library of kernels."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Literal, overload

from . import _native
from ._arrays import (
    FLOATS,
    Array,
    checked,
    empty,
    empty_like,
    export,
    export_plain,
    needs_gradient,
    small_array,
    workspace_beside,
)
from ._gpu import current_stream, on_gpu
from ._gradients import Gradients, empty_gradients
from ._options import add_options, param_fields
from ._scalars import flag
from ._statistics import Statistics, prepare_statistics
from ._threads import workers

_CACHE_TYPES = (*FLOATS, "int8")
_RANK = (4,)
_OPTIONS = frozenset(
    "scale window q_offset kv_lengths mask softcap alibi_slopes sinks "  # noqa: SIM905
    "q_starts kv_starts page_table k_scales v_scales dropout dropout_seed".split()
)
_KEYWORDS = frozenset("causal threads return_lse heads rows keys wrt d_lse cache starts".split())  # noqa: SIM905


def _fill_unowned_rows(fields: dict[str, Any], result: Any, value: float) -> None:
    """The runtime writes only the rows of a ragged batch that belong to a sequence."""
    if result is None or (starts := fields.get("q_starts")) is None or len(starts) == 0:
        return
    first, end = (0, 0) if on_gpu(result) is not None else (starts[0], starts[-1])
    result[:, :, :first] = result[:, :, end:] = value


class Kernels:
    """The stock kernels, or those that `attnc.compile` made from a spec.

    A spec's params are further keyword arguments. One with the name of an option replaces it.
    """

    def __init__(self, library: _native.Library) -> None:
        self._library = library
        self._params = library.params
        if taken := _KEYWORDS.intersection(self._params):
            raise ValueError(
                f"the spec has a param named {min(taken)!r}, which is a keyword of attnc's own in "
                "Python; rename it"
            )

    def __repr__(self) -> str:
        return f"<attnc.Kernels {self._library.name}({', '.join(self._params)})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "STOCK"  # Compiled kernels are of a subclass, which pickles their spec.

    def _fields(self, q: Any, k: Any, causal: bool, keywords: dict[str, Any]) -> dict[str, Any]:
        gpu = on_gpu(q)
        fields: dict[str, Any] = {
            "q": export(q),
            "k": export(checked(k, "k", _CACHE_TYPES, _RANK, gpu)),
            "causal": flag(causal, "causal"),
        }
        if keywords:
            params = {n: v for n, v in keywords.items() if n in self._params or n not in _OPTIONS}
            if params:
                fields["params"] = param_fields(params, self._params, gpu)
            options = {n: v for n, v in keywords.items() if n not in params}
            add_options(fields, options, batch=q.shape[0], heads=q.shape[1], gpu=gpu)
        return fields

    def _attend(self, fields: dict[str, Any], q: Any, threads: int | None) -> None:
        if on_gpu(q) is None:
            self._library.attend(fields, *workers(q, threads))
            return
        with current_stream(q) as stream:
            self._library.attend_on_gpu(fields, stream, workspace_beside(q))

    def _plain(
        self, q: Array, k: Array, v: Array, causal: bool, threads: int | None
    ) -> tuple[Array] | None:
        """The common call, checked by native code alone. The long way explains or mends a None."""
        try:
            if (exported := export_plain(q, k, v)) is None or q.shape[3] != v.shape[3]:
                return None
            out = empty_like(q)
            done = self._library.try_attend(*exported, export(out), causal, *workers(q, threads))
        except (BufferError, IndexError, RuntimeError, TypeError):
            return None
        return (out,) if done else None

    @overload
    def attention(
        self, q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Any
    ) -> Array: ...
    @overload
    def attention(
        self, q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Any
    ) -> tuple[Array, Array]: ...
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        causal: bool = False,
        return_lse: bool = False,
        threads: int | None = None,
        **options: Any,
    ) -> Array | tuple[Array, Array]:
        """softmax(scale * q k^T) v, over the keys that each query can see.

        q is [batch, heads, q_length, dim], k is [batch, kv_heads, kv_length, dim], and v is
        [batch, kv_heads, kv_length, value_dim]. Returns [batch, heads, q_length, value_dim], and
        with `return_lse` the float32 log-sum-exp too: [batch, heads, q_length].

        CUDA tensors run on PyTorch's current stream. On the CPU, autograd reaches q, k, v, an
        additive mask and the sinks, from both results.

        Options, all None by default:
            scale: by default 1 / sqrt(dim).
            window: (left, right). A query at p sees keys p - left to p + right; None is no bound.
            q_offset: the first query's position, or one for each sequence. By default the last
                query lines up with the last key.
            kv_lengths: [batch]. Keys past these are never read.
            mask: boolean (True is visible) or additive, broadcast to
                [batch, heads, q_length, kv_length].
            softcap: scores become softcap * tanh(score / softcap).
            alibi_slopes, sinks: [heads].
            q_starts, kv_starts: [batch + 1], the cumulative lengths of a ragged batch. The arrays
                that they divide have a batch of 1.
            page_table: [batch, pages]. k and v are then [pages, kv_heads, page_size, dim].
            k_scales, v_scales: of int8 keys and values, a float32 for each row.
            dropout, dropout_seed: the chance that a weight is dropped, and what decides which.
        """
        if not (options or return_lse) and (done := self._plain(q, k, v, causal, threads)):
            return done[0]
        if any(map(needs_gradient, (q, k, v, *options.values()))):
            from .torch._autograd import record_attention  # noqa: PLC0415

            out, lse = record_attention(self, q, k, v, causal=causal, threads=threads, **options)
            return (out, lse) if return_lse else out
        q = checked(q, "q", FLOATS, _RANK, on_gpu(q))
        fields = self._fields(q, k, causal, options)
        v = checked(v, "v", _CACHE_TYPES, _RANK, on_gpu(q))
        batch, heads, length, _ = q.shape
        out = empty(q, (batch, heads, length, v.shape[3]))
        fields["v"] = export(v)
        fields["out"] = export(out)
        _fill_unowned_rows(fields, out, 0)
        if not return_lse:
            self._attend(fields, q, threads)
            return out
        lse = empty(q, (batch, heads, length), float32=True)
        fields["lse"] = export(lse[..., None])
        _fill_unowned_rows(fields, lse, -math.inf)
        self._attend(fields, q, threads)
        return out, lse

    def attention_backward(
        self,
        d_out: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        *,
        d_lse: Any = None,
        wrt: Collection[str] = ("q", "k", "v"),
        causal: bool = False,
        threads: int | None = None,
        **options: Any,
    ) -> Gradients:
        """The gradients of a loss, from those of `attention`'s results, `out` and `lse`.

        The options must be those of that call. `wrt` may also name "mask" and "sinks".
        """
        if on_gpu(q) is not None:
            raise NotImplementedError("attnc has no backward pass on CUDA; train on the CPU")
        fields = self._fields(checked(q, "q", FLOATS, _RANK), k, causal, options)
        fields["v"] = export(checked(v, "v", _CACHE_TYPES, _RANK))
        fields["out"] = export(checked(out, "out", FLOATS, _RANK))
        fields["lse"] = export(checked(lse, "lse", ["float32"], [3])[..., None])
        given = {"d_out": export(checked(d_out, "d_out", FLOATS, _RANK))}
        if d_lse is not None:
            given["d_lse"] = export(checked(d_lse, "d_lse", ["float32"], [3])[..., None])
        gradients = empty_gradients({**options, "q": q, "k": k, "v": v}, wrt)
        outputs = {f"d_{name}": export(each) for name, each in gradients.items()}
        self._library.attend_backward(fields, given | outputs, *workers(q, threads))
        return Gradients(**gradients)

    def attention_weights(
        self,
        q: Array,
        k: Array,
        *,
        heads: Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
        causal: bool = False,
        threads: int | None = None,
        **options: Any,
    ) -> Array:
        """The softmax weights, in q's type: [batch, heads, q_length, kv_length].

        `heads` and `rows` choose some of the heads and queries. The options are `attention`'s.
        """
        q = checked(q, "q", FLOATS, _RANK)
        fields = self._fields(q, k, causal, options)
        shape = [*q.shape[:3], k.shape[2] * fields.get("pages_per_sequence", 1)]
        chosen = []
        for axis, name, indices in ((1, "heads", heads), (2, "rows", rows)):
            chosen.append(None if indices is None else small_array(indices, name, "int32", [None]))
            shape[axis] = shape[axis] if indices is None else len(indices)
        weights = empty(q, shape)
        self._library.weigh(fields, export(weights), chosen[0], chosen[1], *workers(q, threads))
        return weights

    def attention_statistics(
        self,
        q: Array,
        k: Array,
        *,
        keys: Any = None,
        causal: bool = False,
        threads: int | None = None,
        **options: Any,
    ) -> Statistics:
        """Each query's entropy and mean distance, and its weights on `keys`, in linear memory.

        `keys` is [batch, q_length, count]. The options are `attention`'s.
        """
        q = checked(q, "q", FLOATS, _RANK)
        fields = self._fields(q, k, causal, options)
        statistics, outputs = prepare_statistics(q, q.shape[:3], keys)
        for each in vars(statistics).values():
            _fill_unowned_rows(fields, each, 0)
        self._library.summarise(fields, outputs, *workers(q, threads))
        return statistics

    def describe(
        self, q: Array, k: Array, v: Array, *, causal: bool = False, **options: Any
    ) -> str:
        """Names the kernels that `attention` would choose for these arguments."""
        q = checked(q, "q", FLOATS, _RANK, on_gpu(q))
        fields = self._fields(q, k, causal, options)
        fields["v"] = export(checked(v, "v", _CACHE_TYPES, _RANK, on_gpu(q)))
        fields["out"] = export(empty(q, (*q.shape[:3], v.shape[3])))
        with current_stream(on_gpu(q)) as stream:
            return self._library.describe(fields, stream)


STOCK = Kernels(_native.Library.stock())
