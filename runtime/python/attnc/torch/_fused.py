"""The whole layer as one PyTorch operator, for inference."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _native
from .._arrays import export
from .._layer import Layer
from .._weights import LayerWeights
from ._operators import DEVICES

# By QKV weight: what the weights were when they were packed, and the layer that holds them.
_packed = WeakTensorKeyDictionary()


def _identity(weight: Tensor | None) -> object:
    # A version counter would be cheaper, but it misses every write through .data or NumPy.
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
) -> Tensor:
    def make() -> Layer:
        biases: dict[str, Any] = {"qkv_bias": qkv_bias, "proj_bias": proj_bias}
        weights = LayerWeights(qkv_weight, proj_weight, heads, kept_heads=kept_heads, **biases)
        return weights.layer(gates=gates)

    if qkv_weight.is_cuda:
        layer = make()  # It packs nothing, so there is nothing to keep.
    else:
        tensors = qkv_weight, qkv_bias, proj_weight, proj_bias, gates
        identity = (heads, kept_heads, *map(_identity, tensors))
        packed_identity, layer = _packed.get(qkv_weight, (None, None))
        if packed_identity != identity:
            layer = make()
            _packed[qkv_weight] = identity, layer
    y: Tensor = layer(x.float(), causal=causal, mask=mask)
    return y.to(x.dtype)


fused_layer.register_fake(lambda x, *_: x.new_empty(x.shape))
