"""What a host's dense mask says. Most are only causality, a window and padding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakTensorKeyDictionary

from ..._arrays import compact
from ..._layers.config import Fields
from ..._layers.layer import Layer

Flags = NDArray[np.bool_]


class DeclinedError(RuntimeError):
    """The layer cannot take a module or a call. The message says why."""


class Past(NamedTuple):
    """The tokens in the host's cache. Those that were padding have no row in the layer's."""

    length: int
    stored: Flags | None
    """[batch, n] says which of the first n tokens have a row. All later ones have."""

    @property
    def has_gaps(self) -> bool:
        return self.stored is not None

    def rows(self, batch: int, added: int = 0) -> Flags:
        """The same, for every token and `added` more."""
        rows = np.ones((batch, self.length + added), bool)
        if self.stored is not None:
            rows[:, : self.stored.shape[1]] = self.stored
        return rows


NO_PAST = Past(0, None)


class View(NamedTuple):
    """The sizes of a call, and what limits its queries' sight apart from the mask."""

    batch: int
    queries: int
    added: int
    """How many keys the call brings."""
    cross: bool
    causal: bool
    left: int
    right: int
    """These are the window's sides, or -1."""
    has_sinks: bool
    skip: bool

    @classmethod
    def of(
        cls, layer: Layer, x: Tensor, context: Tensor | None, causal: bool, skip: bool
    ) -> "View":
        config, (batch, queries, _) = layer._config, x.shape
        cross = "cross" in config
        added = queries if not cross else 0 if context is None else context.shape[1]
        return cls(batch, queries, added, cross, causal, *window_of(layer), "sinks" in config, skip)


def window_of(layer: Layer) -> tuple[int, int]:
    """A layer's settings name the fields of an option by plus signs, and omit those that are 0."""
    config: Fields = layer._config
    return (config.get("window", 0), config.get("window+", 0)) if "window++" in config else (-1, -1)


class Pattern(NamedTuple):
    causal: bool
    padding: NDArray[np.int32] | None
    """As the layer takes it."""
    stored: Flags | None
    """With padding, what `Past.stored` is after the call."""

    @property
    def starts_late(self) -> bool:
        return self.padding is not None and bool(self.padding[:, 0].any())


def _hidden_value(mask: Tensor) -> Any:
    return False if mask.dtype == torch.bool else -torch.inf


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min


def _has_soft_entries(mask: Tensor, view: View) -> bool:
    """A row of the lowest float hides nothing, so its query takes the mean of every value."""
    if mask.dtype == torch.bool or view.has_sinks:
        return False
    return bool((mask == torch.finfo(mask.dtype).min).any())


def _seen(keys: Flags, first_query: Any, view: View, causal: bool) -> Flags:
    """[batch, queries or 1, keys]: what the layer would let each query see."""
    seen, right = keys[:, None, :], 0 if causal else view.right
    if view.left < 0 and right < 0:
        return seen
    key_places = keys.cumsum(1, np.int32)[:, None, :] - 1
    places = (first_query[:, None] + np.arange(view.queries)).astype(np.int32)[:, :, None]
    if view.left >= 0:
        seen = seen & (key_places >= places - view.left)
    return seen & (key_places <= places + right) if right >= 0 else seen


def _find_pattern(mask: Tensor, past: Past, view: View) -> Pattern | None:
    """Guesses the padding, and compares the mask with what the layer would do under that guess."""
    flags = _visible(mask)
    if mask.dtype != torch.bool and (mask.ne(0) & flags).any():
        return None
    columns = past.length + view.added
    visible = np.broadcast_to(flags.numpy()[:, 0], (view.batch, *flags.shape[2:]))
    if visible.shape[2] < columns:  # A sliding cache has no columns for the tokens that it dropped.
        visible = np.pad(visible, ((0, 0), (0, 0), (columns - visible.shape[2], 0)))

    new = visible[:, :, past.length :].any(1)
    before = new.argmax(1) if view.added else np.zeros(view.batch, int)
    end, index = before + new.sum(1), np.arange(view.added)
    real = (index >= before[:, None]) & (index < end[:, None])
    earlier = past.rows(view.batch)
    keys, counts = np.concatenate([earlier, real], 1), earlier.sum(1)
    if (view.cross and not keys.any(1).all()) or (not view.skip and (counts * before).any()):
        return None

    for causal in (False,) if view.cross or view.causal else (False, True):
        differs = (visible != _seen(keys, counts - before, view, causal)).any(2)
        if not (differs & real if view.skip else differs).any():
            break
    else:
        return None
    causal = causal or view.causal
    if real.all():
        return Pattern(causal, None, None)
    is_soft = not view.skip and _has_soft_entries(mask, view)
    if is_soft and not _seen(keys, counts - before, view, causal).any(2).all():
        return None
    return Pattern(causal, np.stack([before, view.added - end], 1).astype(np.int32), keys)


# A model's layers share a mask. Each compares its bytes, since a version counter misses writes.
_patterns = WeakTensorKeyDictionary()


def pattern_of(mask: Tensor, past: Past, view: View) -> Pattern | None:
    """Returns None if the mask says more than a pattern can."""
    own = compact(mask.detach(), but_last=True)
    if own.shape[1] != 1 or 0 in (view.batch, view.queries) or own.shape[3] < max(view.added, 1):
        return None
    contents = (own.view(torch.int16) if own.dtype == torch.bfloat16 else own).numpy().tobytes()
    stored = None if past.stored is None else past.stored.tobytes()
    question = view, past.length, stored, own.shape, own.dtype, contents
    known = _patterns.get(mask)
    if known is None or known[0] != question:
        known = _patterns[mask] = question, _find_pattern(own, past, view)
    pattern: Pattern | None = known[1]
    return pattern


def _refuse_seen_padding() -> RuntimeError:
    return RuntimeError(
        "a query sees a cached token that was padding, which a fused layer has no key for; hide it "
        "in every call's attention mask, or call attnc.torch.unfuse(model)"
    )


def require_whole(past: Past, view: View) -> None:
    """Raises unless the layer may run a call that has no mask."""
    if past.has_gaps:
        raise _refuse_seen_padding()
    if 0 <= view.left < past.length + view.added - 1:
        raise DeclinedError("no mask limits it to its window")
    if view.causal and past.length > 0:
        raise DeclinedError("several queries follow a cache, with no mask to place them")


def require_applicable(mask: Tensor, past: Past, view: View) -> None:
    """Raises unless the layer gives the host's result when it is given this mask."""
    columns = mask.shape[3]
    if past.has_gaps:
        gaps = torch.from_numpy(~past.rows(view.batch, view.added)[:, None, None, -columns:])
        if (_visible(mask) & gaps).any():
            raise _refuse_seen_padding()
    if not 0 <= view.left < columns - 1:
        return
    visible, own = _visible(mask).expand(-1, -1, view.queries, -1), columns - view.queries
    if visible.tril(own - view.left - 1).any() or (
        view.right >= 0 and visible.triu(own + view.right + 1).any()
    ):
        raise DeclinedError("its mask reaches outside its window")
    if _has_soft_entries(mask, view) and not visible.any(3).all():
        raise DeclinedError("padding takes the mean of values outside its window; try skip_padding")


def combined(mask: Any, bias: Tensor | None) -> Any:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def over_cache(mask: Tensor, past: Past, added: int, capacity: int) -> Tensor:
    """From a column for each of the host's tokens to one for each row of the layer's cache."""
    length, hidden = past.length + added, _hidden_value(mask)
    sides = length - mask.shape[3], capacity - length
    wide = pad(compact(mask, but_last=True), sides, value=hidden)
    if past.stored is None:
        return wide
    rows = past.rows(len(past.stored), capacity - past.length)
    order = torch.from_numpy(np.argsort(~rows, 1, kind="stable"))
    return wide.take_along_dim(order[:, None, None], 3)
