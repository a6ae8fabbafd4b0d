"""Which version of a joint graph to run, and on which schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

from .. import tiling as rewrite
from ..joint._torch.symbols import Sizes
from ..lift import Lifted, Tags, Target, lift
from ..planner import Planner, Schedule
from ..tiling.bounds import TileSizes, guardable_sizes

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
    is_rewritten: bool = False

    @classmethod
    def as_written(cls, lifted: Lifted) -> Choice:
        """With no budget: one cut between the passes."""
        planner = Planner(lifted.problem)
        return cls(lifted, planner, planner.classic)

    def on(self, schedule: Schedule) -> Choice:
        """With a schedule that was found for a variant of its problem."""
        return replace(self, schedule=self.planner.kernel.simulate(schedule.order).schedule)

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

    def seconds_in_parts(self, parts: int, budget: int) -> float | None:
        """A forecast for the step run on this many parts of the batch, each with the budget to itself."""
        problem, profile = self.lifted.problem, self.lifted.ruler.profile
        gradients = problem.size_of(problem.ops[-1].reads)
        room = parts * (budget - gradients)
        if room < self.glance.bound or (found := self.glance.attempt(room)).peak > room:
            return None
        adding_up = 2 * gradients / profile.bandwidth
        return found.seconds + (parts - 1) * (len(found.order) * profile.launch + adding_up)


class _Race:
    """The best of the versions glanced at so far. They enter from the mildest on."""

    def __init__(self, budget: int, ideal_seconds: float) -> None:
        self.budget, self.ideal_seconds = budget, ideal_seconds
        self.best: tuple[_Version, Schedule] | None = None
        self.is_won = False

    def enter(self, version: _Version) -> None:
        if version.glance.bound > self.budget:
            return
        found = version.glance.attempt(self.budget)
        if found.peak > self.budget:
            return
        if self.could_lose_to(found.seconds):
            self.best = version, found
        repeats_nothing = version.candidate is not None and found is version.glance.fastest
        self.is_won = repeats_nothing or not self.could_lose_to(self.ideal_seconds)

    def could_lose_to(self, seconds: float) -> bool:
        return self.best is None or seconds < (1 - WORTH_IT) * self.best[1].seconds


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
        fastest = self.planner.fastest
        is_ideal = fastest.peak <= budget and self.lifted.paging_seconds <= WORTH_IT * fastest.seconds
        if is_ideal or not self._candidates:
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
            self.joint, self.num_fwd_outputs, self.sizes, guardable_sizes(self.joint.graph), self.target.fused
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
        """Building a candidate takes longer than searching it, so none is built that could hardly win."""
        race = _Race(budget, self.planner.fastest.seconds - self.lifted.paging_seconds)
        blocks = [index for index, candidate in enumerate(self._candidates) if candidate.step_tiles == 1]
        steps = [index for index, candidate in enumerate(self._candidates) if candidate.step_tiles > 1]
        race.enter(version := self._untiled)
        # Tiling the step tiles its blocks too.
        for index in blocks[: 1 if steps else None]:
            if race.is_won or (race.best and version.candidate and budget >= ROOMY * version.glance.bound):
                break
            race.enter(version := self._version(index))
        for index in [] if race.is_won else self._promising(steps, version, race):
            if not race.is_won:
                race.enter(self._version(index))
        for index in (*steps, *blocks):
            if race.best is None:
                race.enter(self._version(index))
        return race.best

    def _promising(self, steps: list[int], whole: _Version, race: _Race) -> list[int]:
        """The fewest tiles of the step that are forecast to be nearly best. With no forecast, all."""
        forecasts = {i: whole.seconds_in_parts(self._candidates[i].step_tiles, race.budget) for i in steps}
        known = {index: seconds for index, seconds in forecasts.items() if seconds is not None}
        if not known:
            return steps
        least = min(known.values())
        near = [index for index, seconds in known.items() if (1 - WORTH_IT) * seconds <= least]
        # Packed masks and tiled blocks are not in the forecast, so any gain at all is worth a look.
        return near[:1] if race.best is None or least < race.best[1].seconds else []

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
        return Choice(
            version.lifted, version.planner, schedule, tiled, notes, conditions, bool(version.candidate)
        )
