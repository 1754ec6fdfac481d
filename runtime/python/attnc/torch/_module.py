"""The layer as a PyTorch module."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._arrays import compact, stacked
from .._layers.weights import LayerWeights
from .._options import checked_arithmetic
from .._scalars import integer, real
from ._attention import scaled_dot_product_attention
from ._fused import can_fuse, fused_layer
from ._operators import require_tensors
from ._projections import (
    has_hooks,
    is_plain,
    parameter_like,
    project,
    require_no_adapter,
    require_own_weights,
)

_TORCH_NAMES = {
    "in_proj_weight": "qkv.weight",
    "in_proj_bias": "qkv.bias",
    "out_proj.weight": "proj.weight",
    "out_proj.bias": "proj.bias",
}


def _require_convertible(source: nn.MultiheadAttention) -> None:
    if not isinstance(source, nn.MultiheadAttention):
        raise TypeError(f"source is a {type(source).__name__}, not an nn.MultiheadAttention")
    if not source._qkv_same_embed_dim or source.bias_k is not None or source.add_zero_attn:
        raise ValueError("source has kdim, vdim, add_bias_kv or add_zero_attn; attnc does not")
    if others := source.state_dict().keys() - _TORCH_NAMES.keys():
        raise ValueError(
            f"source has the tensor {min(others)}; merge adapters and remove parametrisations first"
        )
    if has_hooks(source):
        raise ValueError("source has hooks, which a copy would lose; remove them first")
    if getattr(source.forward, "__func__", None) is not nn.MultiheadAttention.forward:
        raise ValueError(
            "source has a forward of its own, which a copy would lose; load its state into an "
            "nn.MultiheadAttention to convert the weights alone"
        )


class MultiHeadAttention(nn.Module):
    """Self-attention with the parameters qkv.weight and proj.weight, and optional biases.

    A call runs the fused layer unless it has a gradient, dropout or autocast, or something has
    changed what `qkv` or `proj` does: a hook, an adapter, a parametrisation or another module. Such
    a call runs those submodules around attnc's attention.

    The fused layer packs the weights on the first call, and again whenever they or the gates have
    changed. Noticing that takes one read of them in each call, which `attnc.Layer` does without.

    `arithmetic` is as for `attnc.Layer`. Submodules that are run keep to their own types.
    """

    arithmetic: str | None = None

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        bias: bool = False,
        *,
        dropout: float = 0.0,
        batch_first: bool = True,
        arithmetic: str | None = None,
    ) -> None:
        super().__init__()
        self.d_model = integer(d_model, "d_model", 1)
        self.n_heads = integer(n_heads, "n_heads", 1)
        if d_model % n_heads != 0:
            raise ValueError(f"d_model is {d_model}, which is not divisible by n_heads, {n_heads}")
        if not 0 <= real(dropout, "dropout") <= 1:
            raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
        self.dropout = dropout
        self.batch_first = batch_first
        self.arithmetic = None if arithmetic is None else checked_arithmetic(arithmetic)
        self.kept_heads = list(range(n_heads))
        """Heads keep their numbers when others are pruned, and `n_heads` counts them all."""
        self.qkv = nn.Linear(d_model, 3 * d_model, bias)
        self.proj = nn.Linear(d_model, d_model, bias)

    @classmethod
    def from_torch(cls, source: nn.MultiheadAttention) -> "MultiHeadAttention":
        """A copy: `copy(x, causal=False)` is `source(x, x, x)[0]`.

        It has the source's mode, and each parameter's type, device and `requires_grad`.
        """
        _require_convertible(source)
        sizes = source.embed_dim, source.num_heads, source.in_proj_bias is not None
        copy = cls(*sizes, dropout=source.dropout, batch_first=source.batch_first)
        copy.to(source.in_proj_weight)
        for theirs, ours in _TORCH_NAMES.items():
            value, (projection, part) = attrgetter(theirs)(source), ours.split(".")
            own = None if value is None else parameter_like(value, value)
            setattr(getattr(copy, projection), part, own)
        return copy.train(source.training)

    def extra_repr(self) -> str:
        pruned = f", kept_heads={self.kept_heads}" if self._is_pruned() else ""
        return f"d_model={self.d_model}, n_heads={self.n_heads}{pruned}"

    def forward(
        self, x: Tensor, causal: bool = True, head_gates: Any = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Maps [batch, n, d_model], or [n, d_model], to the same. `mask` is as for attention.

        `head_gates`, of [n_heads], multiplies each head's output.
        """
        x, gates = self._checked(x, mask), self._checked_gates(head_gates)
        y: Tensor
        if not self._dropout() and can_fuse(self.qkv, self.proj, x, gates, mask):
            weights = self.qkv.weight, self.qkv.bias, self.proj.weight, self.proj.bias
            y = fused_layer(
                x, *weights, gates, mask, self.n_heads, self.kept_heads, causal, self.arithmetic
            )
        else:
            y = project(self.proj, self._attend(x, causal, gates, mask).flatten(-2))
        return y.transpose(0, 1) if y.dim() == 3 and not self.batch_first else y

    def head_outputs(
        self, x: Tensor, causal: bool = True, head_gates: Any = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Each head's part of the output, less its bias: [batch, n_heads, n, d_model].

        A pruned head's is zero. An `x` without a batch gives a result without one.

        A `proj` with a hook or an adapter runs once for each head, with the others at zero, and
        once with all at zero for the bias. The parts sum to the output if it is still affine.
        """
        heads = self._attend(self._checked(x, mask), causal, self._checked_gates(head_gates), mask)
        parts = self._project_each(heads)
        if not self._is_pruned():
            return parts
        whole = parts.new_zeros(*parts.shape[:-3], self.n_heads, *parts.shape[-2:])
        return whole.index_copy(-3, torch.tensor(self.kept_heads, device=x.device), parts)

    @torch.inference_mode(False)  # Or the new weights could never be trained.
    @torch.no_grad()
    def prune_heads(self, heads: Iterable[int]) -> None:
        """Shrinks the weights in place. They are new parameters, so make any optimiser again.

        An error changes nothing. Adapters and parametrisations cannot shrink, and are refused.
        """
        for name, projection, axis in (("qkv", self.qkv, 0), ("proj", self.proj, 1)):
            if not isinstance(projection, nn.Linear):
                raise ValueError(
                    f"{name} is a {type(projection).__name__}; merge adapters and dequantise first"
                )
            require_own_weights(projection, name)
            require_no_adapter(projection, name, projection.weight.shape[axis])
        smaller = LayerWeights(
            self.qkv.weight,
            self.proj.weight,
            self.n_heads,
            qkv_bias=self.qkv.bias,
            kept_heads=self.kept_heads,
        ).prune(heads)
        # Everything is allocated before anything is replaced.
        replacements = [
            (projection, name, parameter_like(getattr(projection, name), value))
            for projection, name, value in (
                (self.qkv, "weight", smaller.qkv_weight),
                (self.qkv, "bias", smaller.qkv_bias),
                (self.proj, "weight", smaller.proj_weight),
            )
            if value is not None
        ]
        for projection, name, parameter in replacements:
            setattr(projection, name, parameter)
            projection.out_features, projection.in_features = projection.weight.shape
        self.kept_heads = smaller.kept_heads

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_pruned():
            destination[prefix + "kept_heads"] = torch.tensor(self.kept_heads)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (kept := state.pop(prefix + "kept_heads", None)) is not None:
            kept = [integer(head, "a head of the state's kept_heads") for head in kept.tolist()]
            if missing := set(kept) - set(self.kept_heads):
                raise ValueError(f"the state has head {min(missing)}, which this module lacks")
            if kept != sorted(set(kept)):
                raise ValueError(f"the state's kept_heads is {kept}; it must be in ascending order")
            if len(kept) < len(self.kept_heads):
                self._prune_keeping_parameters(set(self.kept_heads) - set(kept))
        super()._load_from_state_dict(state, prefix, *rest)

    def _prune_keeping_parameters(self, heads: Iterable[int]) -> None:
        """For loading, which must not part the weights from an optimiser that was made first."""
        held = [
            (each, dict(each.named_parameters(recurse=False))) for each in (self.qkv, self.proj)
        ]
        self.prune_heads(heads)
        for projection, parameters in held:
            for name, parameter in parameters.items():
                parameter.data, parameter.grad = getattr(projection, name).data, None
                setattr(projection, name, parameter)

    def _is_pruned(self) -> bool:
        return len(self.kept_heads) < self.n_heads

    def _dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def _checked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """With the batch first."""
        require_tensors(x=x, mask=mask, weight=self.qkv.weight if is_plain(self.qkv) else None)
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"x has type {x.dtype}; it must be float32, float16 or bfloat16")
        if x.dim() not in (2, 3) or x.shape[-1] != self.d_model:
            raise ValueError(
                f"x has shape {list(x.shape)}, but it must have 2 or 3 dimensions, "
                f"and d_model is {self.d_model}"
            )
        if mask is not None and mask.dim() > 2 and mask.shape[-3] not in (1, self.n_heads):
            raise ValueError(f"mask has {mask.shape[-3]} heads; it must have 1 or {self.n_heads}")
        return x.transpose(0, 1) if x.dim() == 3 and not self.batch_first else x

    def _checked_gates(self, head_gates: Any) -> Tensor | None:
        if head_gates is None:
            return None
        gates: Tensor = stacked(head_gates).float()
        require_tensors(head_gates=gates)
        if gates.shape != (self.n_heads,):
            raise ValueError(
                f"head_gates has shape {list(gates.shape)}; it must be [{self.n_heads}]"
            )
        return gates

    def _attend(self, x: Tensor, causal: bool, gates: Tensor | None, mask: Tensor | None) -> Tensor:
        """[..., n, kept heads, head_dim]"""
        packed = project(self.qkv, x).unflatten(-1, (3, len(self.kept_heads), -1))
        q, k, v = (each.transpose(-2, -3) for each in packed.unbind(-3))
        if mask is not None and self._is_pruned():
            mask = self._for_kept_heads(mask)
        heads = scaled_dot_product_attention(
            q, k, v, mask, self._dropout(), causal, arithmetic=self.arithmetic
        ).transpose(-2, -3)
        return heads if gates is None else heads * gates[self.kept_heads, None].to(heads)

    def _for_kept_heads(self, mask: Tensor) -> Tensor:
        """What is broadcast stays so, unless each entry needs its own gradient."""
        if mask.dim() < 3 or mask.shape[-3] == 1:
            return mask
        own = mask if mask.requires_grad else compact(mask)
        if own.shape[-3] > 1:
            own = own[..., self.kept_heads, :, :]
        return own.expand(*mask.shape[:-3], len(self.kept_heads), *mask.shape[-2:])

    def _project_each(self, heads: Tensor) -> Tensor:
        """From [..., n, kept heads, head_dim] to [..., kept heads, n, d_model]."""
        count = len(self.kept_heads)
        if is_plain(self.proj):
            weight = self.proj.weight.to(heads.dtype).unflatten(1, (count, -1))
            return torch.einsum("...nhd,mhd->...hnm", heads, weight)
        choices = torch.eye(count + 1, count, dtype=torch.bool, device=heads.device)[..., None]
        with parametrize.cached():  # Or spectral_norm would give each head another weight.
            *alone, bias = (project(self.proj, heads.where(c, 0).flatten(-2)) for c in choices)
        return torch.stack([each - bias for each in alone], -3)
