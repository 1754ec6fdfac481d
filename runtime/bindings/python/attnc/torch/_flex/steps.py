"""The steps of a recorded function, and how PyTorch runs them again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Step = tuple[Any, ...]
"""(INPUT, dtype, shape), (CONSTANT, type, value), or (function, operands, keywords). The operands
are the numbers of earlier steps, and the last of them have the keywords."""

INPUT, CONSTANT = "<input>", "<constant>"
VARIABLES = ("s", "b", "h", "row", "k")
"""The first inputs. What a function captured follows them."""


def untraceable(operation: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"attnc cannot trace {operation} in a score_mod or a mask_mod{advice and '; '}{advice}"
    )


def tuple_of(*items: Any) -> tuple[Any, ...]:
    return items


def list_of(*items: Any) -> list[Any]:
    return list(items)


def is_position(item: Any) -> bool:
    """Whether an index picks one element of its axis."""
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.dtype not in (torch.bool, torch.uint8)
    return type(item) in (int, torch.SymInt)


def is_whole_axis(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def spread(index: Any, rank: int) -> list[Any]:
    """The items of an index, with the whole axes that it leaves unsaid."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [n for n, item in enumerate(items) if item is ...]
    named = len([item for item in items if item is not None and item is not ...])
    place = ellipses[0] if ellipses else len(items)
    return [*items[:place], *[slice(None)] * (rank - named), *items[place + 1 :]]


def element(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. PyTorch would read the value of an index that has no dimensions."""
    items = spread(index, x.dim())
    if not all(is_position(each) or each is None or type(each) is slice for each in items):
        return x[index]
    if not all(is_position(each) or is_whole_axis(each) for each in items):
        x = x[tuple([slice(None) if is_position(each) else each for each in items])]
    indices = [_as_index(each, x) if is_position(each) else None for each in items]
    return x if all(each is None for each in indices) else torch.ops.aten.index(x, indices)


def _as_index(position: Any, x: Tensor) -> Tensor:
    return position if isinstance(position, Tensor) else torch.full((), position, device=x.device)


def applied(function: Any, operands: Sequence[Any], keywords: Sequence[str]) -> Any:
    count = len(operands) - len(keywords)
    return function(
        *operands[:count], **{key: operands[count + n] for n, key in enumerate(keywords)}
    )


def needed_by(steps: Sequence[Step], result: int) -> list[int]:
    """The numbers of the steps that one depends on, in order and with its own."""
    needed = {result}
    for n in range(result, -1, -1):
        if n in needed and steps[n][0] not in (INPUT, CONSTANT):
            needed.update(steps[n][1])
    return sorted(needed)


def replay(
    steps: Sequence[Step], chosen: Sequence[int], inputs: Mapping[int, Any], device: torch.device
) -> dict[int, Any]:
    """The values of the chosen steps. Whatever device the function named becomes `device`."""
    values: dict[int, Any] = {}
    for n in chosen:
        target, operands, rest = steps[n]
        if target == INPUT:
            values[n] = inputs[n]
        elif target == CONSTANT:
            values[n] = device if isinstance(rest, torch.device) else rest
        else:
            values[n] = applied(target, [values[each] for each in operands], rest)
    return values
