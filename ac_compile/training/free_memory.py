"""What `budget="auto"` may use: the free memory, less a margin and what training has yet to allocate."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cost.devices import main_device
from ..eager import tensors
from ..graph import usual_limit
from .optimizers import StepListener

MARGIN = 0.1
"""The share of the free memory that is left for fragmentation."""
HEAP_MARGIN = 0.5
"""The same in glibc's heap, which reuses aligned blocks poorly: 1.7 times a plan's peak has been seen."""
PLANNED_FOR, REUSED_FROM = 0.97, 0.9
"""Of what is safe. So a budget still serves when 3% less is free, or 7% more."""
AFTER_OUT_OF_MEMORY = 0.8
"""Of the peak that was planned, for the next try."""
OPTIMIZER_COPIES = 2
"""Adam's two moments."""
ROOT = Path("/")
# The folder, then the names of the limits, the usage, and the page cache that the kernel can drop. Above
# memory.high a process is not killed, but slowed almost to a halt.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", ["memory.max", "memory.high"], "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        ["memory.limit_in_bytes"],
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@dataclass(frozen=True)
class Allowance:
    limit: int
    """The most that the lowest plans may take."""
    safe: int
    """What is safe to spend, in this step and in later ones."""
    owner: str = field(default="", compare=False)
    """Tells one job's budgets from another's."""

    def budget(self) -> int:
        """What is planned for. Code is cached by its limit, so an earlier one is taken if it is near."""
        near = range(int(self.safe * REUSED_FROM), self.safe + 1)
        return usual_limit(self.owner, near, math.ceil(self.safe * PLANNED_FOR))


class Forecaster:
    """Learns over a run's steps what training has yet to allocate."""

    def __init__(self) -> None:
        self._optimizer, self._accumulates = StepListener(), False
        self._most: int | None = None

    def allowance(self, device: torch.device, trained: list[Tensor]) -> Allowance:
        """Before a step."""
        self._accumulates |= any(parameter.grad is not None for parameter in trained)
        found = allowance(device, trained, self._optimizer.has_stepped(trained), self._accumulates)
        return replace(found, safe=min(found.safe, self._most or found.safe))

    def note_out_of_memory(self, planned: int) -> None:
        """So much seemed to be free and was not, as when memory is fragmented or another process took it."""
        self._most = max(int(AFTER_OUT_OF_MEMORY * min(planned, self._most or planned)), 1)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def allowance(
    device: torch.device, parameters: Iterable[Tensor], optimizer_has_stepped: bool, accumulates: bool = True
) -> Allowance:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    # Under accumulation the old gradients are held while the new ones are built.
    coming = _bytes((each for each in trained if accumulates and each.grad is None), device)
    if not optimizer_has_stepped:
        coming += OPTIMIZER_COPIES * _bytes(trained, device)
    free = free_bytes(device)
    # With a fixed threshold, glibc maps each large tensor on its own and hands it back when it is freed.
    margin = HEAP_MARGIN if device.type == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ else MARGIN
    limit, safe = max(int(free * (1 - MARGIN)), 1), max(int((free - coming) * (1 - margin)), 1)
    return Allowance(limit, safe, f"{device.type}-{len(trained)}")


def free_for_one_graph(inputs: Sequence[Any]) -> int:
    parameters = [value for value in inputs if isinstance(value, torch.nn.Parameter)]
    return allowance(main_device(inputs), parameters, optimizer_has_stepped=False).budget()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return _free_on_cuda(device)
    if device.type == "cpu" and (rooms := list(_rooms_on_host())):
        return min(rooms) + _free_in_heap()
    raise RuntimeError(
        f'budget="auto" cannot read the free memory of {device.type!r} on {sys.platform}: it knows CUDA '
        'devices, and CPUs under Linux. Give a size, such as budget="6GiB".'
    )


def _bytes(values: Iterable[Tensor], device: torch.device) -> int:
    return sum(
        part.nbytes for tensor in values for part in tensors.plain_parts(tensor) if part.device == device
    )


def _free_on_cuda(device: torch.device) -> int:
    """What the driver has left, and what torch's allocator has cached and can hand out in any size."""
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # It shares the host's memory, and its driver counts the page cache as in use.
        free = min(_rooms_on_host(), default=free)
    stats = torch.cuda.memory_stats(device)
    # The gaps between live blocks cannot be given back or joined. cudaMallocAsync reports none.
    reserved, gaps, active = (
        stats.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "inactive_split", "active")
    )
    share = int(total * min(torch.cuda.get_per_process_memory_fraction(device), 1.0))
    return min(free + reserved, share) - gaps - active


def _rooms_on_host() -> Iterator[int]:
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine.
    if (available := _field(_read("proc/meminfo"), "MemAvailable:")) is not None:
        yield available * 1024 // sharers
    yield from (room // sharers for room in _rooms_in_cgroups())
    limits, status = _read("proc/self/limits"), _read("proc/self/status")
    for name, usage in (("Max address space", "VmSize:"), ("Max data size", "VmData:")):
        if (limit := _field(limits, name)) is not None:
            yield limit - 1024 * (_field(status, usage) or 0)


def _rooms_in_cgroups() -> Iterator[int]:
    """Every ancestor's limit binds too. In a container, only the top of the path may be mounted."""
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for kind in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit_files, usage_file, droppable = _CGROUP_FILES[kind]
            own = Path(path.lstrip("/"))
            for folder in (Path(mount, part) for part in (own, *own.parents)):
                limits = [n for name in limit_files if (n := _field(_read(folder / name), "")) is not None]
                if limits and (usage := _field(_read(folder / usage_file), "")) is not None:
                    yield min(limits) - usage + (_field(_read(folder / "memory.stat"), droppable) or 0)


def _read(path: str | Path) -> str:
    try:
        return (ROOT / path).read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    """None if it is missing, or "max" or "unlimited"."""
    match = re.search(rf"^{name}\s*(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


class _HeapInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def _free_in_heap() -> int:
    """glibc keeps the last step's activations for reuse, and the kernel counts them as in use."""
    read = _mallinfo()
    return int(read().free) if read else 0


@cache
def _mallinfo() -> Any:
    read = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if read is not None:
        read.restype = _HeapInfo
    return read
