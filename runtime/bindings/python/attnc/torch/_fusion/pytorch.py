"""PyTorch's attention module and attnc's, and the encoder that would bypass the first."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._kernels import STOCK
from ..._layers.config import Fields
from ..._layers.layer import Layer
from .._projections import is_intercepted, is_ordinary
from .calls import Call
from .classes import Swapped, own_class
from .fusion import Arguments, Fusion, Recipe
from .masks import DeclinedError, combined
from .weights import Tensors


def _views(widths: list[int], names: dict[str, str], parameters: Tensors) -> Tensors:
    """`names` has the parameter of each role, where "qkv" stands for the three inputs."""
    views: Tensors = {}
    for name, role in names.items():
        if name in parameters and role.startswith("qkv"):
            parts = zip("qkv", parameters[name].split(widths), strict=True)
            views |= {each + role.removeprefix("qkv"): part for each, part in parts}
        elif name in parameters:
            views[role] = parameters[name]
    return views


class _SelfOrCross(Fusion):
    """Only a call tells whether such a module attends to a context. It then stays a cross layer."""

    cross = False

    def prepare(self, call: Call) -> None:
        if call.context is not None and not self.cross:
            self.cross = True
            self.release()


def _as_batch(x: Tensor, batch_first: bool) -> Tensor:
    return x[None] if x.dim() == 2 else x if batch_first else x.transpose(0, 1)


def _like_input(y: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    return y[0] if x.dim() == 2 else y if batch_first else y.transpose(0, 1).contiguous()


def _are_same(first: Tensor, second: Tensor) -> bool:
    """Programs often transpose or slice one tensor for each argument."""
    if first is second or torch.compiler.is_compiling() or is_intercepted(first):
        return first is second
    return is_ordinary(first) and is_ordinary(second) and first.is_cpu and first.is_set_to(second)


def _shown(mask: Tensor | None, shapes: dict[tuple[int, ...], tuple[int, ...]]) -> Tensor | None:
    """PyTorch's module hides the keys that are true. `shapes` gives each shape four dimensions."""
    if mask is None:
        return None
    for given, wanted in shapes.items():
        if mask.shape == given and (mask.dtype == torch.bool or mask.is_floating_point()):
            return (~mask if mask.dtype == torch.bool else mask).reshape(wanted)
    raise DeclinedError("a mask has the wrong shape or type")


def _both(first: Tensor | None, second: Tensor | None) -> Any:
    if first is None or second is None or second.dtype != torch.bool:
        return combined(first, second)
    return first & second if first.dtype == torch.bool else combined(second, first)


class TorchFusion(_SelfOrCross):
    def recipe(self, module: nn.MultiheadAttention) -> Recipe:
        if module.bias_k is not None or module.add_zero_attn or module.kdim != module.vdim:
            raise DeclinedError("it has add_bias_kv or add_zero_attn, or kdim is not vdim")
        names = {"in_proj_weight": "qkv_weight"}
        if not module._qkv_same_embed_dim:
            names, self.cross = {f"{each}_proj_weight": f"{each}_weight" for each in "qkv"}, True
        names |= {"in_proj_bias": "qkv_bias"}
        names |= {f"out_proj.{kind}": f"proj_{kind}" for kind in ("weight", "bias")}
        return Recipe(["out_proj"], list(names), partial(_views, [module.embed_dim] * 3, names))

    def settings(self, module: nn.MultiheadAttention, _: Tensors) -> tuple[Fields, Fields]:
        return {}, {"heads": module.num_heads, "cross": self.cross}

    def examples(self, module: nn.MultiheadAttention, _: Layer, x: Tensor) -> Iterator[Arguments]:
        context = x.flip(2).repeat(1, 1, module.kdim // x.shape[2] + 1)[..., : module.kdim]
        source = context if self.cross else x
        yield (x, source, source), {"need_weights": False}

    def read(
        self,
        module: nn.MultiheadAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Call:
        if need_weights:
            raise DeclinedError("need_weights is true")
        if not _are_same(key, value):
            raise DeclinedError("its keys and values come from different tensors")
        has_mask = key_padding_mask is not None or attn_mask is not None
        if query.is_nested or key.is_nested:
            if has_mask or key is not query or query.layout is not torch.strided:
                raise DeclinedError("a nested tensor comes with a mask or a context, or is jagged")
            sequences = query.unbind()
            starts = [0, *itertools.accumulate(len(each) for each in sequences)]
            return Call(torch.cat(sequences), starts=torch.tensor(starts))
        if (
            query.dim() not in (2, 3)
            or key.dim() != query.dim()
            or (is_causal and attn_mask is None)
        ):
            raise DeclinedError("its arguments do not fit")
        x = _as_batch(query, module.batch_first)
        context = None if _are_same(key, query) else _as_batch(key, module.batch_first)
        if is_causal and key_padding_mask is None and context is None and not self.cross:
            return Call(x, causal=True)
        batch, rows, heads = x.shape[0], x.shape[1], module.num_heads
        keys = rows if context is None else context.shape[1]
        pairs: Any = {(rows, keys): (1, 1, rows, keys)}
        pairs[batch * heads, rows, keys] = batch, heads, rows, keys
        padding: Any = {(batch, keys) if query.dim() == 3 else (keys,): (batch, 1, 1, keys)}
        mask = (
            _both(_shown(attn_mask, pairs), _shown(key_padding_mask, padding)) if has_mask else None
        )
        return Call(x, mask=mask, context=context)

    def finish(self, module: Any, call: Call, y: Tensor, args: Any, kwargs: Any) -> Any:
        if call.starts is not None:
            return torch.nested.as_nested_tensor(list(y.split(call.starts.diff().tolist()))), None
        return _like_input(y, args[0] if args else kwargs["query"], module.batch_first), None


def keep_called(_module: nn.Module, _arguments: Any) -> None:
    """`nn.TransformerEncoderLayer` reads its attention's weights itself, unless that has a hook."""


class FusedEncoder(Swapped):
    """PyTorch's encoder drops its padding only if it could read its first layer's weights."""

    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        if src_key_padding_mask is not None and mask is None and _may_nest(self, src):
            real = src_key_padding_mask.logical_not()
            if not self.mask_check or torch._nested_tensor_from_mask_left_aligned(src, real):
                x = torch._nested_tensor_from_mask(src, real, mask_check=False)
                for layer in self.layers:
                    x = layer(x)
                x = x.to_padded_tensor(0.0, src.size())
                return x if self.norm is None else self.norm(x)
        return own_class(self).forward(self, src, mask, src_key_padding_mask, is_causal)


def _may_nest(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    return (
        encoder.use_nested_tensor
        and torch.backends.mha.get_fastpath_enabled()
        and not (
            first.training or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        )
        and not (src.is_nested or src.dim() != 3 or torch.overrides.has_torch_function((src,)))
        and not (
            torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters()))
        )
    )


class OwnFusion(_SelfOrCross):
    def recipe(self, module: Any) -> Recipe:
        if module.kernels is not STOCK:
            raise DeclinedError("it has a spec's kernels")
        names = {f"{p}.{k}": f"{p}_{k}" for p in ("qkv", "proj") for k in ("weight", "bias")}
        return Recipe(["qkv", "proj"], list(names), partial(_views, module._widths(), names))

    def settings(self, module: Any, _: Tensors) -> tuple[Fields, Fields]:
        options = {
            "heads": module.n_heads,
            "kv_heads": module.kv_heads,
            "head_dim": module.d_model // module.n_heads,
            "kept_heads": module.kept_heads if module._is_pruned() else None,
            "cross": self.cross,
        }
        rotary = ("rotary", "rotary_base", "rotary_dim") if module.rotary else ()
        return {}, options | {name: getattr(module, name) for name in rotary}

    def arithmetic(self, module: Any) -> str | None:
        own: str | None = module.arithmetic
        return self.options.arithmetic or own

    def examples(self, _module: Any, _layer: Layer, x: Tensor) -> Iterator[Arguments]:
        yield (x,), {"context": x.flip(2)} if self.cross else {}

    def read(
        self,
        module: Any,
        x: Tensor,
        causal: bool | None = None,
        head_gates: Any = None,
        *,
        mask: Tensor | None = None,
        context: Tensor | None = None,
        positions: Any = None,
        params: Any = None,
    ) -> Call:
        if head_gates is not None or params:
            raise DeclinedError("it has head_gates or params")
        given = module._checked_call(x, causal, None, mask, context, positions, None)
        if mask is not None and mask.dim() < 4:
            mask = mask[(None,) * (4 - mask.dim())]
        context = None if context is None else _as_batch(given.context, True)
        x = _as_batch(given.x, True)
        return Call(x, given.causal, mask, context=context, positions=given.positions)

    def finish(self, module: Any, _call: Call, y: Tensor, args: Any, kwargs: Any) -> Tensor:
        return _like_input(y, args[0] if args else kwargs["x"], module.batch_first)
