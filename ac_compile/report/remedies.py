"""What would make a step fit that does not. Each is worked out from the plans that are known already."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..budget import fits
from ..cost.devices import GIB, GPUS, MIB, Profile
from ..cost.hardware import RESERVE
from ..offload import host_for
from ..step import solver
from .holdings import Parallel
from .stages import Stages

GPU_COUNTS = [2**power for power in range(1, 11)]
MOST_OFFLOAD = 2048 * GIB
"""About what the largest hosts have."""


@dataclass(frozen=True)
class Remedies:
    """Each is enough by itself."""

    offload: int | None = None
    gpus: int | None = None
    """Under FSDP."""
    card: str | None = None


def offload_for(cut: Stages, limit: int, profile: Profile) -> int | None:
    """The least host memory, in powers of two."""
    lean = cut.leanest

    def is_enough(nbytes: int) -> bool:
        outline = replace(lean.outline, host=host_for(nbytes, profile))
        return fits(solver.with_most_offloaded(replace(lean, outline=outline)).peak, limit)

    sizes = [MIB << power for power in range((MOST_OFFLOAD // MIB).bit_length())]
    found = bisect_left(sizes, True, key=is_enough)
    return sizes[found] if found < len(sizes) and sizes[found] > cut.host.nbytes else None


def gpus_for(
    given: Parallel, spread: Callable[[Parallel], Stages], limit_on: Callable[[Parallel], int]
) -> int | None:
    for count in (each for each in GPU_COUNTS if each > given.shards):
        parallel = replace(given, gpus=count, strategy="fsdp")
        if fits(solver.lowest(spread(parallel).outline).peak, limit_on(parallel)):
            return count
    return None


def card_for(total: int) -> str | None:
    """The one with the least memory."""
    fitting = (gpu for gpu in GPUS.values() if fits(total + RESERVE, gpu.memory))
    smallest = min(fitting, key=lambda gpu: gpu.memory or 0, default=None)
    return smallest.name if smallest else None
