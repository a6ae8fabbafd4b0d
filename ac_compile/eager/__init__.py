"""Checkpointing without a compiler: operators go on a tape, and the backward replays what it needs."""

from .functions import checkpoint, list_operators, recompute
from .modules import checkpoint_module
from .mutation import allow_mutation_on_saved_tensors

__all__ = [
    "allow_mutation_on_saved_tensors",
    "checkpoint",
    "checkpoint_module",
    "list_operators",
    "recompute",
]
