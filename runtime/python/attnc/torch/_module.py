"""The layer as a PyTorch module."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._arrays import needs_gradient, stacked
from .._scalars import integer, real
from .._weights import LayerWeights
from ._attention import scaled_dot_product_attention
from ._fused import fused_layer
from ._operators import require_tensors


def _is_plain(projection: nn.Module) -> bool:
    """Whether its weight and bias are all that it is: no hook, adapter or parametrisation."""
    hooks = projection._forward_hooks or projection._forward_pre_hooks
    return type(projection) is nn.Linear and not hooks


def _project(projection: nn.Linear, x: Tensor) -> Tensor:
    if not _is_plain(projection) or x.dtype == projection.weight.dtype:
        return projection(x)  # type: ignore[no-any-return]
    bias = projection.bias
    return linear(x, projection.weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class MultiHeadAttention(nn.Module):
    """Self-attention with the parameters qkv.weight and proj.weight, and optional biases.

    A call with no gradient, dropout, autocast or hook runs the fused layer. Its weights are packed
    on the first call, and again whenever they or the gates have changed. Noticing that takes one
    read of them in each call, which `attnc.Layer` does without. Any other call has PyTorch's
    products around attnc's attention.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        bias: bool = False,
        *,
        dropout: float = 0.0,
        batch_first: bool = True,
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
        self.kept_heads = list(range(n_heads))
        """Heads keep their numbers when others are pruned, and `n_heads` counts them all."""
        self.qkv = nn.Linear(d_model, 3 * d_model, bias)
        self.proj = nn.Linear(d_model, d_model, bias)

    @classmethod
    def from_torch(cls, source: nn.MultiheadAttention) -> "MultiHeadAttention":
        """A copy: `copy(x, causal=False)` is `source(x, x, x)[0]`."""
        if not isinstance(source, nn.MultiheadAttention):
            raise TypeError(f"source is a {type(source).__name__}, not an nn.MultiheadAttention")
        if source.in_proj_weight is None or source.bias_k is not None or source.add_zero_attn:
            raise ValueError("source has kdim, vdim, add_bias_kv or add_zero_attn; attnc does not")
        sizes = source.embed_dim, source.num_heads, source.in_proj_bias is not None
        copy = cls(*sizes, dropout=source.dropout, batch_first=source.batch_first)
        state = {
            name.replace("in_proj_", "qkv.").replace("out_proj", "proj"): value
            for name, value in source.state_dict().items()
        }
        copy.to(source.in_proj_weight).load_state_dict(state)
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
        inputs = x, self.qkv.weight, self.qkv.bias, self.proj.weight, self.proj.bias, gates, mask
        y: Tensor
        fusable = _is_plain(self.qkv) and _is_plain(self.proj) and not self._dropout()
        fusable = fusable and not torch.is_autocast_enabled(x.device.type)
        if not fusable or any(needs_gradient(each) for each in inputs):
            y = _project(self.proj, self._attend(x, causal, gates, mask).flatten(-2))
        else:
            y = fused_layer(*inputs, self.n_heads, self.kept_heads, causal)
        return y.transpose(0, 1) if y.dim() == 3 and not self.batch_first else y

    def head_outputs(
        self, x: Tensor, causal: bool = True, head_gates: Any = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Each head's part of the output, less its bias: [batch, n_heads, n, d_model].

        A pruned head's is zero. An `x` without a batch gives a result without one.
        """
        heads = self._attend(self._checked(x, mask), causal, self._checked_gates(head_gates), mask)
        weight = self.proj.weight.to(heads.dtype).unflatten(1, (len(self.kept_heads), -1))
        parts = torch.einsum("...nhd,mhd->...hnm", heads, weight)
        if not self._is_pruned():
            return parts
        whole = parts.new_zeros(*parts.shape[:-3], self.n_heads, *parts.shape[-2:])
        return whole.index_copy(-3, torch.tensor(self.kept_heads, device=x.device), parts)

    @torch.inference_mode(False)  # Or the new weights could never be trained.
    @torch.no_grad()
    def prune_heads(self, heads: Iterable[int]) -> None:
        """Shrinks the weights in place. They are new parameters, so make any optimiser again."""
        smaller = LayerWeights(
            self.qkv.weight,
            self.proj.weight,
            self.n_heads,
            qkv_bias=self.qkv.bias,
            kept_heads=self.kept_heads,
        ).prune(heads)
        for projection, name, value in (
            (self.qkv, "weight", smaller.qkv_weight),
            (self.qkv, "bias", smaller.qkv_bias),
            (self.proj, "weight", smaller.proj_weight),
        ):
            if value is not None:
                trainable = getattr(projection, name).requires_grad
                setattr(projection, name, nn.Parameter(value.contiguous(), trainable))
            projection.out_features, projection.in_features = projection.weight.shape
        self.kept_heads = smaller.kept_heads

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_pruned():
            destination[prefix + "kept_heads"] = torch.tensor(self.kept_heads)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (kept := state.pop(prefix + "kept_heads", None)) is not None:
            if missing := set(kept.tolist()) - set(self.kept_heads):
                raise ValueError(f"the state has head {min(missing)}, which this module lacks")
            if len(kept) < len(self.kept_heads):
                self._prune_keeping_parameters(set(self.kept_heads) - set(kept.tolist()))
        super()._load_from_state_dict(state, prefix, *rest)

    def _prune_keeping_parameters(self, heads: Iterable[int]) -> None:
        """For loading, which must not part the weights from an optimiser that was made first."""
        held = [(each, dict(each.named_parameters())) for each in (self.qkv, self.proj)]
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
        require_tensors(x=x, mask=mask, weight=self.qkv.weight)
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
        packed = _project(self.qkv, x).unflatten(-1, (3, len(self.kept_heads), -1))
        q, k, v = (each.transpose(-2, -3) for each in packed.unbind(-3))
        if mask is not None and mask.dim() > 2 and mask.shape[-3] == self.n_heads:
            mask = mask[..., self.kept_heads, :, :] if self._is_pruned() else mask
        heads = scaled_dot_product_attention(q, k, v, mask, self._dropout(), causal).transpose(
            -2, -3
        )
        return heads if gates is None else heads * gates[self.kept_heads, None].to(heads)
