"""From a Schedule to the forward and backward graphs."""

from .graphs import emit

__all__ = ["emit"]
