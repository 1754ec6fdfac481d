"""The module's inference on CUDA, where a layer packs nothing and so is made for each call."""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from .._layers.layer import Layer
from .._tensors import needs_gradient
from ._ops.operators import DEVICES
from ._projections import is_intercepted, is_ordinary, is_plain

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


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


@torch.library.custom_op("attnc::layer", mutates_args=(), device_types=DEVICES)
def fused_layer(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    mask: Tensor | None,
    heads: int,
    kv_heads: int,
    causal: bool,
) -> Tensor:
    biases = {"qkv_bias": qkv_bias, "proj_bias": proj_bias}
    layer = Layer(qkv_weight, proj_weight, heads, kv_heads=kv_heads, **biases)  # type: ignore[arg-type]
    y: Tensor = layer(x, causal=causal, mask=mask)
    return y


fused_layer.register_fake(lambda x, *_: x.new_empty(x.shape))
