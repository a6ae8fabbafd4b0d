"""Divides a pass into stages, within which Inductor may fuse as it likes.

A fused kernel allocates all of its results before it frees any input, while in a plan each op frees its own.
So a stage begins at each library call, and wherever one more op would lift a kernel over the pass's peak.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

NEGLIGIBLE = 1 / 16
"""Of a large tensor. Fusing may take this much more memory than the plan."""


class Kernel(NamedTuple):
    """One op before fusion. Its sizes are in bytes."""

    is_library_call: bool
    made: int
    freed: int
    """What it is the last to read."""
    shared: int
    """The part of that which it cannot write over once it is fused with the ops before it."""

    @property
    def rise(self) -> int:
        """Generated code writes over an input that dies in it."""
        return self.made if self.is_library_call else max(self.made - self.freed, 0)


def stage_starts(kernels: Sequence[Kernel]) -> list[bool]:
    held = list(accumulate((kernel.made - kernel.freed for kernel in kernels), initial=0))
    peak = max((before + kernel.rise for before, kernel in zip(held, kernels, strict=False)), default=0)
    allowance = NEGLIGIBLE * max((kernel.made for kernel in kernels), default=0)
    starts, fused_height = [], 0
    for place, kernel in enumerate(kernels):
        fused_rise = max(kernel.made - kernel.freed + kernel.shared, 0)
        fused_height += fused_rise
        is_over = fused_rise > 0 and fused_height > peak + allowance
        starts.append(kernel.is_library_call or is_over)
        if starts[-1]:
            fused_height = held[place + 1] if kernel.is_library_call else held[place] + kernel.rise
    return starts
