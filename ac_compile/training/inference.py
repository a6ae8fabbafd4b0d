"""A graph with no backward, such as a frozen model's. It has no plan, so its memory is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..eager import generators, tensors
from ..eager.invocation import find
from ..joint import rounded
from ._torch.kept import Kept, example_of
from .footprint import forward_peak, growth_of
from .outputs import traced_bytes
from .survey import Survey

RUNGS = 8
"""Sizes at which it is measured, for each doubling. In between, the figure is scaled."""


class InferenceGraph:
    def __init__(self, kept: Kept, compiled: Callable[..., Any], is_fused: bool) -> None:
        """Inductor's allocations cannot be watched, so there the figure is that of running op by op."""
        self.kept, self.compiled, self._is_fused = kept, compiled, is_fused
        values = (example_of(node) for node in kept.module.graph.nodes if node.op != "placeholder")
        self.traced_bytes = sum(map(traced_bytes, find(Tensor, values)))
        """Of all that it makes."""
        self._measured: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def run(self, survey: Survey, args: Sequence[Any]) -> Any:
        sizes = [size for size in self.kept.values(args).values() if size > 0]
        if (key := tuple(rounded(size, RUNGS) for size in sizes)) in self._measured:
            results, (then, peak) = self.compiled(*args), self._measured[key]
            ratios = [max(size / old, 1) for size, old in set(zip(sizes, then, strict=True))]
            peak = math.ceil(peak * growth_of(ratios))
        else:
            results, peak = self._measure(Survey(survey.device), args)
            self._measured[key] = sizes, peak
        survey.opaque(find(Tensor, args), results, peak)
        return results

    def _measure(self, survey: Survey, args: Sequence[Any]) -> tuple[Any, int]:
        states, versions = generators.states_for(args) if self._is_fused else [], _versions_of(args)
        results = survey.watcher.watching(
            self.kept.module.forward if self._is_fused else self.compiled, *args
        )
        peak = max(forward_peak(event, survey.device) for event in survey.events)
        # The generators' states, and those that they are compared with.
        peak += 2 * sum(survey.bytes_of(state) for _, state in states)
        # Inductor draws in its own way, so the compiled graph has the last word where it can run again.
        if generators.have_moved(states) and _versions_of(args) == versions:
            del results
            generators.restore(states)
            results = self.compiled(*args)
        return results, peak


def _versions_of(args: Sequence[Any]) -> list[int]:
    return [tensors.version(arg) for arg in args if isinstance(arg, Tensor)]
