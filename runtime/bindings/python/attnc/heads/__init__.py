"""Inspecting, ranking and pruning the heads of Transformers models.

A head is a pair (layer, head), both from 0. A table is a tensor [layers, heads], with NaN for a
head that has been pruned.
"""

from ._circuits import Circuits, FactoredMatrix, circuits
from ._importance import (
    Text,
    ablation_importance,
    gradient_importance,
    loss,
    pruning_curve,
    pruning_order,
)
from ._pruning import gated, load_pruned, prune
from ._scores import (
    attention_patterns,
    duplicate_token_scores,
    head_statistics,
    induction_scores,
    previous_token_scores,
)

__all__ = [
    "Circuits",
    "FactoredMatrix",
    "Text",
    "ablation_importance",
    "attention_patterns",
    "circuits",
    "duplicate_token_scores",
    "gated",
    "gradient_importance",
    "head_statistics",
    "induction_scores",
    "load_pruned",
    "loss",
    "previous_token_scores",
    "prune",
    "pruning_curve",
    "pruning_order",
]
