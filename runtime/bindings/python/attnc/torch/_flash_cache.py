"""The cache of `flash_attn_with_kvcache`, which is the caller's tensors."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import fetched, small_array
from .._library import Values
from . import _flash


class Cache:
    """Checks where each of `batch` sequences lies. A length counts the padding before it too."""

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        batch: int,
        lengths: int | Tensor | None,
        slots: Tensor | None,
        padding: Tensor | None,
        table: Tensor | None,
    ) -> None:
        if table is not None:
            _flash.require_rank(2, block_table=table)
            if slots is not None or padding is not None:
                raise ValueError("block_table takes neither cache_batch_idx nor cache_leftpad")
        self._keys, self._values, self._table = keys, values, table
        self._capacity = keys.shape[1] * (1 if table is None else table.shape[1])

        def listed(given: Any, name: str, most: int) -> list[int]:
            given = [given] * batch if isinstance(given, int) else fetched(given, name)
            numbers: list[int] = small_array(given, name, "int32", [batch]).tolist()
            if not all(0 <= n <= most for n in numbers):
                raise ValueError(f"{name} is {numbers}; each must be from 0 to {most}")
            return numbers

        full = self._capacity
        self._lengths = listed(full if lengths is None else lengths, "cache_seqlens", full)
        self._slots = listed(
            range(batch) if slots is None else slots,
            "cache_batch_idx",
            len(keys if table is None else table) - 1,
        )
        self._padding = listed(0 if padding is None else padding, "cache_leftpad", full)
        self._is_one_batch = slots is None and not any(self._padding)

    def _column(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._keys.device)[:, None]

    def next_rows(self, count: int) -> Tensor:
        """[batch, count]: the positions after each sequence's last."""
        return self._column(self._lengths) + torch.arange(count, device=self._keys.device)

    def append(self, k: Tensor, v: Tensor) -> None:
        count = k.shape[1]
        for name, x, cache in (("k", k, self._keys), ("v", v, self._values)):
            shape = [len(self._lengths), count, *cache.shape[2:]]
            if list(x.shape) != shape or x.dtype != cache.dtype:
                raise ValueError(f"{name} must have the shape {shape} and the type {cache.dtype}")
        if (longest := max(self._lengths, default=0)) + count > self._capacity:
            raise ValueError(
                f"{count} new keys do not fit after {longest} in a cache of {self._capacity}"
            )
        slots, rows = self._column(self._slots), self.next_rows(count)
        if self._table is not None:
            size = self._keys.shape[1]
            slots, rows = self._table[slots, rows // size], rows % size
            if ((slots < 0) | (slots >= len(self._keys))).any():
                raise ValueError(f"block_table names a page outside the cache's {len(self._keys)}")
        self._keys[slots, rows], self._values[slots, rows] = k, v
        self._lengths = [n + count for n in self._lengths]

    def attend(self, q: Tensor, options: Values) -> _flash.Results:
        keys, values = self._keys, self._values
        if self._is_one_batch:
            if self._table is None:
                keys, values = keys[: len(q)], values[: len(q)]
            lists = {"kv_lengths": self._lengths, "page_table": self._table}
            return _flash.attend(q, keys, values, options | lists)

        def attend_one(b: int) -> _flash.Results:
            rows = self._slots[b], None, slice(self._padding[b], self._lengths[b])
            slopes = options["alibi_slopes"]
            own = {"alibi_slopes": slopes[b]} if slopes is not None and slopes.dim() == 2 else {}
            return _flash.attend(q[b : b + 1], keys[rows], values[rows], options | own)

        return _flash.joined(map(attend_one, range(len(q))))
