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
NEARLY_FREE = 0.05
"""Of a step's time. Recomputing to save half of the memory takes about this much."""
PACKING_PASSES = 10
"""Reads and writes of a mask's bytes, to pack it and to unpack it in each pass."""


class _Entrant:
    """The graph as it was traced, or one rewrite of it."""

    def __init__(self, lifted: Lifted, effort: float, candidate: tiling.Candidate | None = None) -> None:
        self.lifted, self.candidate = lifted, candidate
        self.planner = Planner(lifted.problem, effort)
        self.glance = Planner(lifted.problem, effort * GLANCE)

    def pick(self, schedule: Schedule) -> Pick:
        return Pick(self.lifted, self.planner, schedule, self.candidate)

    @cached_property
    def _gradients(self) -> int:
        return self.lifted.problem.size_of(self.lifted.problem.ops[-1].reads)

    def room_in_parts(self, candidate: tiling.Candidate, limit: int) -> int:
        """The peak of this graph that a part of the batch scales down to the limit."""
        return candidate.step_tiles * (limit - self._gradients - candidate.shared_bytes)

    def price_of_parts(self, candidate: tiling.Candidate) -> float:
        """The seconds that running on parts of the batch adds: launches, adding up, and packing."""
        profile = self.lifted.ruler.profile
        each = len(self.lifted.problem.ops) * profile.launch + 2 * self._gradients / profile.bandwidth
        return (candidate.step_tiles - 1) * each + PACKING_PASSES * candidate.packed_bytes / profile.bandwidth

    def seconds_in_parts(self, candidate: tiling.Candidate, limit: int) -> float | None:
        """A forecast, which is far quicker than building the candidate."""
        room = self.room_in_parts(candidate, limit)
        if room < self.glance.bound or (found := self.glance.attempt(room)).peak > room:
            return None
        return found.seconds + self.price_of_parts(candidate)


class _Race:
    """The best of the entrants glanced at so far. They enter from the mildest on."""

    def __init__(self, limit: int, ideal_seconds: float) -> None:
        self.limit, self.ideal_seconds = limit, ideal_seconds
        self.best: tuple[_Entrant, Schedule] | None = None
        self.is_won = False
        self._entered: set[_Entrant] = set()

    def enter(self, entrant: _Entrant) -> None:
        if entrant in self._entered or entrant.glance.bound > self.limit:
            return
        self._entered.add(entrant)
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
        if not race.is_won and (index := self._nearly_free_loop(steps, race)) is not None:
            race.enter(self._entrant(index))
        # Tiling the step tiles its blocks too.
        for index in blocks[: 1 if steps else None]:
            if race.is_won or (race.best and entrant.candidate and limit >= ROOMY * entrant.glance.bound):
                break
            race.enter(entrant := self._entrant(index))
        for index in [] if race.is_won else self._promising(steps, entrant, race):
            if not race.is_won:
                race.enter(self._entrant(index))
        for index in (*reversed(steps), *blocks):
            if race.best is None:
                race.enter(self._entrant(index))
        return race.best

    def _nearly_free_loop(self, steps: list[int], race: _Race) -> int | None:
        """The cheapest loop that should fit with nothing repeated, if no other rewrite could be much faster."""
        whole, needed = self._untiled, self._untiled.glance.fastest.peak
        loops = {index: each for index in steps if (each := self._candidates[index]).rolls}
        prices = {
            index: whole.price_of_parts(each)
            for index, each in loops.items()
            if whole.room_in_parts(each, race.limit) >= needed
        }
        index = min(prices, key=prices.__getitem__, default=None)
        return index if index is not None and prices[index] <= NEARLY_FREE * race.ideal_seconds else None

    def _promising(self, steps: list[int], whole: _Entrant, race: _Race) -> list[int]:
        """The fewest tiles of the step that are forecast to be nearly best. With no forecast, the finest."""
        forecasts = {i: whole.seconds_in_parts(self._candidates[i], race.limit) for i in steps}
        known = {index: seconds for index, seconds in forecasts.items() if seconds is not None}
        if not known:
            return steps[-2:]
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
