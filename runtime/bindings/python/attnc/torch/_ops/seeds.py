"""Seeds for dropout, which must be the same in both passes."""

import torch
from torch import Tensor
from torch._functorch import config
from torch.fx import traceback
from torch.utils.checkpoint import checkpoint

from ..._scalars import real


def _random() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


@torch.library.custom_op("attnc::seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _opaque_random(like: Tensor) -> Tensor:
    """Inductor cannot see into this draw, so it cannot move it out of its checkpoint.

    `like` is random too, or the compiler would merge two draws.
    """
    return _random()


_opaque_random.register_fake(torch.empty_like)


def _compiler_saves_memory() -> bool:
    """Whether torch.compile has been told to recompute even random numbers."""
    # `region_activation_memory_budget` sets this around the code that is being traced.
    key = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    of_region = traceback.get_current_meta().get("custom", {}).get(key, 1)
    budget = min(config.activation_memory_budget, of_region)
    return (budget < 1 or config.aggressive_recomputation) and not torch.compiler.is_exporting()


# This is torch.compiler.assume_constant_result, without the second it takes to import Dynamo.
# The function must not be traced, since PyTorch 2.9 then takes `is_exporting` to be true.
_compiler_saves_memory._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _may_be_drawn_again() -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        and _compiler_saves_memory()
        and torch.is_grad_enabled()
        and not torch._C._are_functorch_transforms_active()
    )


def draw_seed(dropout: float, *, trains: bool = True) -> Tensor | None:
    """From PyTorch's generator, so that manual_seed and checkpointing work as they do for it."""
    if not 0 <= real(dropout, "the dropout") <= 1:
        raise ValueError(f"the dropout is {dropout}; it must be from 0 to 1")
    if not dropout:
        return None
    if not (trains and _may_be_drawn_again()):
        return _random()
    # The compiler restores the generator's state only for a draw inside a checkpoint.
    seed: Tensor = checkpoint(_opaque_random, _random(), use_reentrant=False)
    return seed
