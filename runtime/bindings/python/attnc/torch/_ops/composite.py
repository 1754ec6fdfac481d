"""Attention in PyTorch's own operators, for what attnc leaves to them. It stores all the weights.

The tensors have 4 dimensions. The options are `attnc.attention`'s, with a `q_offset` of 0.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._library import STOCK_LIBRARY, Values
from .call import Call


def causal_mask(query: Tensor, key: Tensor, offset: int = 0) -> Tensor:
    shape = query.shape[2], key.shape[2]
    return torch.ones(shape, dtype=torch.bool, device=query.device).tril(offset)


def within(visible: Tensor, mask: Tensor | None) -> Tensor:
    """Returns a mask, or scores, that also hide what is not `visible`."""
    if mask is None or mask.dtype == torch.bool:
        return visible if mask is None else visible & mask
    return mask.masked_fill(~visible, -torch.inf)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.repeat_interleave(q.shape[1] // x.shape[1], 1)


def weights(q: Tensor, k: Tensor, options: Values) -> Tensor:
    """The softmax, in float32 or wider, after `scale`, `softcap`, `mask`, `causal` and `sinks`."""
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    scores = _for_each_head(q, q) @ _for_each_head(k, q).mT * scale
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (mask := options.get("mask")) is not None:
        scores = within(mask, scores) if mask.dtype == torch.bool else scores + mask
    if options.get("causal"):
        scores = within(causal_mask(q, k), scores)
    if (sinks := options.get("sinks")) is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return torch._safe_softmax(scores, 3)[..., : k.shape[2]]


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ _for_each_head(v, weights)).to(v.dtype)


def _dropout_factors(call: Call) -> Tensor | float:
    """What attnc's dropout multiplied each weight by. On equal scores, no weight underflows."""
    if not (dropout := call.get("dropout")):
        return 1.0
    q, k = (np.zeros((*call[name].shape[:3], 1), np.float32) for name in "qk")
    options = {"dropout": dropout, "dropout_seed": int(call["dropout_seed"]), "q_offset": 0}
    kept = torch.from_numpy(STOCK_LIBRARY.native.weights(q, k, options, {}, None, None) != 0)
    return kept / (1 - dropout) if dropout < 1 else 0.0


def _pulled_back(
    function: Callable[[Call], Tensor | list[Tensor]],
    call: Call,
    names: Sequence[str],
    d_results: Tensor | list[Tensor],
) -> list[Tensor]:
    def of_tensors(*tensors: Tensor) -> Tensor | list[Tensor]:
        return function(call | dict(zip(names, tensors, strict=True)))

    return list(torch.func.vjp(of_tensors, *(call[name] for name in names))[1](d_results))


def gradients(call: Call) -> list[Tensor]:
    """What the operator `attention_backward` gives, for a loss on the output alone."""
    factors = _dropout_factors(call)

    def attend(call: Call) -> Tensor:
        return weighted_sum(weights(call["q"], call["k"], call) * factors, call["v"])

    return _pulled_back(attend, call, call["wrt"].split(), call["d_out"])


def second_gradients(call: Call, d_gradients: Sequence[Tensor]) -> dict[str, Tensor]:
    """The gradients of that operator's arguments. `out` and `lse` count as computed here."""
    names = [
        name
        for name in ("q", "k", "v", "mask", "d_out")
        if name in call and call[name].is_floating_point()
    ]
    d_results = [
        d.to(call[name].dtype) for name, d in zip(call["wrt"].split(), d_gradients, strict=True)
    ]
    return dict(zip(names, _pulled_back(gradients, call, names, d_results), strict=True))
