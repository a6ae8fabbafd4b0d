"""From a Schedule to the forward and backward graphs."""

from ._torch import saved_inputs
from .graphs import emit

__all__ = ["emit", "saved_inputs"]
