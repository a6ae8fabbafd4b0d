"""What an op costs on a device: its time from a fixed profile, and its scratch space from running it.

Times come from FLOPs and bytes, so that timing noise never changes a plan. No formula for scratch space holds
across libraries, so each distinct call runs once on dummy tensors, in a thread of its own. Their values have
to be valid: on a GPU, a bad index is a device-side assert, which kills the process.
"""

from ._torch import allocations

__all__ = ["allocations"]
