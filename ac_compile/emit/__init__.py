"""From a Schedule to the forward and backward graphs."""

from ._torch import reread_slots, saved_inputs
from .graphs import emit

__all__ = ["emit", "reread_slots", "saved_inputs"]
