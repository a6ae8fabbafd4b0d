"""Which of a joint graph's tilings meets a limit on the peak fastest.

Building a candidate takes longer than searching it. So they are built from the mildest on, each gets a brief
search, and the contest stops once none that is left could win. Only the winner gets the full search.
"""

from __future__ import annotations

from functools import cached_property

from torch import fx

from .. import tiling
from ..joint import Sizes, Tags
from ..lift import Lifted, Target, lift
from ..planner import Planner, Schedule
from .pick import Pick

GLANCE = 0.15
"""Of a full search's effort. Five candidates then take less than one search."""
WORTH_TILING = 0.02
"""More tiles must be this much better: they take longer to compile, and round differently."""
ROOMY = 2
"""With a limit of this many times what its largest op needs, smaller tiles would not help a candidate."""


class _Entrant:
    """The graph as it was traced, or one rewrite of it."""

    def __init__(self, lifted: Lifted, effort: float, candidate: tiling.Candidate | None = None) -> None:
        self.lifted, self.candidate = lifted, candidate
        self.planner = Planner(lifted.problem, effort)
        self.glance = Planner(lifted.problem, effort * GLANCE)

    def pick(self, schedule: Schedule) -> Pick:
        return Pick(self.lifted, self.planner, schedule, self.candidate)

    def seconds_in_parts(self, parts: int, limit: int) -> float | None:
        """A forecast for the step run on this many parts of the batch, each with the limit to itself."""
        problem, profile = self.lifted.problem, self.lifted.ruler.profile
        gradients = problem.size_of(problem.ops[-1].reads)
        room = parts * (limit - gradients)
        if room < self.glance.bound or (found := self.glance.attempt(room)).peak > room:
            return None
        adding_up = 2 * gradients / profile.bandwidth
        return found.seconds + (parts - 1) * (len(found.order) * profile.launch + adding_up)


class _Race:
    """The best of the entrants glanced at so far. They enter from the mildest on."""

    def __init__(self, limit: int, ideal_seconds: float) -> None:
        self.limit, self.ideal_seconds = limit, ideal_seconds
        self.best: tuple[_Entrant, Schedule] | None = None
        self.is_won = False

    def enter(self, entrant: _Entrant) -> None:
        if entrant.glance.bound > self.limit:
            return
        found = entrant.glance.attempt(self.limit)
        if found.peak > self.limit:
            return
        if self.could_lose_to(found.seconds):
            self.best = entrant, found
        repeats_nothing = entrant.candidate is not None and found is entrant.glance.fastest
        self.is_won = repeats_nothing or not self.could_lose_to(self.ideal_seconds)

    def could_lose_to(self, seconds: float) -> bool:
        return self.best is None or seconds < (1 - WORTH_TILING) * self.best[1].seconds


class Contest:
    """For one joint graph at one range of sizes."""

    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, may_tile: bool
    ) -> None:
        self.joint, self.num_fwd_outputs, self.sizes, self.target = joint, num_fwd_outputs, sizes, target
        self.may_tile = may_tile
        self.lifted = lift(joint, num_fwd_outputs, sizes, target, Tags.HINTS)
        self._untiled = _Entrant(self.lifted, effort=1.0)
        self.planner = self._untiled.planner
        self._tiled: dict[int, _Entrant] = {}

    @cached_property
    def lowest(self) -> Pick:
        entrant = self._lowest_entrant
        found = [entrant.planner.lowest, *([entrant.glance.lowest] if self._candidates else [])]
        return entrant.pick(min(found, key=lambda schedule: schedule.peak))

    def within(self, limit: int) -> Pick:
        """The fastest pick within the limit, or `lowest` if there is none."""
        fastest = self.planner.fastest
        is_ideal = fastest.peak <= limit and self.lifted.paging_seconds <= WORTH_TILING * fastest.seconds
        if is_ideal or not self._candidates:
            found = self.planner.within(limit)
            return self._untiled.pick(found) if found.peak <= limit else self.lowest
        if best := self._best_at_a_glance(limit):
            entrant, glanced = best
            found = entrant.planner.attempt(limit)
            is_better = found.peak <= limit and found.seconds <= glanced.seconds
            return entrant.pick(found if is_better else glanced)
        if self.lowest.schedule.peak >= limit:
            return self.lowest
        found = self._lowest_entrant.planner.within(limit)
        return self._lowest_entrant.pick(found) if found.peak <= limit else self.lowest

    @cached_property
    def _candidates(self) -> list[tiling.Candidate]:
        if not self.may_tile:
            return []
        return tiling.candidates(
            self.joint,
            self.num_fwd_outputs,
            self.sizes,
            tiling.guardable_sizes(self.joint.graph),
            self.target.fused,
        )

    def _entrant(self, index: int) -> _Entrant:
        if index not in self._tiled:
            candidate, sizes = self._candidates[index], tiling.TileSizes(self.sizes, self.joint.graph)
            lifted = lift(candidate.build(), self.num_fwd_outputs, sizes, self.target, Tags.HINTS)
            # As many moves of search as the untiled graph gets, however many ops the tiles add.
            effort = min(1.0, len(self.lifted.problem.ops) / len(lifted.problem.ops))
            self._tiled[index] = _Entrant(lifted, effort, candidate)
        return self._tiled[index]

    def _best_at_a_glance(self, limit: int) -> tuple[_Entrant, Schedule] | None:
        """Building a candidate takes longer than searching it, so none is built that could hardly win."""
        race = _Race(limit, self.planner.fastest.seconds - self.lifted.paging_seconds)
        blocks = [index for index, candidate in enumerate(self._candidates) if candidate.step_tiles == 1]
        steps = [index for index, candidate in enumerate(self._candidates) if candidate.step_tiles > 1]
        race.enter(entrant := self._untiled)
        # Tiling the step tiles its blocks too.
        for index in blocks[: 1 if steps else None]:
            if race.is_won or (race.best and entrant.candidate and limit >= ROOMY * entrant.glance.bound):
                break
            race.enter(entrant := self._entrant(index))
        for index in [] if race.is_won else self._promising(steps, entrant, race):
            if not race.is_won:
                race.enter(self._entrant(index))
        for index in (*steps, *blocks):
            if race.best is None:
                race.enter(self._entrant(index))
        return race.best

    def _promising(self, steps: list[int], whole: _Entrant, race: _Race) -> list[int]:
        """The fewest tiles of the step that are forecast to be nearly best. With no forecast, all."""
        forecasts = {i: whole.seconds_in_parts(self._candidates[i].step_tiles, race.limit) for i in steps}
        known = {index: seconds for index, seconds in forecasts.items() if seconds is not None}
        if not known:
            return steps
        least = min(known.values())
        near = [index for index, seconds in known.items() if (1 - WORTH_TILING) * seconds <= least]
        # Packed masks and tiled blocks are not in the forecast, so any gain at all is worth a look.
        return near[:1] if race.best is None or least < race.best[1].seconds else []

    @cached_property
    def _lowest_entrant(self) -> _Entrant:
        """Of the finest that tiles blocks, the finest that tiles the step, and the untiled graph."""
        finest = {candidate.step_tiles > 1: index for index, candidate in enumerate(self._candidates)}
        if not finest:
            return self._untiled
        best = min(map(self._entrant, finest.values()), key=lambda entrant: entrant.glance.lowest.peak)
        to_beat, untiled = best.glance.lowest.peak / (1 - WORTH_TILING), self._untiled.glance
        return self._untiled if untiled.bound <= to_beat and untiled.lowest.peak <= to_beat else best
