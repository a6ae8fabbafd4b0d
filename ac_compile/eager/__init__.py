"""Checkpointing without a compiler: operators go on a tape, and the backward replays what it needs."""

from ac_compile.eager.functions import checkpoint, list_operators, recompute
from ac_compile.eager.modules import checkpoint_module
from ac_compile.eager.mutation import allow_mutation_on_saved_tensors

__all__ = [
    "allow_mutation_on_saved_tensors",
    "checkpoint",
    "checkpoint_module",
    "list_operators",
    "recompute",
]
