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


def _budget_of_region() -> float:
    """What `region_activation_memory_budget` has set around the code that is being traced."""
    key = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    return float(traceback.get_current_meta().get("custom", {}).get(key, 1))


# This is torch.compiler.assume_constant_result, without the second it takes to import Dynamo.
_budget_of_region._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _may_be_drawn_again() -> bool:
    """Whether torch.compile has been told to save memory by recomputing even random numbers."""
    return (
        torch.compiler.is_dynamo_compiling()
        and (
            min(config.activation_memory_budget, _budget_of_region()) < 1
            or config.aggressive_recomputation
        )
        and torch.is_grad_enabled()
        and not torch.compiler.is_exporting()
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
