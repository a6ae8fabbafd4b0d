"""A graph with no backward, such as a frozen model's. It has no plan, so its memory is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..eager import generators
from ..eager.invocation import find
from ..joint import rounded
from ._torch.kept import Kept
from .footprint import forward_peak, growth_of
from .spared import versions_of
from .survey import Survey

RUNGS = 8
"""Sizes at which it is measured, for each doubling. In between, the figure is scaled."""


class InferenceGraph:
    def __init__(self, kept: Kept, compiled: Callable[..., Any], is_fused: bool) -> None:
        """Inductor's allocations cannot be watched, so there the figure is that of running op by op."""
        self.kept, self.compiled, self._is_fused = kept, compiled, is_fused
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
        states, versions = generators.states_for(args) if self._is_fused else [], versions_of(args)
        results = survey.watcher.watching(
            self.kept.module.forward if self._is_fused else self.compiled, *args
        )
        peak = max(forward_peak(event, survey.device) for event in survey.events)
        # The generators' states, and those that they are compared with.
        peak += 2 * sum(survey.bytes_of(state) for _, state in states)
        # Inductor draws in its own way, so the compiled graph has the last word where it can run again.
        if generators.have_moved(states) and versions_of(args) == versions:
            del results
            generators.restore(states)
            results = self.compiled(*args)
        return results, peak
