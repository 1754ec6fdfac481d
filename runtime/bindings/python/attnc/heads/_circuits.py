"""What each head computes, read from its weights alone."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._blocks import Block
from ._models import blocks_of, table_of


@dataclass(frozen=True)
class FactoredMatrix:
    """`left @ right`, of [..., n, rank] and [..., rank, n], which is never multiplied out."""

    left: Tensor
    right: Tensor

    def __getitem__(self, index: Any) -> "FactoredMatrix":
        """Along the leading axes."""
        return FactoredMatrix(self.left[index], self.right[index])

    def __matmul__(self, other: "FactoredMatrix") -> "FactoredMatrix":
        return FactoredMatrix(self.left @ (self.right @ other.left), other.right)

    def transposed(self) -> "FactoredMatrix":
        return FactoredMatrix(self.right.mT, self.left.mT)

    def dense(self) -> Tensor:
        return self.left @ self.right

    def rows(self) -> Tensor:
        """[..., rank, n]: times anything, it has the singular values that the whole would have."""
        triangle: Tensor = torch.linalg.qr(self.left, mode="r").R
        return triangle @ self.right

    def singular_values(self) -> Tensor:
        """The `rank` that can be above zero, largest first."""
        values: Tensor = torch.linalg.svdvals(self.rows())
        return values

    def eigenvalues(self) -> Tensor:
        """The `rank` that can differ from zero. They are complex, and in no order."""
        values: Tensor = torch.linalg.eigvals(self.right @ self.left)
        return values


@dataclass(frozen=True)
class Circuits:
    """Both are [layers, heads, d_model, d_model], for rows x of the residual stream.

    Biases are left out, and so are rotary embedding and any norm after a projection.
    A pruned head's matrices are zero.
    """

    qk: FactoredMatrix
    """A score, before its scale, is `x_query @ qk @ x_key`."""
    ov: FactoredMatrix
    """A head that attends to x writes `x @ ov`."""
    norm_folded: bool
    """Whether they include the gain of the norm before attention, and LayerNorm's centring."""

    def composition(self, kind: Literal["q", "k", "v"]) -> Tensor:
        """[layer, head, later layer, head]: how much the later head reads what the first writes.

        It is |AB| / (|A| |B|) in Frobenius norm, where A is the first's OV matrix, and B the
        later's QK, its transpose, or its OV. It is 0 where the second layer is not later.
        """
        readers = {"q": self.qk.transposed(), "k": self.qk, "v": self.ov.transposed()}
        if kind not in readers:
            raise ValueError(f"kind is {kind!r}; it must be 'q', 'k' or 'v'")
        a, b = (
            nn.functional.normalize(rows.flatten(2), dim=2).view_as(rows)
            for rows in (self.ov.rows().contiguous(), readers[kind].rows().contiguous())
        )
        scores = torch.zeros(*a.shape[:2], *a.shape[:2])
        for layer in range(len(a) - 1):
            products = torch.einsum("hrd,lgsd->hlgrs", a[layer], b[layer + 1 :])
            scores[layer, :, layer + 1 :] = torch.linalg.matrix_norm(products)
        return scores


def _factors(block: Block, fold: bool) -> Tensor:
    """[kept heads, 4, head_dim, d_model]: the rows of Q, K, V and the output."""
    w = block.weights()
    rows = w.qkv_weight.float()
    if fold:
        rows = rows * (block.norm.weight.detach().float() + block.gain_offset)
        if isinstance(block.norm, nn.LayerNorm):
            rows = rows - rows.mean(1, keepdim=True)
    stored = w.kept_kv_heads
    q, k, v = rows.unflatten(0, (-1, w.head_dim)).split(
        [len(w.kept_heads), len(stored), len(stored)]
    )
    read = [stored.index(w.kv_head_of(head)) for head in w.kept_heads]
    return torch.stack(
        [q, k[read], v[read], w.proj_weight.float().T.unflatten(0, (-1, w.head_dim))], 1
    )


def circuits(model: Any, fold_norm: bool = True) -> Circuits:
    """BERT normalises after attention, so it has no norm to fold, and the result says so."""
    blocks = blocks_of(model)
    fold = fold_norm and blocks[0].norm is not None
    q, k, v, o = (
        table_of(blocks, [_factors(block, fold) for block in blocks]).nan_to_num_().unbind(2)
    )
    return Circuits(FactoredMatrix(q.mT, k), FactoredMatrix(v.mT, o), fold)
