"""What an op costs on a device: its time from a fixed profile, and its scratch space from running it."""

from ._torch import allocations

__all__ = ["allocations"]
