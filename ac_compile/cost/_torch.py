"""Watching the allocator."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

T = TypeVar("T")


def in_clean_thread(function: Callable[[], T]) -> T:
    """Runs without the caller's fake mode, autocast, dispatch modes and profiler: all are per thread."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(function).result()


def owns_its_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor._base is None and tensor.is_contiguous()


def allocations(function: Callable[[], object]) -> dict[str, list[int]]:
    """By device type, the bytes of each allocation (positive) and release while `function` runs.

    The legacy profiler is per thread and quiet, so it can run while another thread's profiler does.
    """
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)
    return {"cpu": [e.cpu_memory_usage() for e in events], "cuda": [e.cuda_memory_usage() for e in events]}
