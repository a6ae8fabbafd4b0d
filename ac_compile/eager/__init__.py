"""Checkpointing without a compiler: operators go on a tape, and the backward replays what it needs."""

from . import saved, snapshot
from ._torch import dispatch, fsdp, tensors, zero
from .functions import checkpoint, list_operators, recompute
from .modules import checkpoint_module
from .mutation import allow_mutation_on_saved_tensors
from .recorder import tape_region

__all__ = [
    "allow_mutation_on_saved_tensors",
    "checkpoint",
    "checkpoint_module",
    "dispatch",
    "fsdp",
    "list_operators",
    "recompute",
    "saved",
    "snapshot",
    "tape_region",
    "tensors",
    "zero",
]
