"""The whole attention layer."""

import copy
import os
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from .. import _native
from .._arrays import FLOATS, Array, checked, empty, export, fetched, type_name
from .._cache_types import CODES, checked_cache_type
from .._caches.cache import Cache
from .._caches.paged import PagedCache, checked_sequences
from .._gpu import current_stream, on_gpu
from .._kernels import STOCK, Kernels
from .._options import checked_arithmetic, split_keywords
from .._scalars import integer
from .._statistics import Statistics
from .._tensors import refuse_tracer, torch_of
from .config import Fields, Latent, checked_weights, scaling_options
from .hub import folder_of

_OPTIONS = frozenset([*_native.layer_options, "sequences"])
_PARTS = ("encoder", "decoder", "cross", "text", "vision")


def _unpacked_type(matrix: Any) -> str:
    """Biases are kept as f32. NumPy has no bfloat16, so the native module takes uint16 for it."""
    return "float32" if matrix.ndim == 1 else type_name(matrix.dtype).replace("bfloat16", "uint16")


def _fields(saved: Fields, weights: Fields, options: Fields, scaling: Any = None) -> Fields:
    """A layer's configuration as plain numbers, with its own copy of each list."""
    matrices = {name: export(w) for name, w in weights.items()}
    on_host = {name: fetched(value, name) for name, value in options.items()}
    return _native.layer_fields(saved | matrices, on_host, scaling)


class Layer:
    """One QKV product, attention, and the output product.

    On the CPU it keeps a packed copy of the weights. CUDA tensors are read where they are.

    qkv_weight is [(heads + 2 * kv_heads) * head_dim, d_model]: all Q rows, then K, then V. It may
    also be a tuple of the three, and qkv_bias then too, or a `Latent`. proj_weight is
    [d_model, heads * head_dim]. They may be float32, float16 or bfloat16. By default `kv_heads` is
    `heads`, and `head_dim` is d_model / heads.

    `causal` is what a call is unless it says otherwise. `scale`, `window`, `softcap`,
    `tolerance`, `alibi_slopes` and `sinks` are as for attention. A `cross` layer takes its keys and
    values from a call's context, and needs the three weights apart. With `borrows_cache` the second
    and third are None, and each call takes the cache that another layer has just appended its
    tokens to.

    `q_norm`, `k_norm` and `v_norm`, of [head_dim], are the gains of an RMS normalisation of each
    head, with `norm_epsilon` (1e-6). With `norm_across_heads`, each normalises all of its heads
    together, and has head_dim gains for each.

    `distance_bias` is [heads, 2 * reach + 1]. The logit of query i and key j gains its column
    reach + j - i, or else the nearest one.

    `rotary` pairs components as "halves" (Llama) or "interleaved" (GPT-J). It turns the first
    `rotary_dim` of them, by `rotary_frequencies` or else by the powers of `rotary_base` (10000).
    `rotary_scaling` is a dict of a "rope_type" and those of these settings that the type has:
    factor, original_max_position_embeddings, low_freq_factor, high_freq_factor, beta_fast,
    beta_slow, truncate, attention_factor, short_factor and long_factor.

    Attention's output is multiplied by the sigmoid of x's projection by `gate_weight`.

    `gates` multiplies each head's output, and a head with a gate of 0 costs nothing. `kept_heads`
    is for the weights of a pruned layer, which `LayerWeights` keeps track of.

    `arithmetic` is as for attention, and the projections run in it too, on a rounded copy. By
    default a call runs in bf16 if x and the weights are all bfloat16 and that is faster.
    """

    def __init__(
        self,
        qkv_weight: Any,
        proj_weight: Any,
        heads: int,
        *,
        qkv_bias: Any = None,
        proj_bias: Any = None,
        gate_weight: Any = None,
        gate_bias: Any = None,
        rotary_scaling: Mapping[str, Any] | None = None,
        kernels: Kernels = STOCK,
        arithmetic: str | None = None,
        **options: Any,
    ) -> None:
        weights = checked_weights(
            qkv_weight, qkv_bias, proj_weight=proj_weight, proj_bias=proj_bias,
            gate_weight=gate_weight, gate_bias=gate_bias,
        )  # fmt: skip
        options["heads"] = heads
        if isinstance(qkv_weight, Latent):
            norms = {name: getattr(qkv_weight, name) for name in ("q_down_norm", "kv_down_norm")}
            options = dict(**norms, **options)
        config = _fields({}, weights, options, scaling_options(rotary_scaling))
        if options.get("cross") and options.get("causal"):
            raise ValueError("a cross layer cannot be causal")
        self._set_up(config, weights, kernels, arithmetic, next(iter(weights.values())))

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        part: Literal["encoder", "decoder", "cross", "text", "vision"] | None = None,
        *,
        revision: str | None = None,
        gates: Any = None,
        tolerance: float | None = None,
        kernels: Kernels = STOCK,
        arithmetic: str | None = None,
    ) -> "Layer":
        """One layer of the model in a folder with config.json and safetensors, as it computes it.

        "owner/name" that is no folder is downloaded from the Hugging Face Hub, at `revision`.
        A model with several kinds of attention needs `part`. If PyTorch has been imported, the
        layer runs on its threads.
        """
        if part not in (None, *_PARTS):
            raise ValueError(f"part is {part!r}; it must be None or one of {', '.join(_PARTS)}")
        index = integer(layer, "layer")
        config, weights = _native.Model(folder_of(folder, revision)).read(index, part)
        options = {"gates": gates, "tolerance": tolerance}
        return cls._from_fields(config, options, weights, arithmetic, kernels)

    @classmethod
    def _from_fields(
        cls,
        saved: Fields,
        options: Fields,
        weights: Fields,
        arithmetic: str | None,
        kernels: Kernels = STOCK,
    ) -> "Layer":
        """`saved` is what the reader of models says, and `options` add to it."""
        config = _fields(saved, weights, options)
        torch = sys.modules.get("torch")
        self = object.__new__(cls)
        self._set_up(config, weights, kernels, arithmetic, torch and torch.empty(0, device="cpu"))
        return self

    def _set_up(
        self, config: Fields, weights: Fields, kernels: Kernels, arithmetic: str | None, like: Any
    ) -> None:
        self._config = config | {
            "arithmetic": None if arithmetic is None else checked_arithmetic(arithmetic)
        }
        self._kernels = kernels
        self._in_torch = torch_of(like) is not None
        self._build(weights)
        self.heads: int = config["heads"]
        self.d_model: int = weights["proj_weight"].shape[0]

    def _build(self, weights: Fields) -> None:
        # Aliases, since a parameter lets go of its memory when its module is converted or moved.
        self._kept_alive = {n: w.detach() for n, w in weights.items() if on_gpu(w) is not None}
        self._gpu = next(iter(self._kept_alive.values()), None)
        self._layouts = {name: (tuple(w.shape), _unpacked_type(w)) for name, w in weights.items()}
        fields = self._config | {name: export(w) for name, w in weights.items()}
        with current_stream(self._gpu) as stream:
            self._native = self._kernels._library.native.layer(fields, self._in_torch, stream)

    def _unpacked(self) -> Fields:
        weights = {name: np.empty(*layout) for name, layout in self._layouts.items()}
        self._native.read_weights(weights)
        return weights

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights are unpacked, because their packing depends on the CPU."""
        weights = self._unpacked() if self._gpu is None else self._kept_alive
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
        """Room for `capacity` tokens of each sequence, as f32, f16, bf16, i8, q8_0 or q4_0.

        If that is more than the left side of the layer's window, a sequence may grow without limit.
        """
        code = CODES[checked_cache_type(dtype, "dtype")]
        batch, capacity = integer(batch, "batch", 0), integer(capacity, "capacity", 0)
        with current_stream(self._gpu) as stream:
            return Cache(self._native.cache(batch, capacity, code, stream), batch, self._kernels)

    def project_context(
        self, context: Any, dtype: str = "f32", *, threads: int | None = None
    ) -> Cache:
        """A cross layer's keys and values, which later calls take as their `context`."""
        context = checked(context, "context", FLOATS, [2, 3], self._gpu)
        *batch, length, _ = context.shape
        cache = self.cache(batch[0] if batch else 1, length, dtype)
        no_tokens = empty(context, (*batch, 0, self.d_model))
        refuse_tracer(context, "context")
        options = {"context": context, "threads": threads}
        self._native.run(self._gpu, no_tokens, options, {}, "", None, cache._native, None)
        return cache

    def __call__(self, x: Array, **options: Any) -> Array:
        """Maps [batch, length, d_model], or [length, d_model], to the same shape and type.

        `x` is float32, float16 or bfloat16.

        The options are `causal`, `mask`, `threads`, a spec's params as for attention, and:
            cache: the tokens are appended to it, and attend to all of it.
            sequences: with a PagedCache, the one that each entry of the batch is appended to.
            tolerance: this replaces the layer's own.
            starts: divides [length, d_model] into a ragged batch.
            positions: each token's, for the rotary embedding. By default they follow the cache's.
            rotary_cos, rotary_sin: in their place, float32 [batch or 1, length, pairs or more].
            padding: [batch, 2], the tokens at each sequence's start and end that have no key.
            skip_padding: they have no query either, and their output is zeros.
            context: for a cross layer, [batch, length, width] or what `project_context` made. An
                array replaces what `cache` holds, and later calls then need only the cache.
        """
        return self._run(x, options)  # type: ignore[no-any-return]

    def contributions(self, x: Array, **options: Any) -> Array:
        """Each head's part of the output, less its bias: [batch, length, heads, d_model].

        The options are those of a call. An `x` without a batch gives a result without one.
        """
        return self._run(checked(x, "x", FLOATS, [2, 3]), options, "contributions")  # type: ignore[no-any-return]

    def statistics(self, x: Any, *, keys: Any = None, **options: Any) -> Statistics:
        """As `attention_statistics`. They are NaN for a head that is pruned, or gated to 0."""
        return self._run(checked(x, "x", FLOATS, [2, 3]), options, "statistics", keys)  # type: ignore[no-any-return]

    def _run(self, x: Any, keywords: Fields, inspect: str = "", keys: Any = None) -> Any:
        refuse_tracer(x, "x")
        cache = keywords.pop("cache", None)
        options, params = split_keywords(keywords, self._kernels._library.params, _OPTIONS)
        if isinstance(context := options.get("context"), Cache):
            if cache is not None or not self._config.get("cross"):
                raise TypeError(
                    "a projected context is for a cross layer, and in place of its cache"
                )
            cache = options.pop("context")
        elif context is not None:
            refuse_tracer(context, "context")
        sequences = options.pop("sequences", None)
        if isinstance(cache, PagedCache) != (sequences is not None):
            raise TypeError("a PagedCache and sequences go together, but only one is given")
        call = self._gpu, x, options, params, inspect, keys
        if cache is None:
            return self._native.run(*call, None, None)
        if not isinstance(cache, (Cache, PagedCache)):
            raise TypeError(f"cache is a {type(cache).__name__}; make one with Layer.cache")
        names = None if sequences is None else checked_sequences(sequences)
        with cache._lock:
            return self._native.run(*call, cache._native, names)
