"""What the module takes from PyTorch's own."""

from operator import attrgetter

from torch import nn

from ._projections import has_hooks, parameter_like

_TORCH_NAMES = {
    "in_proj_weight": "qkv.weight",
    "in_proj_bias": "qkv.bias",
    "out_proj.weight": "proj.weight",
    "out_proj.bias": "proj.bias",
}


def require_convertible(source: nn.MultiheadAttention) -> None:
    if not isinstance(source, nn.MultiheadAttention):
        raise TypeError(f"source is a {type(source).__name__}, not an nn.MultiheadAttention")
    if source.in_proj_weight is None or source.bias_k is not None or source.add_zero_attn:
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


def copy_parameters(source: nn.MultiheadAttention, copy: nn.Module) -> None:
    for theirs, ours in _TORCH_NAMES.items():
        value, (projection, part) = attrgetter(theirs)(source), ours.split(".")
        own = None if value is None else parameter_like(value, value)
        setattr(getattr(copy, projection), part, own)
