"""Rotary embedding in PyTorch's own operators, for calls that need gradients."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._scalars import integer, real


def checked_rotary(
    pairing: Any, base: Any, dim: Any, head_dim: int
) -> tuple[float | None, int | None]:
    """The base and the count of components that turn, with their defaults. Without one, None."""
    if pairing is None:
        if base is not None or dim is not None:
            raise ValueError("rotary_base or rotary_dim is given, but rotary is None")
        return None, None
    if pairing not in ("halves", "interleaved"):
        raise ValueError(f"rotary is {pairing!r}; it must be 'halves', 'interleaved' or None")
    base = 10000.0 if base is None else float(np.float32(real(base, "rotary_base")))
    if not 0 < base < math.inf:
        raise ValueError(f"rotary_base is {base}; it must be positive and finite")
    dim = head_dim if dim is None else integer(dim, "rotary_dim", 2, head_dim)
    if dim % 2 != 0:
        raise ValueError(f"rotary_dim is {dim}; it must be even")
    return base, dim


def checked_positions(positions: Any, x: Tensor) -> Tensor:
    given = torch.as_tensor(positions, device=x.device)
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"positions has type {given.dtype}; it must hold integers")
    shape = x.shape[:-1]
    if given.shape not in (shape, shape[-1:], (1,) * (len(shape) - 1) + shape[-1:]):
        raise ValueError(f"positions has shape {list(given.shape)}; it must be {list(shape)}")
    return given


def rotated(x: Tensor, positions: Tensor, pairing: str, base: Any, dim: Any) -> Tensor:
    """Turns the first `dim` components of [..., heads, n, head_dim], by `positions` of [..., n]."""
    # The angles are in f64, as the fused layer's are.
    steps = torch.arange(0, dim, 2, dtype=torch.float64, device=x.device)
    angles = positions[..., None, :, None].double() * base ** (-steps / dim)
    return turned(x, angles.cos().float(), angles.sin().float(), pairing)


def turned(x: Tensor, cos: Tensor, sin: Tensor, pairing: str) -> Tensor:
    """Turns as many pairs of components as `cos` and `sin` have columns."""
    axis, dim = -2 if pairing == "halves" else -1, 2 * cos.shape[-1]
    pairs = torch.unflatten(x[..., :dim].float(), -1, (2, -1) if axis == -2 else (-1, 2))
    first, second = pairs.unbind(axis)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., dim:]], -1)
