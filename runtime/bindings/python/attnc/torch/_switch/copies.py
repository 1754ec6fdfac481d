"""The backward pass reads the mask and the result, which a program may by then have overwritten.

That is an error only where PyTorch saves the same tensor, so elsewhere the two get a copy each.
"""

import torch
from torch import Tensor

from ..._arrays import compact
from ..._tensors import is_differentiated


def mask_to_save(mask: Tensor | None, *inputs: Tensor) -> Tensor | None:
    """PyTorch saves a boolean mask as new floats. Autograd cannot save an inference tensor."""
    if mask is None or not is_differentiated(torch, inputs):
        return mask
    if mask.dtype == torch.bool or mask.is_inference():
        return compact(mask).clone().expand_as(mask)
    return mask


def writable(out: Tensor) -> Tensor:
    """PyTorch saves the result only in its fused kernel, so this is for all other calls."""
    return out.clone() if out.requires_grad else out
