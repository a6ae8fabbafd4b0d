"""The peak that the allocator sees."""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from ..cost import allocations


def measure_peak(
    step: Callable[..., object], /, *args: Any, device: torch.device | str | None = None, **kwargs: Any
) -> int:
    """The most bytes that the allocator holds while `step(*args, **kwargs)` runs, above those held before.

    It cannot run inside torch's profiler.

    Args:
        step: What to run.
        *args: Its arguments.
        device: `"cpu"` or `"cuda"`. By default, `"cuda"` if the step allocates there.
        **kwargs: Its keyword arguments.

    Raises:
        TypeError: If `step` cannot be called.
        ValueError: For another device.

    Example:
        >>> ac_compile.testing.measure_peak(torch.zeros, 1024)
        4096
    """
    if not callable(step):
        raise TypeError(
            f"measure_peak needs a function to run, not a {type(step).__name__}. Wrap the step in one."
        )
    kind = None if device is None else torch.device(device).type
    if kind not in (None, "cpu", "cuda"):
        raise ValueError(f"device={device!r} cannot be measured. Use 'cpu' or 'cuda'.")
    gc.collect()  # Garbage from before, freed during the step, would hide part of its peak.
    changes = allocations(lambda: step(*args, **kwargs))
    return max(accumulate(changes[kind or ("cuda" if any(changes["cuda"]) else "cpu")], initial=0))
