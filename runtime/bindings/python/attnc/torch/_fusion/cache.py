"""A layer's cache, standing in a cache of Transformers.

The host's entry changes its class, and keeps counting tokens as the host does. Anything that wants
its keys as tensors gets them, and the entry is then the host's again.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ..._caches.cache import Cache
from ..._layers.layer import Layer
from .masks import NO_PAST, DeclinedError, Flags, Past, window_of

_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_LEAST_CAPACITY = 256


@dataclass
class Held:
    native: Cache
    capacity: int
    dtype: torch.dtype
    head_shape: tuple[int, int] | None
    """The key heads and their dimension, if the keys are stored as the host's would be."""
    stored: Flags | None = None
    has_slid: bool = False


def _handed_back(name: str) -> property:
    def get(entry: "HeldLayer") -> Any:
        entry.hand_back()
        return getattr(entry, name)

    def put(entry: "HeldLayer", value: Any) -> None:
        entry.hand_back()
        setattr(entry, name, value)

    return property(get, put)


class HeldLayer(DynamicLayer):  # type: ignore[misc]
    held: Held
    cumulative_length: int

    keys, values = _handed_back("keys"), _handed_back("values")

    def past(self) -> Past:
        return Past(self.cumulative_length, self.held.stored)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self.hand_back()
        return self.update(*args, **kwargs)

    def reset(self) -> None:
        self._become_the_hosts()
        self.reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop takes the number of tokens to remove, negated")
        if tokens_to_remove == 0:
            return
        held, length = self.held, max(self.cumulative_length + int(tokens_to_remove), 0)
        for sequence, count in enumerate(self.past().rows(held.native._batch)[:, :length].sum(1)):
            held.native.truncate(sequence, int(count))
        self.cumulative_length = length
        if held.stored is not None:
            held.stored = None if held.stored[:, :length].all() else held.stored[:, :length]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.held.native._batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        held = self.held
        sources = torch.arange(held.native._batch)[indices].tolist()
        if len(sources) == held.native._batch:
            held.native.reorder(sources)
        else:
            held.native = held.native.select(sources, held.capacity)
        if held.stored is not None:
            held.stored = held.stored[sources]

    def hand_back(self) -> None:
        """Padding has zeros for its keys and values."""
        held, length = self.held, self.cumulative_length
        if held.head_shape is None:
            raise RuntimeError(
                "a fused latent layer's cache has no tensors of keys and values; call "
                "attnc.torch.unfuse(model), and start another cache"
            )
        batch, (heads, dim), count = held.native._batch, held.head_shape, length
        if isinstance(self, DynamicSlidingWindowLayer):
            count = min(count, held.capacity if self.record_past else self.sliding_window - 1)
        both = np.empty((2, batch, heads, count, dim), np.float32)
        held.native._native.read(*both)
        stored = self.past().rows(batch)[:, None, length - count :, None]
        rows = np.minimum(count - stored[:, :, ::-1].cumsum(2)[:, :, ::-1], count - 1)
        keys, values = (np.take_along_axis(each, rows, 2) * stored for each in both)
        self._become_the_hosts()
        self.keys, self.values = (torch.from_numpy(each).to(held.dtype) for each in (keys, values))

    def _become_the_hosts(self) -> None:
        self.__class__ = type(self).__bases__[-1]
        del self.held
        if not isinstance(self, DynamicSlidingWindowLayer):
            del self.cumulative_length


class HeldSlidingLayer(HeldLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    pass


_HOLDING = {DynamicLayer: HeldLayer, DynamicSlidingWindowLayer: HeldSlidingLayer}


class Slot:
    """One module's place in the host's cache, for one call."""

    def __init__(self, cache: Any, index: int, cross: bool) -> None:
        self._whole, self._index, self._cross = cache, index, cross
        paired = isinstance(cache, EncoderDecoderCache)
        if paired:
            cache = cache.cross_attention_cache if cross else cache.self_attention_cache
        if type(cache) is not DynamicCache or cache.offloading or (cross and not paired):
            raise DeclinedError(f"its cache is a {type(cache).__name__}")
        while len(cache.layers) <= index and cache.layer_class_to_replicate:
            cache.layers.append(cache.layer_class_to_replicate())
        entry = self._entry = cache.layers[index]
        if isinstance(entry, HeldLayer):
            if cross and not self._whole.is_updated.get(index):
                raise DeclinedError("its cache holds another context")
        elif type(entry) not in _HOLDING or entry.get_seq_length() > 0:
            raise DeclinedError("its cache holds tensors of the model's own")

    def past(self) -> Past:
        return self._entry.past() if isinstance(self._entry, HeldLayer) else NO_PAST

    def columns(self, added: int) -> int:
        """How many the host's mask has."""
        return int(self._entry.get_mask_sizes(added)[0])

    def with_room(
        self, layer: Layer, x: Tensor, added: int, dtype: str | None, *, is_masked: bool
    ) -> Held:
        """A cache doubles when it is full. Under a window it slides instead, where it may."""
        entry, window = self._entry, window_of(layer)[0]
        needed = self.past().length + added
        slides = window >= 0 and entry.is_sliding and not (is_masked or entry.record_past)
        # The system gives a cache its memory only as the tokens arrive.
        capacity = needed if self._cross else max(2 * window + 2, _LEAST_CAPACITY)
        if not (slides or self._cross):
            capacity = max(capacity, 2 * needed)
        if not isinstance(entry, HeldLayer):
            native = layer.cache(x.shape[0], capacity, dtype or _TYPES[x.dtype])
            fresh = Held(native, capacity, x.dtype, _head_shape(layer))
            vars(entry).update(
                held=fresh, cumulative_length=0, is_initialized=True, device=x.device
            )
            entry.__class__ = _HOLDING[type(entry)]
        held: Held = entry.held
        if is_masked and held.has_slid:
            raise DeclinedError("it has a mask of its own, and its window has moved on")
        if needed > held.capacity and slides:
            held.has_slid = True
        elif needed > held.capacity:
            held.native = held.native.select(list(range(held.native._batch)), capacity)
            held.capacity = capacity
        return held

    def commit(self, added: int, stored: Flags | None) -> None:
        self._entry.cumulative_length += added
        if stored is not None:
            self._entry.held.stored = stored
        if self._cross:
            self._whole.is_updated[self._index] = True


def _head_shape(layer: Layer) -> tuple[int, int] | None:
    if "k_weight" not in layer._layouts:
        return None
    dim: Any = layer._config["head_dim"]
    return layer._layouts["k_weight"][0][0] // dim, dim
