"""Tunes Triton's kernels with no memory of its own on the GPU.

A kernel is tuned when it first runs, which may be at the step's peak. Inductor would clone what it writes,
and flush the L2 cache through a buffer of that size. Untuned, a Llama's step is 4% slower on an H100.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._prims_common import compute_required_storage_length

RUNS = 8
LAUNCH_CYCLES = 500_000
"""The GPU idles for these before each run, so that Python's time to launch the kernel is not timed."""
OURS = "tuned_in_place"
"""In a kernel's source, so that it is never the same object as one that stock Inductor has loaded."""
LAST_LINES = f"from {__name__} import adopt_kernels\nadopt_kernels(globals())"


class InPlaceAutotuner(CachingAutotuner):
    def bench(self, launcher: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
        """In milliseconds. What the kernel writes is put back from the host after each run."""
        named = dict(zip(self.fn.arg_names, args, strict=False)) | kwargs
        written = [_spanned(value) for name, value in named.items() if name in self.mutated_arg_names]
        originals = [each.to("cpu", non_blocking=True) for each in written]
        stream, runs = torch.cuda.current_stream(), []
        for _ in range(RUNS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self.reset_to_zero_args(*args, **kwargs)
            torch.cuda._sleep(LAUNCH_CYCLES)
            start.record()
            try:
                launcher(*args, **kwargs, stream=stream.cuda_stream)
            except RuntimeError as error:
                if "invalid configuration" not in str(error):
                    raise
                return math.inf
            end.record()
            runs.append((start, end))
            for target, original in zip(written, originals, strict=True):
                target.copy_(original, non_blocking=True)
        stream.synchronize()
        return min(start.elapsed_time(end) for start, end in runs)


def _spanned(tensor: Tensor) -> Tensor:
    """Through `data`, as autograd may have saved it, and would take the copy for a change."""
    length = compute_required_storage_length(tensor.shape, tensor.stride(), 0)
    return tensor.data.as_strided((length,), (1,))


def adopt_kernels(namespace: dict[str, Any]) -> None:
    """Each generated module calls it as it is loaded, from the cache too."""
    for kernel in namespace.values():
        is_ours = type(kernel) is CachingAutotuner and OURS in kernel.inductor_meta
        if is_ours and kernel.device_props.type == "cuda" and not kernel.custom_kernel:
            kernel.__class__ = InPlaceAutotuner


@contextmanager
def tuning_in_place() -> Iterator[None]:
    """For the code that is generated meanwhile."""
    usual_settings = TritonKernel.inductor_meta_common
    usual_ending = PythonWrapperCodegen.add_benchmark_harness

    def settings(*_: object) -> dict[str, Any]:
        # A user's own kernel is left to Inductor, which with this puts its clones on the host at a new peak.
        return usual_settings() | {OURS: True, "optimize_mem": True}

    def ending(code: Any, source: Any) -> None:
        if "cuda" in V.graph.device_types:
            source.splice(LAST_LINES)
        usual_ending(code, source)

    with (
        patch.object(TritonKernel, "inductor_meta_common", staticmethod(settings)),
        patch.object(PythonWrapperCodegen, "add_benchmark_harness", ending),
    ):
        yield
