"""A plan before it is compiled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..lift import Lifted
from ..planner import Planner, Schedule, Timeline
from ..tiling import Candidate
from .limits import Cost


@dataclass(frozen=True)
class Style:
    """What a plan's time at other sizes can be told from."""

    recipe: Any = None
    overhead: float = 1.0
    """Its time, over that of the same tiles with nothing repeated."""


@dataclass(frozen=True, eq=False)
class Pick:
    """A joint graph, as it was traced or as `candidate` rewrote it, and a schedule for it."""

    lifted: Lifted
    planner: Planner
    schedule: Schedule
    candidate: Candidate | None = None

    @cached_property
    def timeline(self) -> Timeline:
        return self.planner.simulator.simulate(self.schedule.order)

    @cached_property
    def cost(self) -> Cost:
        peak, forward = self.timeline.schedule.peak, self.timeline.heights[: self.timeline.boundary]
        return Cost(peak, self.timeline.schedule.held, self.schedule.seconds, peak - int(forward.max()))

    @property
    def tiled(self) -> tuple[str, ...]:
        return self.candidate.regions if self.candidate else ()

    @property
    def conditions(self) -> tuple[torch.SymBool, ...]:
        """What its tiles ask of dynamic sizes."""
        return self.candidate.conditions if self.candidate else ()

    @property
    def style(self) -> Style:
        least = self.planner.fastest.seconds
        return Style(
            self.candidate and self.candidate.recipe, self.schedule.seconds / least if least else 1.0
        )

    def is_like(self, other: Pick) -> bool:
        """Two questions often lead to one schedule."""
        return self.lifted is other.lifted and self.schedule == other.schedule

    def holding(self, peak: int, held: int, effort: float = 1.0) -> Planner:
        """A planner that can meet `peak` only by holding no more than `held` between the passes."""
        problem = self.lifted.problem
        ops, boundary = list(problem.ops), problem.ops[problem.boundary]
        ballast = max(peak - held - problem.size_of(boundary.writes), 0)
        ops[problem.boundary] = replace(boundary, scratch=ballast)
        return Planner(replace(problem, ops=tuple(ops)), effort)

    def on(self, schedule: Schedule) -> Pick:
        """With a schedule that such a planner found, measured without the ballast."""
        return replace(self, schedule=self.planner.simulator.simulate(schedule.order).schedule)
