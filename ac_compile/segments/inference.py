"""A graph with no backward, such as a frozen model's. It has no plan, so its memory is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..eager.invocation import find
from ..rounding import rounded
from ..step import growth_of
from ..watch import Recording, forward_peak
from ._torch.kept import Kept, example_of
from .outputs import traced_bytes

RUNGS = 8
"""Sizes at which it is measured, for each doubling. In between, the figure is scaled."""


class InferenceGraph:
    def __init__(self, kept: Kept, is_fused: bool) -> None:
        """Inductor's allocations cannot be watched, so there the figure is that of running op by op."""
        self.kept, self._is_fused = kept, is_fused
        values = (example_of(node) for node in kept.module.graph.nodes if node.op != "placeholder")
        self.traced_bytes = sum(map(traced_bytes, find(Tensor, values)))
        """Of all that it makes."""
        self._measured: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def run(self, compiled: Callable[..., Any], recording: Recording, args: Sequence[Any]) -> Any:
        sizes = [size for size in self.kept.values(args).values() if size > 0]
        if (key := tuple(rounded(size, RUNGS) for size in sizes)) in self._measured:
            results, (then, peak) = compiled(*args), self._measured[key]
            ratios = [max(size / old, 1) for size, old in set(zip(sizes, then, strict=True))]
            peak = math.ceil(peak * growth_of(ratios))
        else:
            results, peak = self._measure(compiled, Recording(recording.device), args)
            self._measured[key] = sizes, peak
        recording.opaque(find(Tensor, args), results, peak)
        return results

    def _measure(
        self, compiled: Callable[..., Any], recording: Recording, args: Sequence[Any]
    ) -> tuple[Any, int]:
        """Such a graph is compiled to draw as eager does, so either way gives the same random numbers."""
        results = recording.watcher.watching(self.kept.module.forward if self._is_fused else compiled, *args)
        return results, max(forward_peak(event, recording.device) for event in recording.events)
