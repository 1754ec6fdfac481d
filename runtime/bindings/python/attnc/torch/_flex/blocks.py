"""The mask that a BlockMask stands for.

`create_block_mask` derives the blocks from its mask_mod, so the function alone says it all. Blocks
that were listed by hand say more, and then join the mask as a table.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as flex

_HIDDEN, _PARTIAL, _FULL = range(3)
_SAMPLES = 4

_tables: weakref.WeakKeyDictionary[Any, tuple[Any, Tensor | None]] = weakref.WeakKeyDictionary()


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


def _agrees(table: Tensor, blocks: Any) -> bool:
    """Whether mask_mod gives what the table says, at some pairs of each block.

    Evaluating every pair could cost more than attention does. If the samples miss a difference, the
    result is that of PyTorch's eager FlexAttention, which never reads the blocks.
    """
    generator = torch.Generator().manual_seed(0)
    positions, owners = [], []
    for count, size, length in zip(
        table.shape[2:], blocks.BLOCK_SIZE, blocks.seq_lengths, strict=True
    ):
        offsets = torch.randint(size, (count, _SAMPLES), generator=generator, device="cpu")
        offsets[:, 0], offsets[:, -1] = 0, size - 1
        starts = size * torch.arange(count, device="cpu")
        positions.append(
            (starts[:, None] + offsets).flatten().clamp(max=length - 1).to(table.device)
        )
        owners.append(positions[-1] // size)
    b, h = (torch.arange(count, device=table.device) for count in table.shape[:2])
    with torch.no_grad(), TransformGetItemToIndex():
        visible = flex._vmap_for_bhqkv(blocks.mask_mod, prefix=())(b, h, *positions)
    kinds = table[:, :, owners[0][:, None], owners[1]]
    return not (kinds == torch.where(visible, _HIDDEN, _FULL)).any()


def _table_if_needed(blocks: Any) -> Tensor | None:
    if torch.compiler.is_compiling():
        return _table(blocks)  # As for PyTorch's own, the blocks then always count.
    lists = (
        blocks.kv_num_blocks,
        blocks.kv_indices,
        blocks.full_kv_num_blocks,
        blocks.full_kv_indices,
    )
    state = blocks.mask_mod, [x is None or (id(x), x.is_inference() or x._version) for x in lists]
    if (known := _tables.get(blocks)) is None or known[0] != state:
        table = _table(blocks)
        known = _tables[blocks] = state, None if _agrees(table, blocks) else table
    return known[1]


def mask_of(blocks: Any, query: Tensor, key: Tensor) -> Any:
    if not isinstance(blocks, flex.BlockMask):
        raise TypeError(f"block_mask is a {type(blocks).__name__}; pass a function as mask_mod")
    if blocks.mask_mod is flex._sliced_mask_mod_error:
        raise RuntimeError("block_mask was sliced, so set its mask_mod from the original's")
    if blocks.BLOCK_SIZE[0] == blocks.BLOCK_SIZE[1] == flex._LARGE_SPARSE_BLOCK_SIZE:
        return blocks.mask_mod
    if tuple(blocks.seq_lengths) != (query.shape[2], key.shape[2]):
        raise ValueError(
            f"block_mask is for {blocks.seq_lengths[0]} queries and {blocks.seq_lengths[1]} keys, "
            f"but there are {query.shape[2]} and {key.shape[2]}"
        )
    if (table := _table_if_needed(blocks)) is None:
        return blocks.mask_mod
    rows, columns = blocks.BLOCK_SIZE

    def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
        kind = table[
            b if table.shape[0] > 1 else 0, h if table.shape[1] > 1 else 0, q // rows, k // columns
        ]
        return (kind == _FULL) | ((kind == _PARTIAL) & blocks.mask_mod(b, h, q, k))

    return mask_mod
