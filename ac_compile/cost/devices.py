"""How fast a device is, and how its allocator rounds. Fixed figures, so plans are the same everywhere."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch

MIB, GIB = 2**20, 2**30
# glibc gives each tensor of this size new pages, which the first write pays for, in seconds a byte.
MAPPED_ANEW, PAGE_FAULTS = 32 * MIB, 5e-10
# What large copies from pinned memory reach on 16 lanes, and what a CPU's writes to a file do.
PCIE_3, PCIE_4, PCIE_5, FILE_CACHE = 12e9, 25e9, 40e9, 2e9


@dataclass(frozen=True)
class Profile:
    name: str
    flops: float
    """Per second, in float32 matrix products."""
    tf32_flops: float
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
    memory: int | None = None
    """What CUDA reports, which is a little under the figure on the box."""
    link: float = FILE_CACHE
    """Bytes per second to the host, and as many back."""

    @property
    def is_gpu(self) -> bool:
        return self.memory is not None

    @property
    def weight_passes(self) -> float:
        """Over a weight's bytes in each product. A CPU's libraries first copy it into their own layout."""
        return 1.0 if self.is_gpu else 2.5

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


def _gpu(
    name: str, gib: float, teraflops: tuple[float, float, float], terabytes: float, link: float
) -> Profile:
    """Kernels reach 70% of a data sheet's FLOPs and 85% of its bandwidth. It counts a multiply-add as two."""
    full, tf32, half = (0.7 * each * 1e12 for each in teraflops)
    element, bandwidth = 2e-12 / teraflops[0], 0.85 * terabytes * 1e12
    return Profile(
        name, full, tf32, half, bandwidth, 4e-6, element, 80 * element, 40 * element, int(gib * GIB), link
    )


# One core of a current x86 server, measured. Only the ratios matter, and more cores keep them.
CPU = Profile("cpu", 6e10, 6e10, 6e10, 1.6e10, 3e-6, 4e-11, 9e-9, 9e-9)
# NVIDIA's figures for float32, TF32 and 16 bits: dense, summed in float32, and SXM where there is a choice.
GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("a100", 79.1, (19.5, 156, 312), 2.039, PCIE_4),
        _gpu("a100-40gb", 39.3, (19.5, 156, 312), 1.555, PCIE_4),
        _gpu("h100", 79.1, (67, 494.5, 989.5), 3.35, PCIE_5),
        _gpu("h200", 139.7, (67, 494.5, 989.5), 4.8, PCIE_5),
        _gpu("b200", 178.3, (75, 1100, 2250), 7.7, PCIE_5),
        _gpu("t4", 14.5, (8.1, 8.1, 65), 0.3, PCIE_3),
        _gpu("l4", 22.0, (30.3, 60, 121), 0.3, PCIE_4),
        _gpu("a10", 22.0, (31.2, 62.5, 125), 0.6, PCIE_4),
        _gpu("l40s", 44.3, (91.6, 183, 362), 0.864, PCIE_4),
        _gpu("a6000", 47.4, (38.7, 77.4, 154.8), 0.768, PCIE_4),
        _gpu("rtx3090", 23.5, (35.6, 35.6, 71.2), 0.936, PCIE_4),
        _gpu("rtx4090", 23.5, (82.6, 82.6, 165.2), 1.008, PCIE_4),
        _gpu("rtx5090", 31.3, (104.8, 104.8, 209.5), 1.792, PCIE_5),
    )
}
_MAKERS_WORDS = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|[\s_-]")


@cache
def gpu_named(text: str) -> Profile | None:
    """As people or drivers write it: "RTX 4090", "4090", "NVIDIA A100-SXM4-40GB"."""
    model = _MAKERS_WORDS.sub("", text.lower())
    for gpu in GPUS.values():
        stem, _, size = gpu.name.removeprefix("rtx").partition("-")
        sized = re.fullmatch(rf"{stem}(\d\d+)gb?", model)
        # The box rounds up by about a tenth at most.
        if (model == stem and not size) or (sized and 1 <= int(sized[1]) * GIB / (gpu.memory or 1) < 1.15):
            return gpu
    return None


def profile_of(device: torch.device) -> Profile:
    """Any other CUDA card is priced as the one of its generation that has about as much memory."""
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        _warn_of_unknown(device.type)
        return GPUS["a100"]
    found = torch.cuda.get_device_properties(device)
    if found.major >= 9:
        nearest = "h200" if found.total_memory > 120 * GIB else "h100"
    else:
        nearest = "a100" if found.total_memory > 60 * GIB else "a100-40gb"
    return gpu_named(found.name) or GPUS[nearest]


@cache
def _warn_of_unknown(kind: str) -> None:
    if kind != "meta":
        warnings.warn(
            f"ac_compile knows CPUs and CUDA, but not {kind!r}. Its ops are priced as an A100's, their "
            "scratch space counts as nothing, and no peak has been checked there, so a step may pass its "
            "budget. Leave a margin, and compare with the device's own memory statistics.",
            stacklevel=2,
        )


def uses_async_allocator() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def uses_tf32(kind: str) -> bool:
    """Whether CUDA runs a float32 "matmul" or "convolution" on its tensor cores."""
    settings = torch.backends.cudnn.conv if kind == "convolution" else torch.backends.cuda.matmul
    return settings.fp32_precision == "tf32"


def main_device(values: Iterable[object]) -> torch.device:
    """The device that a budget is for: the accelerator that most of these tensors are on, if there is one."""
    counts = Counter(value.device for value in values if isinstance(value, torch.Tensor))
    return max(counts, key=lambda d: (d.type not in ("cpu", "meta"), counts[d]), default=torch.device("cpu"))
