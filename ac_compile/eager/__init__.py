"""Checkpointing without a compiler: operators go on a tape, and the backward replays what it needs."""

from ._torch import dispatch, tensors
from .functions import checkpoint, list_operators, recompute
from .modules import checkpoint_module
from .mutation import allow_mutation_on_saved_tensors
from .recorder import tape_region

__all__ = [
    "allow_mutation_on_saved_tensors",
    "checkpoint",
    "checkpoint_module",
    "dispatch",
    "list_operators",
    "recompute",
    "tape_region",
    "tensors",
]
