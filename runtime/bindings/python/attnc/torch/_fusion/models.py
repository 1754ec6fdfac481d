"""`fuse` and `unfuse`."""

import collections
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._cache_types import checked_cache_type
from ..._options import checked_arithmetic
from ..._scalars import flag, real
from .._module import MultiHeadAttention
from .calls import Options
from .classes import Swapped, own_class, swap
from .fusion import Fused, Fusion
from .masks import DeclinedError
from .pytorch import FusedEncoder, OwnFusion, TorchFusion, keep_called


@dataclass
class Report:
    fused: list[str] = field(default_factory=list)
    """The names of the modules that are now attnc's layers."""
    left: dict[str, str] = field(default_factory=dict)
    """The attention modules that are not, each with the reason."""


def _looks_like_attention(module: nn.Module) -> bool:
    return any("Attention" in kind.__name__ for kind in type(module).__mro__)


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _fusion_for(name: str, module: nn.Module, options: Options, families: Any) -> Fusion:
    for kind, fusion in ((nn.MultiheadAttention, TorchFusion), (MultiHeadAttention, OwnFusion)):
        if isinstance(module, kind):
            if type(module).forward is not kind.forward:
                raise DeclinedError("it has a forward of its own")
            return fusion(options)
    if families is None:
        raise DeclinedError("attnc does not know it")
    found: Fusion = families.fusion_for(name, module)
    return found


def _install(module: Any, fusion: Fusion, shared: set[int]) -> None:
    for name, parameter in module.named_parameters():
        if id(parameter) in shared:
            raise DeclinedError(f"{name} is shared with another module")
    fusion.layer_of(module)
    swap(module, Fused)
    module.adopt(fusion)
    if isinstance(module, nn.MultiheadAttention):
        module.register_forward_pre_hook(keep_called)


def fuse(
    model: nn.Module,
    arithmetic: str | None = None,
    cache_dtype: str | None = None,
    tolerance: float | None = None,
    skip_padding: bool = False,
) -> Report:
    """Turns each attention module that attnc knows into one call of its layer, for inference.

    `arithmetic` and `tolerance` are as for `attnc.Layer`. `cache_dtype` is the type of the keys and
    values that a model of Transformers caches, which by default is the model's. With
    `skip_padding`, nothing is computed for padding, so the outputs there mean nothing.
    """
    if tolerance is not None and not 0 <= real(tolerance, "tolerance") <= 1:
        raise ValueError(f"tolerance is {tolerance}; it must be from 0 to 1")
    options = Options(
        None if arithmetic is None else checked_arithmetic(arithmetic),
        None if cache_dtype is None else checked_cache_type(cache_dtype, "cache_dtype"),
        tolerance,
        flag(skip_padding, "skip_padding"),
    )
    unfuse(model)
    families = None
    if any(type(each).__module__.startswith("transformers.") for each in model.modules()):
        from .transformers import Families  # noqa: PLC0415

        families = Families(model, options)
    uses = collections.Counter(
        id(p) for m in model.modules() for p in m._parameters.values() if p is not None
    )
    shared = {key for key, count in uses.items() if count > 1}
    report = Report()
    known: set[str] = set()
    for name, module in model.named_modules():
        if not _looks_like_attention(module) or any(_is_inside(name, each) for each in known):
            continue
        try:
            fusion = _fusion_for(name, module, options, families)
            known.add(name)
            _install(module, fusion, shared)
            report.fused.append(name)
        except DeclinedError as reason:
            # A block around an attention module often has that word in its name too.
            if name in known or sum(map(_looks_like_attention, module.modules())) == 1:
                report.left[name] = str(reason)
    for each in model.modules():
        is_encoder = type(each).forward is nn.TransformerEncoder.forward
        if is_encoder and any(isinstance(inner, Fused) for inner in each.modules()):
            swap(each, FusedEncoder)
    return report


def unfuse(model: nn.Module) -> None:
    """Restores the modules that `fuse` changed, with the parameters that they had."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, not a torch.nn.Module")
    for module in model.modules():
        if isinstance(module, Fused):
            vars(module).pop("_fusion").release()
            hooks = module._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if hook is keep_called]:
                del hooks[key]
        if isinstance(module, Swapped):
            module.__class__ = own_class(module)
