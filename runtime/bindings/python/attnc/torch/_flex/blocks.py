"""The mask that a BlockMask stands for.

As in compiled FlexAttention, a block that is not listed is hidden, and the mask_mod decides only in
those that are listed as partial. The blocks join the mask as a table, by which tiles are skipped.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .checks import has_values
from .steps import VARIABLES
from .terms import Kind, Term, literal, term

_HIDDEN, _PARTIAL, _FULL = range(3)

_known: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], Tensor]] = weakref.WeakKeyDictionary()


class Blocks(NamedTuple):
    table: Tensor
    spans: tuple[int, ...]
    """How many sequences, heads, rows and keys share an element. 0 stands for all."""


def _table(blocks: Any) -> Tensor:
    """[batch, heads, rows of blocks, columns of blocks]"""
    columns = -(-blocks.seq_lengths[1] // blocks.BLOCK_SIZE[1])
    table = blocks.kv_indices.new_zeros(*blocks.kv_num_blocks.shape, columns + 1)
    for counts, indices, kind in (
        (blocks.kv_num_blocks, blocks.kv_indices, _PARTIAL),
        (blocks.full_kv_num_blocks, blocks.full_kv_indices, _FULL),
    ):
        if counts is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            table = table.scatter(
                -1, indices.long().where(listed, columns).clamp(max=columns), kind
            )
    return table[(None,) * (4 - table.dim())][..., :columns].contiguous()  # type: ignore[no-any-return]


def _remembered_table(blocks: Any) -> Tensor:
    """The lists may be changed in place, and comparing them is quicker than reading them again."""
    if (
        torch.compiler.is_compiling()
        or not has_values(blocks.kv_indices)
        or blocks.kv_indices.is_cuda
    ):
        return _table(blocks)
    lists = (
        blocks.kv_num_blocks,
        blocks.kv_indices,
        blocks.full_kv_num_blocks,
        blocks.full_kv_indices,
    )
    given = [
        torch.tensor((*blocks.seq_lengths, *blocks.BLOCK_SIZE)),
        *(x for x in lists if x is not None),
    ]
    old, table = _known.get(blocks, ((), None))
    if table is None or len(old) != len(given) or not all(map(torch.equal, old, given)):
        table = _table(blocks)
        _known[blocks] = [x.clone() for x in given], table
    return table


def blocks_of(blocks: Any, query: Tensor, key: Tensor) -> Blocks:
    if not isinstance(blocks, flex.BlockMask):
        raise TypeError(f"block_mask is a {type(blocks).__name__}; pass a function as mask_mod")
    if tuple(blocks.seq_lengths) != (query.shape[2], key.shape[2]):
        raise ValueError(
            f"block_mask is for {blocks.seq_lengths[0]} queries and {blocks.seq_lengths[1]} keys, "
            f"but there are {query.shape[2]} and {key.shape[2]}"
        )
    table = _remembered_table(blocks)
    spans = [0 if table.shape[axis] == 1 else 1 for axis in range(2)]
    return Blocks(table, (*spans, *[operator.index(size) for size in blocks.BLOCK_SIZE]))


def through_blocks(mask: Term, table: int, spans: Sequence[int]) -> Term:
    """`table` is the number of that input."""
    positions = (term("input", Kind.INT, value=n) for n in range(1, len(VARIABLES)))
    subscripts = [
        literal(0) if span == 0 else i if span == 1 else i / span
        for i, span in zip(positions, spans, strict=True)
    ]
    kind = term("element", Kind.INT, subscripts, table)
    return (kind > _HIDDEN) & ((kind >= _FULL) | mask)
