"""A checkpoint runs its function again in the backward pass, and must get the same attention.

The switch may have been turned in between, and dropout would then drop other weights.
"""

import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils import checkpoint

from . import state

TurnOn = Callable[[dict[str, Any]], AbstractContextManager[Any]]
"""Turns the switch on for a block, with the given options."""


def _pinned(function: Callable[..., Any], turn_on: TurnOn) -> Callable[..., Any]:
    """Returns a function that always runs under the switch as it is now."""
    if (options := state.options) is None:
        return function

    def repeat(*arguments: Any) -> Any:
        with nullcontext() if state.options == options else turn_on(options):
            return function(*arguments)

    return repeat


def patches(turn_on: TurnOn) -> list[tuple[Any, str, Any]]:
    """Returns a class, a method's name and its replacement, for each kind of checkpoint."""
    run: Any = checkpoint.CheckpointFunction.forward
    start: Any = checkpoint._CheckpointFrame.__init__

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = run(ctx, *arguments)
        ctx.run_function = _pinned(ctx.run_function, turn_on)
        return results

    def initialise(frame: Any, *arguments: Any, **keywords: Any) -> None:
        start(frame, *arguments, **keywords)
        frame.recompute_fn = _pinned(frame.recompute_fn, turn_on)

    return [
        (checkpoint.CheckpointFunction, "forward", staticmethod(forward)),
        (checkpoint._CheckpointFrame, "__init__", initialise),
    ]


def repeats_pytorch() -> bool:
    """Whether this call repeats one that a checkpoint made while the switch was off."""
    if torch._C._current_graph_task_id() < 0:
        return False
    frames = traceback.walk_stack(sys._getframe())
    callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in frames}
    is_repeat = any((checkpoint.__name__, name) in callers for name in ("backward", "recompute_fn"))
    return is_repeat and (__name__, "repeat") not in callers
