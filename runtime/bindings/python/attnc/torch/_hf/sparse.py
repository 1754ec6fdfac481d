"""The `indices` of the keys that a sparse model has chosen for each query."""

import torch
from torch import Tensor

# Queries that share their keys run at several times the speed of those that do not.
_FEW_QUERIES = 16
_SPARSE_ENOUGH = 5


def cleaned(indices: Tensor, key: Tensor) -> Tensor:
    """[batch, heads, queries, count]. Transformers allows repeats, and any index out of range."""
    if indices.dim() == 3:
        indices = indices.unsqueeze(1)
    ordered = indices.where((indices >= 0) & (indices < key.shape[2]), -1).sort().values
    repeated = ordered.diff(prepend=torch.full_like(ordered[..., :1], -1)) == 0
    return ordered.masked_fill(repeated, -1).expand(key.shape[0], -1, -1, -1)


def are_faster_than_mask(indices: Tensor, key: Tensor) -> bool:
    if indices.shape[1] not in (1, key.shape[1]):  # Heads that share keys must share lists too.
        return False
    return indices.shape[2] <= _FEW_QUERIES or _SPARSE_ENOUGH * indices.shape[3] <= key.shape[2]


def as_mask(indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Boolean, for one head or for each of the query's."""
    hidden = indices.new_zeros((*indices.shape[:3], key.shape[2] + 1), dtype=torch.bool)
    mask = hidden.scatter(3, indices.long() + 1, True)[..., 1:]
    heads = indices.shape[1]
    return mask if heads == 1 else mask.repeat_interleave(query.shape[1] // heads, 1)
