"""The whole layer as one PyTorch operator, for inference."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _native
from .._arrays import export
from .._layers.layer import Layer
from .._layers.weights import LayerWeights
from .._tensors import needs_gradient
from ._ops.operators import DEVICES
from ._projections import is_intercepted, is_ordinary, is_plain

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# By QKV weight: what the weights were when they were packed, and the layer that holds them.
_packed = WeakTensorKeyDictionary()


def _fits(projection: nn.Linear, x: Tensor, rows: int, columns: int) -> bool:
    return all(
        each is None or (each.shape == shape and each.dtype in _FLOATS and each.device == x.device)
        for each, shape in ((projection.weight, (rows, columns)), (projection.bias, (rows,)))
    )


def _is_inert(x: Tensor) -> bool:
    """Whether it is real memory that no kind of autograd follows."""
    return (
        is_ordinary(x) and not (x.is_meta or needs_gradient(x)) and unpack_dual(x).tangent is None
    )


def can_fuse(
    qkv: nn.Linear, proj: nn.Linear, qkv_rows: int, x: Tensor, *others: Tensor | None
) -> bool:
    """Whether `fused_layer` gives what calling the two projections around attention would."""
    if not (is_plain(qkv) and is_plain(proj)):
        return False
    tensors = x, qkv.weight, qkv.bias, proj.weight, proj.bias, *others
    width = proj.weight.shape[-1]
    return (
        not is_intercepted(x)
        and all(t is None or _is_inert(t) for t in tensors)
        and not torch.is_autocast_enabled(x.device.type)
        and _fits(qkv, x, qkv_rows, x.shape[-1])
        and _fits(proj, x, x.shape[-1], width)
    )


def _identity(weight: Tensor | None) -> object:
    # Only reading the weights is sound. PyTorch's version counter misses writes through .data or
    # NumPy, and its copy-on-write flag misses those through a pointer that was taken earlier.
    if weight is None:
        return None
    return weight.dtype, weight.shape, _native.fingerprint(export(weight.contiguous()))


@torch.library.custom_op("attnc::layer", mutates_args=(), device_types=DEVICES)
def fused_layer(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    gates: Tensor | None,
    mask: Tensor | None,
    heads: int,
    kept_heads: list[int],
    causal: bool,
    arithmetic: str | None,
    kv_heads: int,
    rotary: str | None,
    rotary_base: float | None,
    rotary_dim: int | None,
    positions: Tensor | None,
) -> Tensor:
    options = {
        "arithmetic": arithmetic,
        "rotary": rotary,
        "rotary_base": rotary_base,
        "rotary_dim": rotary_dim,
    }

    def make() -> Layer:
        biases: dict[str, Any] = {"qkv_bias": qkv_bias, "proj_bias": proj_bias}
        weights = LayerWeights(
            qkv_weight, proj_weight, heads, kv_heads=kv_heads, kept_heads=kept_heads, **biases
        )
        return weights.layer(gates=gates, **options)

    if qkv_weight.is_cuda:
        layer = make()  # It packs nothing, so there is nothing to keep.
    else:
        tensors = qkv_weight, qkv_bias, proj_weight, proj_bias, gates
        identity = (heads, kv_heads, kept_heads, options, *map(_identity, tensors))
        packed_identity, layer = _packed.get(qkv_weight, (None, None))
        if packed_identity != identity:
            layer = make()
            _packed[qkv_weight] = identity, layer
    y: Tensor = layer(x, causal=causal, mask=mask, positions=positions)
    return y


fused_layer.register_fake(lambda x, *_: x.new_empty(x.shape))
