"""The layer as a PyTorch module."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._arrays import compact, stacked
from .._kernels import STOCK, Kernels
from .._layers.weights import LayerWeights
from .._options import checked_arithmetic
from .._scalars import flag, integer, real
from ._attention import Settings, attend_dense
from ._conversion import copy_parameters, require_convertible
from ._cuda_layer import can_fuse, fused_layer
from ._fusion.weights import unpack
from ._operators import checked_kernels, checked_params, require_tensors
from ._projections import (
    is_plain,
    parameter_like,
    project,
    project_rows,
    require_no_adapter,
    require_own_weights,
)
from ._rotary import checked_positions, checked_rotary, rotated


class _Call(NamedTuple):
    """The checked arguments, with the batch first."""

    x: Tensor
    causal: bool
    gates: Tensor | None
    mask: Tensor | None
    context: Tensor | None
    positions: Tensor | None
    params: Mapping[str, Any]


class MultiHeadAttention(nn.Module):
    """Attention with the parameters qkv.weight and proj.weight, and optional biases.

    `causal` is the default of its calls. `kv_heads` gives grouped heads. The rotary options are as
    for `attnc.Layer`.

    A call runs `qkv` and `proj` around attnc's attention. For inference on the CPU, `fuse` makes
    that one call of attnc's layer. On CUDA it is one wherever that gives the same result.

    `arithmetic` is as for attention. In a fused module it is as for `attnc.Layer`.

    `kernels` are from `attnc.compile`, and a call passes them its `params`. The submodules then run
    around their attention.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        bias: bool = False,
        *,
        causal: bool = True,
        dropout: float = 0.0,
        batch_first: bool = True,
        arithmetic: str | None = None,
        kv_heads: int | None = None,
        rotary: Literal["halves", "interleaved"] | None = None,
        rotary_base: float | None = None,
        rotary_dim: int | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__()
        self.d_model = integer(d_model, "d_model", 1)
        self.n_heads = integer(n_heads, "n_heads", 1)
        if d_model % n_heads != 0:
            raise ValueError(f"d_model is {d_model}, which is not divisible by n_heads, {n_heads}")
        if not 0 <= real(dropout, "dropout") <= 1:
            raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
        kv_heads = self.n_heads if kv_heads is None else integer(kv_heads, "kv_heads", 1)
        self._group, rest = divmod(self.n_heads, kv_heads)
        if rest != 0:
            raise ValueError(
                f"n_heads is {n_heads}, which is not a multiple of the {kv_heads} kv_heads"
            )
        self.rotary = rotary
        self.rotary_base, self.rotary_dim = checked_rotary(
            rotary, rotary_base, rotary_dim, d_model // n_heads
        )
        self.kernels = STOCK if kernels is None else checked_kernels(kernels)
        self.causal = flag(causal, "causal")
        self.dropout = dropout
        self.batch_first = batch_first
        self.arithmetic = None if arithmetic is None else checked_arithmetic(arithmetic)
        self.kept_heads = list(range(n_heads))
        """Heads keep their numbers when others are pruned, and `n_heads` counts them all."""
        self.qkv = nn.Linear(d_model, sum(self._widths()), bias)
        self.proj = nn.Linear(d_model, d_model, bias)

    @property
    def kv_heads(self) -> int:
        """As before any pruning."""
        return self.n_heads // self._group

    @classmethod
    def from_torch(cls, source: nn.MultiheadAttention) -> "MultiHeadAttention":
        """A copy: `copy(x)` is `source(x, x, x)[0]`, so it is causal only if a call asks.

        Likewise, `copy(x, context=c)` is `source(x, c, c)[0]`.

        It has the source's mode, and each parameter's type, device and `requires_grad`.
        """
        require_convertible(source)
        sizes = source.embed_dim, source.num_heads, source.in_proj_bias is not None
        copy = cls(*sizes, causal=False, dropout=source.dropout, batch_first=source.batch_first)
        copy.to(source.in_proj_weight)
        copy_parameters(source, copy)
        return copy.train(source.training)

    def extra_repr(self) -> str:
        pruned = f", kept_heads={self.kept_heads}" if self._is_pruned() else ""
        grouped = f", kv_heads={self.kv_heads}" if self._group > 1 else ""
        rotary = f", rotary={self.rotary!r}" if self.rotary else ""
        causal = "" if self.causal else ", causal=False"
        return f"d_model={self.d_model}, n_heads={self.n_heads}{causal}{grouped}{rotary}{pruned}"

    def forward(
        self,
        x: Tensor,
        causal: bool | None = None,
        head_gates: Any = None,
        *,
        mask: Tensor | None = None,
        context: Tensor | None = None,
        positions: Any = None,
        params: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Maps [batch, n, d_model], or [n, d_model], to the same. `mask` is as for attention.

        `head_gates`, of [n_heads], multiplies each head's output. `context`, which is laid out as
        `x` is, gives the keys and values. Without one, `causal` defaults to the module's.
        `positions`, of [batch, n] or [n], are those that the rotary embedding takes.
        """
        call = self._checked_call(x, causal, head_gates, mask, context, positions, params)
        y: Tensor
        if self._can_fuse(call):
            weights = self.qkv.weight, self.qkv.bias, self.proj.weight, self.proj.bias
            y = fused_layer(call.x, *weights, mask, self.n_heads, self.kv_heads, call.causal)
        else:
            y = project(self.proj, self._attend(call).flatten(-2))
        return y.transpose(0, 1) if y.dim() == 3 and not self.batch_first else y

    def head_outputs(
        self,
        x: Tensor,
        causal: bool | None = None,
        head_gates: Any = None,
        *,
        mask: Tensor | None = None,
        context: Tensor | None = None,
        positions: Any = None,
        params: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Each head's part of the output, less its bias: [batch, n_heads, n, d_model].

        A pruned head's is zero. An `x` without a batch gives a result without one.

        A `proj` with a hook or an adapter runs once for each head, with the others at zero, and
        once with all at zero for the bias. The parts sum to the output if it is still affine.
        """
        heads = self._attend(
            self._checked_call(x, causal, head_gates, mask, context, positions, params)
        )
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
        unpack(*self.parameters())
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
            kv_heads=self.kv_heads,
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

    def _kept_kv_heads(self) -> list[int]:
        return sorted({head // self._group for head in self.kept_heads})

    def _read_keys(self) -> list[int]:
        """For each kept head, the place of its key head among those that are kept."""
        kept = self._kept_kv_heads()
        return [kept.index(head // self._group) for head in self.kept_heads]

    def _widths(self) -> list[int]:
        """Of the queries, keys and values in the output of `qkv`."""
        dim, keys = self.d_model // self.n_heads, len(self._kept_kv_heads())
        return [len(self.kept_heads) * dim, keys * dim, keys * dim]

    def _can_fuse(self, call: _Call) -> bool:
        # A layer with these would have each call wait to upload its tables.
        has_tables = self.rotary or call.gates is not None or self._is_pruned()
        return (
            call.x.is_cuda
            and not (has_tables or self._dropout() or call.params)
            and self.kernels is STOCK
            and call.context is None
            and can_fuse(self.qkv, self.proj, sum(self._widths()), call.x, call.mask)
        )

    def _checked_input(self, x: Tensor, name: str) -> Tensor:
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"{name} has type {x.dtype}; it must be float32, float16 or bfloat16")
        if x.dim() not in (2, 3) or x.shape[-1] != self.d_model:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but it must have 2 or 3 dimensions, "
                f"and d_model is {self.d_model}"
            )
        return x.transpose(0, 1) if x.dim() == 3 and not self.batch_first else x

    def _checked_call(
        self,
        x: Tensor,
        causal: bool | None,
        head_gates: Any,
        mask: Tensor | None,
        context: Tensor | None,
        positions: Any,
        params: Mapping[str, Any] | None,
    ) -> _Call:
        weight = self.qkv.weight if is_plain(self.qkv) else None
        require_tensors(x=x, mask=mask, context=context, weight=weight)
        x = self._checked_input(x, "x")
        if context is not None:
            context = self._checked_input(context, "context")
            if context.shape[:-2] != x.shape[:-2]:
                raise ValueError("context must have the batch that x has")
            if causal or self.rotary:
                raise ValueError(
                    "a call with a context can be neither causal nor rotary, since x has no "
                    "positions in it"
                )
        if positions is not None:
            if not self.rotary:
                raise ValueError("positions is given, but the module has no rotary embedding")
            positions = checked_positions(positions, x)
        if mask is not None and mask.dim() > 2 and mask.shape[-3] not in (1, self.n_heads):
            raise ValueError(f"mask has {mask.shape[-3]} heads; it must have 1 or {self.n_heads}")
        causal = self.causal and context is None if causal is None else causal
        return _Call(
            x, causal, self._checked_gates(head_gates), mask, context, positions, params or {}
        )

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

    def _project_inputs(self, x: Tensor, context: Tensor | None) -> list[Tensor]:
        """q, k and v, each as [..., heads, n, head_dim]."""
        widths = self._widths()
        if context is None:
            parts = project(self.qkv, x).split(widths, -1)
        else:
            q = project_rows(self.qkv, x, slice(widths[0]))
            kv = project_rows(self.qkv, context, slice(widths[0], None))
            parts = q, *kv.split(widths[1:], -1)
        dim = self.d_model // self.n_heads
        return [each.unflatten(-1, (-1, dim)).transpose(-2, -3) for each in parts]

    def _attend(self, call: _Call) -> Tensor:
        """[..., n, kept heads, head_dim]"""
        x, causal, gates, mask, context, positions, params = call
        q, k, v = self._project_inputs(x, context)
        if self.rotary:
            at = torch.arange(x.shape[-2], device=x.device) if positions is None else positions
            q, k = (
                rotated(each, at, self.rotary, self.rotary_base, self.rotary_dim) for each in (q, k)
            )
        if self._group > 1 and self._is_pruned():  # The groups may no longer be of one size.
            k, v = (each[..., self._read_keys(), :, :] for each in (k, v))
        if mask is not None and self._is_pruned() and self.kernels is STOCK:
            mask = self._for_kept_heads(mask)
        settings = Settings(
            True, self._dropout(), self.kernels, checked_params(self.kernels, params)
        )
        attend = functools.partial(
            attend_dense, settings, mask=mask, causal=causal, q_offset=0, arithmetic=self.arithmetic
        )
        if self.kernels is STOCK or not self._is_pruned():
            heads = attend(q, k, v)
        else:
            heads = attend(*self._by_number(q, k, v))[..., self.kept_heads, :, :]
        heads = heads.transpose(-2, -3)
        return heads if gates is None else heads * gates[self.kept_heads, None].to(heads)

    def _by_number(self, *tensors: Tensor) -> list[Tensor]:
        """A spec's `h` is a head's number from before pruning, so a neighbour fills each gap."""
        places = [
            min(sum(kept < head for kept in self.kept_heads), len(self.kept_heads) - 1)
            for head in range(self.n_heads)
        ]
        return [each[..., places, :, :] for each in tensors]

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
