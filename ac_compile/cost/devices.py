"""How fast a device is, and how its allocator rounds. Fixed figures, so plans are the same everywhere."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

MIB = 2**20
# glibc gives each tensor of this size new pages, which the first write pays for, in seconds a byte.
MAPPED_ANEW, PAGE_FAULTS = 32 * MIB, 5e-10


@dataclass(frozen=True)
class Profile:
    name: str
    flops: float
    """Per second, in float32 matrix products."""
    half_flops: float
    bandwidth: float
    """Bytes read or written per second."""
    launch: float
    """Seconds that any kernel takes."""
    element: float
    """Seconds for one simple operation on one element."""
    draw: float
    """Seconds for one random number from torch's generator."""
    fused_draw: float
    """The same from Inductor's."""
    is_gpu: bool = True

    def paging(self, size: int) -> float:
        """Seconds to fault in a new tensor's pages. A GPU's allocator keeps its blocks."""
        return 0.0 if self.is_gpu or size < MAPPED_ANEW else size * PAGE_FAULTS

    def allocated(self, size: int) -> int:
        """The bytes that the allocator counts for a request."""
        if not self.is_gpu or size == 0:
            return size
        size = -(-size // 512) * 512
        if size <= MIB:
            return size
        # CUDA's caching allocator does not split a large block to leave less than 1 MiB. Which
        # block a request gets depends on the past, so this is an allowance and not the worst case.
        return size + min(MIB, size // 16)


# One core of a current x86 server, measured. Only the ratios matter, and more cores keep them.
CPU = Profile("cpu", 6e10, 6e10, 1.6e10, 3e-6, 4e-11, 9e-9, 9e-9, is_gpu=False)
# NVIDIA's data sheets (SXM, dense), times the 70% of FLOPs and 85% of bandwidth that kernels reach.
A100 = Profile("a100", 0.7 * 19.5e12, 0.7 * 312e12, 0.85 * 2.04e12, 4e-6, 1e-13, 6e-12, 3e-12)
H100 = Profile("h100", 0.7 * 67e12, 0.7 * 989e12, 0.85 * 3.35e12, 4e-6, 3e-14, 3e-12, 1.5e-12)
PROFILES = {profile.name: profile for profile in (CPU, A100, H100)}


def profile_of(device: torch.device) -> Profile:
    if device.type == "cpu":
        return CPU
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return H100 if is_hopper else A100


def main_device(values: Iterable[object]) -> torch.device:
    """The device that a budget is for: the accelerator that most of these tensors are on, if there is one."""
    counts = Counter(value.device for value in values if isinstance(value, torch.Tensor))
    return max(counts, key=lambda d: (d.type not in ("cpu", "meta"), counts[d]), default=torch.device("cpu"))
