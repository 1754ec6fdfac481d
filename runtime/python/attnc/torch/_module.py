"""The fused layer as a PyTorch module."""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _native
from .._arrays import export, integer
from .._layer import Layer
from ._attention import DEVICES, no_gradient, require_devices, require_no_dropout

# By QKV weight: what the weights were when they were packed, and the layer that holds them.
_packed = WeakTensorKeyDictionary()


def _identity(weight: Tensor | None) -> object:
    # A version counter would be cheaper, but it misses every write through .data or NumPy.
    if weight is None:
        return None
    return weight.dtype, weight.shape, _native.fingerprint(export(weight.contiguous()))


@torch.library.custom_op("attnc::layer", mutates_args=(), device_types=DEVICES)
def _layer(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    proj_weight: Tensor,
    proj_bias: Tensor | None,
    mask: Tensor | None,
    heads: int,
    causal: bool,
) -> Tensor:
    def make() -> Layer:
        return Layer(qkv_weight, proj_weight, heads, qkv_bias=qkv_bias, proj_bias=proj_bias)

    if qkv_weight.is_cuda:
        layer = make()  # It packs nothing, so there is nothing to keep.
    else:
        identity = (heads, *map(_identity, (qkv_weight, qkv_bias, proj_weight, proj_bias)))
        packed_identity, layer = _packed.get(qkv_weight, (None, None))
        if packed_identity != identity:
            layer = make()
            _packed[qkv_weight] = identity, layer
    y: Tensor = layer(x.float(), causal=causal, mask=mask)
    return y.to(x.dtype)


_layer.register_fake(lambda x, *_: x.new_empty(x.shape))
_layer.register_autograd(no_gradient)


class MultiHeadAttention(nn.Module):
    """Self-attention with the parameters qkv.weight and proj.weight, and optional biases.

    The weights are packed on the first call, and again whenever they have changed. Noticing that
    takes one read of them in each call, which `attnc.Layer` does without.
    """

    def __init__(
        self, d_model: int, n_heads: int, bias: bool = False, *, batch_first: bool = True
    ) -> None:
        super().__init__()
        self.d_model = integer(d_model, "d_model", 1)
        self.n_heads = integer(n_heads, "n_heads", 1)
        if d_model % n_heads != 0:
            raise ValueError(f"d_model is {d_model}, which is not divisible by n_heads, {n_heads}")
        self.batch_first = batch_first
        self.qkv = nn.Linear(d_model, 3 * d_model, bias)
        self.proj = nn.Linear(d_model, d_model, bias)

    @classmethod
    def from_torch(cls, source: nn.MultiheadAttention) -> "MultiHeadAttention":
        """A copy: `copy(x, causal=False)` is `source(x, x, x)[0]`."""
        if not isinstance(source, nn.MultiheadAttention):
            raise TypeError(f"source is a {type(source).__name__}, not an nn.MultiheadAttention")
        if source.in_proj_weight is None or source.bias_k is not None or source.add_zero_attn:
            raise ValueError("source has kdim, vdim, add_bias_kv or add_zero_attn; attnc does not")
        require_no_dropout(source.dropout if source.training else 0, "source.dropout")
        bias = source.in_proj_bias is not None
        copy = cls(source.embed_dim, source.num_heads, bias, batch_first=source.batch_first)
        state = {
            name.replace("in_proj_", "qkv.").replace("out_proj", "proj"): value
            for name, value in source.state_dict().items()
        }
        copy.to(source.in_proj_weight).load_state_dict(state)
        return copy.train(source.training)

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, n_heads={self.n_heads}"

    def forward(self, x: Tensor, causal: bool = True, *, mask: Tensor | None = None) -> Tensor:
        """Maps [batch, n, d_model], or [n, d_model], to the same. `mask` is as for attention."""
        require_devices(x=x, mask=mask, weight=self.qkv.weight)
        if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"x has type {x.dtype}; it must be float32, float16 or bfloat16")
        swap = not self.batch_first and x.dim() == 3
        weights = self.qkv.weight, self.qkv.bias, self.proj.weight, self.proj.bias
        y: Tensor = _layer(x.transpose(0, 1) if swap else x, *weights, mask, self.n_heads, causal)
        return y.transpose(0, 1) if swap else y
