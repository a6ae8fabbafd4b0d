"""Which version of a joint graph to run, and on which schedule."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from .. import rewrite
from .._torch.rewrite_sizes import TileSizes, guardable_sizes
from .._torch.symbols import Sizes
from ..lift import Lifted, Tags, Target, lift
from ..planner import Planner, Schedule

GLANCE = 0.15
"""The effort spent on each version, before the best gets the full search."""
WORTH_IT = 0.02
"""A version with more tiles must be this much better: it takes longer to compile, and rounds differently."""
ROOMY = 2
"""With a budget of this many times what its largest op needs, smaller tiles would not help a version."""


@dataclass(frozen=True)
class Choice:
    lifted: Lifted
    planner: Planner
    schedule: Schedule
    tiled: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    conditions: tuple[torch.SymBool, ...] = ()

    @classmethod
    def as_written(cls, lifted: Lifted) -> Choice:
        """With no budget: one cut between the passes."""
        planner = Planner(lifted.problem)
        return cls(lifted, planner, planner.classic)

    def guard(self) -> None:
        """Makes Dynamo compile again for a size too short to fill the tiles."""
        for condition in self.conditions:
            bool(condition)


class _Version:
    """The graph as it was traced, or one rewrite of it."""

    def __init__(self, lifted: Lifted, effort: float, candidate: rewrite.Candidate | None = None) -> None:
        self.lifted, self.candidate = lifted, candidate
        self.planner = Planner(lifted.problem, effort)
        self.glance = Planner(lifted.problem, effort * GLANCE)


class Chooser:
    """Choices for one joint graph at one set of sizes. The same question gets the same answer."""

    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, tiling: bool
    ) -> None:
        self.joint, self.num_fwd_outputs, self.sizes, self.target = joint, num_fwd_outputs, sizes, target
        self.tiling = tiling
        self.lifted = lift(joint, num_fwd_outputs, sizes, target, Tags.HINTS)
        self._untiled = _Version(self.lifted, effort=1.0)
        self.planner = self._untiled.planner
        self._tiled: dict[int, _Version] = {}

    @cached_property
    def lowest(self) -> Choice:
        version = self._lowest_version
        found = [version.planner.lowest, *([version.glance.lowest] if self._candidates else [])]
        return self._choice(version, min(found, key=lambda schedule: schedule.peak))

    def within(self, budget: int) -> Choice:
        """The fastest choice within the budget, or `lowest` if there is none."""
        if self.planner.fastest.peak <= budget or not self._candidates:
            found = self.planner.within(budget)
            return self._choice(self._untiled, found) if found.peak <= budget else self.lowest
        if best := self._best_at_a_glance(budget):
            version, glanced = best
            found = version.planner.attempt(budget)
            is_better = found.peak <= budget and found.seconds <= glanced.seconds
            return self._choice(version, found if is_better else glanced)
        if self.lowest.schedule.peak >= budget:
            return self.lowest
        found = self._lowest_version.planner.within(budget)
        return self._choice(self._lowest_version, found) if found.peak <= budget else self.lowest

    @cached_property
    def _candidates(self) -> list[rewrite.Candidate]:
        if not self.tiling:
            return []
        return rewrite.candidates(
            self.joint, self.num_fwd_outputs, self.sizes, guardable_sizes(self.joint.graph)
        )

    def _version(self, index: int) -> _Version:
        if index not in self._tiled:
            candidate, sizes = self._candidates[index], TileSizes(self.sizes, self.joint.graph)
            lifted = lift(candidate.build(), self.num_fwd_outputs, sizes, self.target, Tags.HINTS)
            # As many steps of search as the untiled graph gets, however many ops the tiles add.
            effort = min(1.0, len(self.lifted.problem.ops) / len(lifted.problem.ops))
            self._tiled[index] = _Version(lifted, effort, candidate)
        return self._tiled[index]

    def _best_at_a_glance(self, budget: int) -> tuple[_Version, Schedule] | None:
        """Goes from mild to aggressive, and builds no candidate that could hardly be faster."""
        best, version = None, self._untiled
        waiting = list(range(len(self._candidates)))
        while True:
            found = version.glance.attempt(budget) if version.glance.bound <= budget else None
            if found and found.peak <= budget:
                if best is None or found.seconds < (1 - WORTH_IT) * best[1].seconds:
                    best = version, found
                if found is version.glance.fastest or self._is_near_fastest(best[1]):
                    return best
                if budget >= ROOMY * version.glance.bound:
                    waiting = self._other_than_finer(version, waiting)
            if not waiting:
                return best
            version = self._version(waiting.pop(0))

    def _is_near_fastest(self, schedule: Schedule) -> bool:
        return (1 - WORTH_IT) * schedule.seconds <= self.planner.fastest.seconds

    def _other_than_finer(self, version: _Version, waiting: list[int]) -> list[int]:
        """Those that tile the whole step further. Failing that, the mildest may still spare a loss."""
        step_tiles = version.candidate.step_tiles if version.candidate else 1
        further = [index for index in waiting if self._candidates[index].step_tiles > step_tiles]
        return further or ([] if version.candidate else waiting[:1])

    @cached_property
    def _lowest_version(self) -> _Version:
        """Of the finest that tiles blocks, the finest that tiles the step, and the untiled graph."""
        finest = {candidate.step_tiles > 1: index for index, candidate in enumerate(self._candidates)}
        if not finest:
            return self._untiled
        best = min(map(self._version, finest.values()), key=lambda version: version.glance.lowest.peak)
        to_beat, untiled = best.glance.lowest.peak / (1 - WORTH_IT), self._untiled.glance
        return self._untiled if untiled.bound <= to_beat and untiled.lowest.peak <= to_beat else best

    def _choice(self, version: _Version, schedule: Schedule) -> Choice:
        notes = rewrite.notes(self.joint, self.num_fwd_outputs, self.sizes) if self.tiling else ()
        tiled = version.candidate.regions if version.candidate else ()
        conditions = version.candidate.conditions if version.candidate else ()
        return Choice(version.lifted, version.planner, schedule, tiled, notes, conditions)
