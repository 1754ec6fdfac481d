"""A layer's weights as something to prune, save and load."""

import importlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .. import _native
from .._arrays import FLOATS, checked, contiguous, export
from .._scalars import integer
from .._tensors import torch_of
from .layer import Layer


def head_list(heads: Iterable[int], count: int, name: str) -> list[int]:
    """Raises unless each is one of `count` heads, and is there once."""
    numbers = [integer(head, f"a head of {name}", 0, count - 1) for head in heads]
    if repeated := [head for head in set(numbers) if numbers.count(head) > 1]:
        raise ValueError(f"{name} has head {repeated[0]} twice")
    return numbers


class LayerWeights:
    """The arguments of `Layer` that pruning changes. The arrays are not copied.

    `heads` and `kv_heads` are always the counts before pruning, and heads keep their numbers.
    """

    def __init__(
        self,
        qkv_weight: Any,
        proj_weight: Any,
        heads: int,
        *,
        kv_heads: int | None = None,
        qkv_bias: Any = None,
        proj_bias: Any = None,
        kept_heads: Iterable[int] | None = None,
    ) -> None:
        self.qkv_weight, self.qkv_bias = qkv_weight, qkv_bias
        self.proj_weight, self.proj_bias = proj_weight, proj_bias
        self.heads = integer(heads, "heads", 1)
        self.kv_heads = self.heads if kv_heads is None else integer(kv_heads, "kv_heads", 1)
        if self.heads % self.kv_heads != 0:
            raise ValueError(
                f"heads is {heads}, which is not a multiple of the {kv_heads} kv_heads"
            )
        kept = range(heads) if kept_heads is None else kept_heads
        self.kept_heads = head_list(kept, heads, "kept_heads")
        if not self.kept_heads or self.kept_heads != sorted(self.kept_heads):
            raise ValueError("kept_heads must have a head or more, in ascending order")
        self.head_dim = self._checked_head_dim()

    def _checked_head_dim(self) -> int:
        if not all(getattr(w, "ndim", None) == 2 for w in (self.qkv_weight, self.proj_weight)):
            raise ValueError("qkv_weight and proj_weight must be arrays of 2 dimensions")
        d_model, count = self.qkv_weight.shape[1], len(self.kept_heads)
        dim = max(int(self.proj_weight.shape[1]) // count, 1)
        rows = (count + 2 * len(self.kept_kv_heads)) * dim
        shapes = {"qkv_weight": [rows, d_model], "proj_weight": [d_model, count * dim]}
        for name, shape in (shapes | {"qkv_bias": [rows], "proj_bias": [d_model]}).items():
            if (array := getattr(self, name)) is not None and list(array.shape) != shape:
                raise ValueError(f"{name} has shape {list(array.shape)}, but it must be {shape}")
        return dim

    @property
    def kept_kv_heads(self) -> list[int]:
        """Those that a kept head reads."""
        return sorted(set(map(self.kv_head_of, self.kept_heads)))

    def kv_head_of(self, head: int) -> int:
        return head // (self.heads // self.kv_heads)

    def layer(self, **options: Any) -> Layer:
        """The options are the rest of `Layer`'s, such as `gates` and `rotary`."""
        whole = len(self.kept_heads) == self.heads
        return Layer(
            self.qkv_weight,
            self.proj_weight,
            self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            qkv_bias=self.qkv_bias,
            proj_bias=self.proj_bias,
            kept_heads=None if whole else self.kept_heads,
            **options,
        )

    def prune(self, heads: Iterable[int]) -> "LayerWeights":
        """Smaller weights, without these heads and the key heads that only they read."""
        removed = [integer(h, "a head of the list to prune", 0, self.heads - 1) for h in heads]
        kept, rows, columns = _native.plan_pruning(
            self.kept_heads, removed, self.heads, self.kv_heads, self.head_dim
        )
        return LayerWeights(
            self.qkv_weight[rows],
            self.proj_weight[:, columns],
            self.heads,
            kv_heads=self.kv_heads,
            qkv_bias=None if self.qkv_bias is None else self.qkv_bias[rows],
            proj_bias=self.proj_bias,
            kept_heads=kept,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file atomically."""
        matrices = {}
        for name in ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias"):
            if (array := getattr(self, name)) is not None:
                array = checked(array.detach() if torch_of(array) else array, name, FLOATS, [1, 2])
                matrices[name] = export(contiguous(array))
        heads = {n: getattr(self, n) for n in ("heads", "kv_heads", "head_dim", "kept_heads")}
        write_atomically(Path(path), _native.write_pruned(matrices, heads))

    @staticmethod
    def load(
        path: str | os.PathLike[str], framework: Literal["numpy", "torch"] = "numpy"
    ) -> "LayerWeights":
        """Reads what `save` or `attnc prune` wrote. Any other tensor in the file is an error."""
        if framework not in ("numpy", "torch"):
            raise ValueError(f"framework is {framework!r}; it must be 'numpy' or 'torch'")
        name = os.fsencode(path).decode(errors="replace")
        fields, views = _native.read_pruned(Path(path).read_bytes(), name)
        try:
            arrays = {key: _copied(view, framework) for key, view in views.items()}
        except TypeError:
            raise ValueError(
                f"{name}: NumPy has no bfloat16; load it with framework='torch'"
            ) from None
        heads = {key: fields[key] for key in ("heads", "kv_heads")}
        return LayerWeights(**arrays | heads, kept_heads=fields.get("kept_heads"))


def _copied(view: Any, framework: str) -> Any:
    """The native module gives bfloat16 as uint16."""
    array = view.copy()
    if framework == "numpy":
        return array.view("bfloat16") if view.dtype == np.uint16 else array
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if view.dtype == np.uint16 else tensor


def write_atomically(path: Path, contents: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / "draft"
        draft.write_bytes(contents)
        draft.replace(path)
