"""Attention on one library of kernels."""

import sys
from collections.abc import Collection, Sequence
from typing import Any, Literal, overload

from ._arrays import Array
from ._gradients import Gradients, gathered
from ._library import STOCK_LIBRARY, Library, Values
from ._options import split_keywords
from ._results import check_out
from ._statistics import Statistics
from ._tensors import needs_gradient, refuse_tracer, torch_of, without_gradients

KEYWORDS = frozenset("causal threads return_lse heads rows keys wrt d_lse cache starts".split())  # noqa: SIM905


class Kernels:
    """The stock kernels, or those that `attnc.compile` made from a spec.

    A spec's params are further keyword arguments. One with the name of an option replaces it.
    `params={...}` passes any of them, such as one named `v`, as an argument also is.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        if taken := KEYWORDS.intersection(library.params):
            raise ValueError(
                f"the spec has a param named {min(taken)!r}, which is a keyword of attnc's own in "
                "Python; rename it"
            )

    def __repr__(self) -> str:
        return f"<attnc.Kernels {self._library.native.name}({', '.join(self._library.params)})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "STOCK"  # Compiled kernels are of a subclass, which pickles their spec.

    def _split(self, keywords: Values) -> tuple[Values, Values]:
        """The options and the spec's params."""
        if not self._library.params and "params" not in keywords:
            return keywords, {}  # The call itself refuses what is no option.
        return split_keywords(keywords, self._library.params)

    def _attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        options: Values,
        params: Values,
        out: Any = None,
        with_lse: bool = False,
    ) -> Any:
        """Every way to attend comes here. It is one native call unless PyTorch must see it."""
        library = self._library
        # Dynamo cannot follow a call into native code.
        if (torch := sys.modules.get("torch")) is None or not torch.compiler.is_dynamo_compiling():
            result = library.native.attend(q, k, v, options, params, out, with_lse, False)
            if result is not None:
                return result
        if torch_of(q) and torch_of(k) and torch_of(v):
            from .torch._ops.operators import attend  # noqa: PLC0415

            result, lse = attend(library, q, k, v, options, params)
            if out is not None:
                check_out(out, q, result.shape)
                result = out.copy_(result)
            return (result, lse) if with_lse else result
        if torch_of(q) and any(map(needs_gradient, (q, k, v, *options.values(), *params.values()))):
            name, x = ("v", v) if torch_of(k) else ("k", k)
            raise TypeError(f"{name} is a {type(x).__name__}; for autograd it must be a tensor")
        refuse_tracer(q, "q")
        return library.native.attend(q, k, v, options, params, out, with_lse, True)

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
        return_lse: bool = False,
        **options: Any,
    ) -> Array | tuple[Array, Array]:
        """softmax(scale * q k^T) v, over the keys that each query can see.

        q is [batch, heads, q_length, dim], k is [batch, kv_heads, kv_length, dim], and v is
        [batch, kv_heads, kv_length, value_dim]. Returns [batch, heads, q_length, value_dim], and
        with `return_lse` the float32 log-sum-exp too: [batch, heads, q_length].

        CUDA tensors run on PyTorch's current stream. Autograd reaches q, k, v, an
        additive mask, the sinks and real params, from both results. On tensors this is a PyTorch
        operator, so torch.compile, torch.export and torch.func take it.

        Options, all None by default:
            causal: a query sees no key after its own position.
            scale: by default 1 / sqrt(dim).
            window: (left, right). A query at p sees keys p - left to p + right; None is no bound.
            q_offset: the first query's position, or one for each sequence. By default the last
                query lines up with the last key.
            kv_lengths: [batch]. Keys past these are never read.
            mask: boolean (True is visible) or additive, broadcast to
                [batch, heads, q_length, kv_length].
            mask_slopes: [heads], each in (0, 1]. They multiply an additive mask.
            softcap: scores become softcap * tanh(score / softcap).
            tolerance: from 0 to 1. Decode may leave values unread, whose weights sum to at most
                this share of each row's total.
            alibi_slopes, sinks: [heads].
            q_starts, kv_starts: [batch + 1], the cumulative lengths of a ragged batch. The arrays
                that they divide have a batch of 1.
            page_table: [batch, pages]. k and v are then [pages, kv_heads, page_size, dim].
            k_scales, v_scales: of int8 keys and values, a float32 for each row.
            cache_dtype: "q8_0" or "q4_0", for keys and values that `quantize` has made.
            indices: [batch, 1 or kv_heads, q_length, count]. A query sees only the keys in its
                list, in which -1 is no key and none may be repeated.
            out: an array to write the output to, which is then returned.
            heads_inside: the output is stored as [batch, q_length, heads, value_dim].
            dropout, dropout_seed: the chance that a weight is dropped, and what decides which.
            arithmetic: what the CPU may compute products in: "f32", "bf16", "i16" or "i8". By
                default bf16 for bf16 arrays where that is faster, and otherwise f32.
            threads: by default PyTorch's count for tensors, and every core for NumPy's arrays.
        """
        out = options.pop("out") if "out" in options and "out" not in self._library.params else None
        options, params = self._split(options)
        return self._attend(q, k, v, options, params, out, bool(return_lse))  # type: ignore[no-any-return]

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
        **options: Any,
    ) -> Gradients:
        """The gradients of a loss, from those of `attention`'s results, `out` and `lse`.

        The options must be those of that call. `wrt` may also name "mask", "sinks" and a spec's
        real params, as "bias" or as "params.bias".
        """
        refuse_tracer(q, "q")
        native, results = self._library.native, (out, lse, d_out, d_lse)
        return gathered(native.attend_backward(q, k, v, *self._split(options), results, wrt))

    def attention_weights(
        self,
        q: Array,
        k: Array,
        *,
        heads: Sequence[int] | None = None,
        rows: Sequence[int] | None = None,
        **options: Any,
    ) -> Array:
        """The softmax weights, in q's type: [batch, heads, q_length, kv_length].

        `heads` and `rows` choose some of the heads and queries. The options are `attention`'s.
        """
        refuse_tracer(q, "q")
        return self._library.native.weights(q, k, *self._split(options), heads, rows)

    def attention_statistics(
        self,
        q: Array,
        k: Array,
        *,
        keys: Any = None,
        **options: Any,
    ) -> Statistics:
        """Each query's entropy and mean distance, and its weights on `keys`, in linear memory.

        `keys` is [batch, q_length, count]. The options are `attention`'s.
        """
        refuse_tracer(q, "q")
        return self._library.native.statistics(q, k, *self._split(options), keys)  # type: ignore[no-any-return]

    def describe(self, q: Array, k: Array, v: Array, **options: Any) -> str:
        """Names the kernels that `attention` would choose for these arguments."""
        with without_gradients():
            return self._library.native.describe(q, k, v, *self._split(options))


STOCK = Kernels(STOCK_LIBRARY)
