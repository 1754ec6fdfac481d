"""The whole attention layer."""

import copy
from typing import Any, Literal

import numpy as np

from ._arrays import (
    FLOATS,
    Array,
    checked,
    empty,
    export,
    list_field,
    small_array,
    type_name,
    workspace_beside,
)
from ._cache import Cache
from ._cache_types import CODES, checked_cache_type
from ._gpu import current_stream, on_gpu
from ._kernels import STOCK, Kernels
from ._options import checked_arithmetic, mask_field, param_fields, split_keywords
from ._paged import PagedCache, checked_sequences
from ._scalars import flag, integer, real
from ._statistics import Statistics, prepare_statistics
from ._tensors import refuse_tracer
from ._threads import workers

_WEIGHTS = ("qkv_weight", "proj_weight", "qkv_bias", "proj_bias")
_ROTARY = {None: 0, "halves": 1, "interleaved": 2}


def _size(value: int | None, name: str) -> int:
    return 0 if value is None else integer(value, name, 1)


def _matrix(value: Any, name: str, rank: int, gpu: Any) -> Any:
    return None if value is None else checked(value, name, FLOATS, [rank], gpu)


def _unpacked_type(matrix: Any) -> str:
    """Biases are kept as f32. NumPy has no bfloat16, so the native module takes uint16 for it."""
    return "float32" if matrix.ndim == 1 else type_name(matrix.dtype).replace("bfloat16", "uint16")


class Layer:
    """One QKV product, attention, and the output product.

    On the CPU it keeps a packed copy of the weights. CUDA tensors are read where they are.

    qkv_weight is [(heads + 2 * kv_heads) * head_dim, d_model]: all Q rows, then K, then V.
    proj_weight is [d_model, heads * head_dim]. They may be float32, float16 or bfloat16.

    `rotary` pairs components as "halves" (Llama) or "interleaved" (GPT-J). It turns the first
    `rotary_dim` of them, by `rotary_frequencies` or else by the powers of `rotary_base` (10000).

    `gates` multiplies each head's output, and a head with a gate of 0 costs nothing. `kept_heads`
    is for the weights of a pruned layer, which `LayerWeights` keeps track of.

    `arithmetic` is as for attention, and "bf16" and "i8" put the projections in bf16 too. By
    default a call runs in bf16 if x and the weights are all bfloat16 and that is faster.
    """

    def __init__(
        self,
        qkv_weight: Any,
        proj_weight: Any,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        qkv_bias: Any = None,
        proj_bias: Any = None,
        scale: float | None = None,
        rotary: Literal["halves", "interleaved"] | None = None,
        rotary_base: float | None = None,
        rotary_dim: int | None = None,
        rotary_frequencies: Any = None,
        gates: Any = None,
        kept_heads: Any = None,
        kernels: Kernels = STOCK,
        arithmetic: str | None = None,
    ) -> None:
        if rotary not in _ROTARY:
            raise ValueError(f"rotary is {rotary!r}; it must be 'halves', 'interleaved' or None")
        gpu = on_gpu(qkv_weight)
        weights = {
            "qkv_weight": _matrix(qkv_weight, "qkv_weight", 2, gpu),
            "proj_weight": _matrix(proj_weight, "proj_weight", 2, gpu),
            "qkv_bias": _matrix(qkv_bias, "qkv_bias", 1, gpu),
            "proj_bias": _matrix(proj_bias, "proj_bias", 1, gpu),
        }
        self._config = {
            "heads": integer(heads, "heads", 1),
            "kv_heads": _size(kv_heads, "kv_heads"),
            "head_dim": _size(head_dim, "head_dim"),
            "scale": None if scale is None else real(scale, "scale"),
            "rotary": _ROTARY[rotary],
            "rotary_base": 0.0 if rotary_base is None else real(rotary_base, "rotary_base"),
            "rotary_dim": _size(rotary_dim, "rotary_dim"),
            "rotary_frequencies": None,
            "arithmetic": None if arithmetic is None else checked_arithmetic(arithmetic),
            "gates": None if gates is None else small_array(gates, "gates", "float32", [heads]),
            "kept_heads": None
            if kept_heads is None
            else small_array(kept_heads, "kept_heads", "int32", [None]),
        }
        if rotary_frequencies is not None:
            pairs = (rotary_dim or head_dim or qkv_weight.shape[1] // heads) // 2
            self._config["rotary_frequencies"] = small_array(
                rotary_frequencies, "rotary_frequencies", "float32", [pairs]
            )
        self._kernels = kernels
        self._in_torch = workers(qkv_weight, None)[1]
        self._build(weights)
        self.heads = heads
        self.d_model: int = qkv_weight.shape[1]

    def _build(self, weights: dict[str, Any]) -> None:
        given = {name: each for name, each in weights.items() if each is not None}
        # Aliases, since a parameter lets go of its memory when its module is converted or moved.
        self._kept_alive = {name: w.detach() for name, w in given.items() if on_gpu(w) is not None}
        self._gpu = self._kept_alive.get("qkv_weight")
        self._layouts = {name: (tuple(w.shape), _unpacked_type(w)) for name, w in given.items()}
        fields = self._config | dict.fromkeys(_WEIGHTS) | {n: export(w) for n, w in given.items()}
        with current_stream(self._gpu) as stream:
            self._native = self._kernels._library.native.layer(fields, self._in_torch, stream)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights are unpacked, because their packing depends on the CPU."""
        weights = self._kept_alive
        if self._gpu is None:
            weights = {name: np.empty(*layout) for name, layout in self._layouts.items()}
            self._native.read_weights(weights)
        return vars(self) | dict.fromkeys(["_native", "_gpu", "_kept_alive"]), weights

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        self._build(state[1])

    def __copy__(self) -> "Layer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layer":
        twin = memo[id(self)] = object.__new__(type(self))
        if self._gpu is not None:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        else:
            memo[id(self._native)] = self._native  # Packed weights never change, so copies share.
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def describe(self) -> str:
        """Names the kernels that were chosen."""
        return self._native.describe()

    def cache(self, batch: int, capacity: int, dtype: str = "f32") -> Cache:
        """Room for `capacity` tokens of each sequence, as f32, f16, bf16, i8, q8_0 or q4_0."""
        code = CODES[checked_cache_type(dtype, "dtype")]
        batch, capacity = integer(batch, "batch", 0), integer(capacity, "capacity", 0)
        return Cache(self._native.cache(batch, capacity, code), batch, self._kernels)

    def __call__(self, x: Array, **options: Any) -> Array:
        """Maps [batch, length, d_model], or [length, d_model], to the same shape and type.

        `x` is float32, or on the CPU also float16 or bfloat16.

        The options are `causal` (True), `mask`, `threads`, a spec's params as for attention, and:
            cache: the tokens are appended to it, and attend to all of it.
            sequences: with a PagedCache, the one that each entry of the batch is appended to.
            starts: divides [length, d_model] into a ragged batch.
        """
        return self._run(x, {}, **options)

    def contributions(self, x: Array, **options: Any) -> Array:
        """Each head's part of the output, less its bias: [batch, length, heads, d_model].

        The options are those of a call. An `x` without a batch gives a result without one.
        """
        x = checked(x, "x", FLOATS, [2, 3])
        parts = empty(x, (*x.shape[:-1], self.heads, self.d_model), float32=True)
        self._run(x, {"contributions": export(parts)}, **options)
        return parts

    def statistics(self, x: Any, *, keys: Any = None, **options: Any) -> Statistics:
        """As `attention_statistics`. They are NaN for a head that is pruned, or gated to 0."""
        x = checked(x, "x", FLOATS, [2, 3])
        shape = (x.shape[0] if x.ndim == 3 else 1, self.heads, x.shape[-2])
        statistics, outputs = prepare_statistics(x, shape, keys)
        self._run(x, {"statistics": outputs}, **options)
        return statistics

    def _run(
        self,
        x: Array,
        outputs: dict[str, Any],
        /,
        *,
        causal: bool = True,
        cache: Cache | PagedCache | None = None,
        starts: Any = None,
        mask: Any = None,
        threads: int | None = None,
        **params: Any,
    ) -> Array:
        x = checked(x, "x", FLOATS, [2, 3] if starts is None else [2], self._gpu)
        if x.shape[-1] != self.d_model:
            raise ValueError(f"x has shape {list(x.shape)}, but d_model is {self.d_model}")
        refuse_tracer(x, "x")
        types = self._kernels._library.params
        options, params = split_keywords(params, types, known=frozenset(["sequences"]))
        sequences = options.get("sequences")
        if isinstance(cache, PagedCache) != (sequences is not None):
            raise TypeError("a PagedCache and sequences go together, but only one is given")
        y = empty(x, x.shape)
        fields = {
            "x": export(np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()),
            "y": export(y),
            "batch": x.shape[0] if x.ndim == 3 else 1,
            "length": x.shape[-2],
            "starts": None,
            **outputs,
            "causal": flag(causal, "causal"),
            "params": param_fields(params, types, self._gpu),
        }
        if starts is not None:
            fields["starts"] = list_field(starts, "starts", "int32", [None], self._gpu)
            fields["batch"] = len(starts) - 1
        if mask is not None:
            fields["mask"] = mask_field(mask, self._gpu)
        count, _ = workers(x, threads)
        if cache is None and self._gpu is not None:
            with current_stream(self._gpu) as stream:
                self._native.run_on_gpu(fields, stream, workspace_beside(x))
        elif cache is None:
            self._native.run(fields, None, count)
        elif isinstance(cache, Cache):
            with cache._lock:
                self._native.run(fields, cache._native, count)
        elif isinstance(cache, PagedCache):
            names = checked_sequences(sequences)
            if len(names) != fields["batch"]:
                raise ValueError(f"{len(names)} sequences are listed, but x has {fields['batch']}")
            with cache._lock:
                self._native.run_paged(fields, cache._native, names, count)
        else:
            raise TypeError(f"cache is a {type(cache).__name__}; make one with Layer.cache")
        return y
