"""A pool of pages of keys and values, for serving many sequences."""

from collections.abc import Iterable
from typing import Any, Literal, NoReturn, overload

from .._arrays import FLOATS, Array, checked, export
from .._cache_types import CODES, checked_cache_type
from .._kernels import STOCK, Kernels
from .._locks import Locked
from .._options import split_keywords
from .._scalars import flag, integer
from .._tensors import refuse_tracer

_SUPPLIED = ("page_table", "kv_lengths", "kv_starts", "k_scales", "v_scales", "cache_dtype")


def _name(sequence: Any) -> int:
    return integer(sequence, "sequence", -(2**63), 2**63 - 1)


def checked_sequences(sequences: Any) -> list[int]:
    if not isinstance(sequences, Iterable):
        raise TypeError(f"sequences is {sequences!r}; it must be a list of the cache's sequences")
    return [_name(each) for each in sequences]


class PagedCache(Locked):
    """Keys and values in `pages` pages of `page_size` tokens, which sequences take and share.

    `dtype` is f32, f16, bf16, i8, q8_0 or q4_0. With `latent`, a value is the first `value_dim`
    components of its key, and is not stored again.

    `window` is (left, right) as for attention, or `left` alone. Attention then applies it, and each
    append first frees the pages that lie wholly before the window of its first token.

    A sequence is named by an integer, which is never used again. A call that fails changes nothing.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: str = "f32",
        value_dim: int | None = None,
        window: int | tuple[int | None, int | None] | None = None,
        *,
        latent: bool = False,
        kernels: Kernels = STOCK,
    ) -> None:
        super().__init__()
        self.pages = integer(pages, "pages")
        self.page_size = integer(page_size, "page_size")
        self.kv_heads = integer(kv_heads, "kv_heads")
        self.head_dim = integer(head_dim, "head_dim")
        self.value_dim = self.head_dim if value_dim is None else integer(value_dim, "value_dim", 1)
        self.dtype = checked_cache_type(dtype, "dtype")
        self.latent = flag(latent, "latent")
        if window is not None and not isinstance(window, tuple | list):
            window = integer(window, "window", 0), None
        self.window = window
        self._kernels = kernels
        self._native = kernels._library.native.paged_cache(
            vars(self) | {"dtype": CODES[dtype]},
            {"kv_heads": kv_heads, "head_dim": head_dim, "window": window},
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PagedCache cannot be copied or pickled; fork a sequence to branch it")

    @property
    def free_pages(self) -> int:
        with self._lock:
            return self._native.free_pages()

    def create(self) -> int:
        """A new sequence, with no tokens."""
        with self._lock:
            return self._native.create()

    def fork(self, sequence: int) -> int:
        """A copy of a sequence. They share their pages, until either would write to one."""
        with self._lock:
            return self._native.fork(_name(sequence))

    def append(self, sequence: int, k: Any, v: Any = None) -> None:
        """Converts and stores k and v, each [kv_heads, tokens, dim]. A latent cache takes no v."""
        refuse_tracer(k, "k")
        if v is None and not self.latent:
            raise TypeError("v is missing; only a latent cache takes its values from k")
        keys = export(checked(k, "k", FLOATS, [3]))
        values = None if v is None else export(checked(v, "v", FLOATS, [3]))
        with self._lock:
            self._native.append(_name(sequence), keys, values)

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        with self._lock:
            self._native.truncate(_name(sequence), integer(length, "length"))

    def release(self, sequence: int) -> None:
        """Ends a sequence, and frees the pages that no other shares."""
        with self._lock:
            self._native.release(_name(sequence))

    def length(self, sequence: int) -> int:
        with self._lock:
            return self._native.length(_name(sequence))

    @overload
    def attention(
        self,
        q: Array,
        sequences: Iterable[int],
        *,
        return_lse: Literal[False] = False,
        **options: Any,
    ) -> Array: ...
    @overload
    def attention(
        self, q: Array, sequences: Iterable[int], *, return_lse: Literal[True], **options: Any
    ) -> tuple[Array, Array]: ...
    def attention(
        self,
        q: Array,
        sequences: Iterable[int],
        *,
        return_lse: bool = False,
        **options: Any,
    ) -> Array | tuple[Array, Array]:
        """`attnc.attention`, with its options, over the keys and values of `sequences`.

        q is [len(sequences), heads, q_length, dim], or has a batch of 1 that `q_starts` divides.
        """
        refuse_tracer(q, "q")
        library, names = self._kernels._library, checked_sequences(sequences)
        out = None if "out" in library.params else options.pop("out", None)
        options, params = split_keywords(options, library.params)
        for name in _SUPPLIED:
            if options.get(name) is not None:
                raise TypeError(f"{name} is given, but the cache has its own")
        with self._lock:
            return library.native.attend_paged(  # type: ignore[no-any-return]
                self._native, self.value_dim, names, q, options, params, out, return_lse
            )
