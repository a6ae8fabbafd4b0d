"""Which of a joint graph's tilings meets a limit on the peak fastest.

Building a candidate takes longer than searching it. So they are built from the mildest on, each gets a brief
search, and the contest stops once none that is left could win. Only the winner gets the full search.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

from torch import fx

from .. import tiling
from ..joint import Sizes, Tags, nodes
from ..lift import Lifted, Target, lift
from ..planner import Planner, Schedule
from ..tiling import Candidate
from .pick import Pick, Style

GLANCE = 0.15
"""Of a full search's effort. Five candidates then take less than one search."""
WORTH_TILING = 0.02
"""More tiles must be this much better: they take longer to compile, and round differently."""
ROOMY = 2
"""With a limit of this many times what its largest op needs, smaller tiles would not help a candidate."""
NEARLY_FREE = 0.05
"""Of a step's time. Recomputing to save half of the memory takes about this much."""
EASILY_SHED = 0.1
"""Of a peak. Repeating a few elementwise ops to save this much is quicker than twice the turns."""
FEW_LOOPS = 4
"""With no more numbers of turns than this to choose from, the finest is not much slower."""
PACKING_PASSES = 10
"""Reads and writes of a mask's bytes, to pack it and to unpack it in each pass."""

Forecast = tuple[Candidate, float]
"""A tiling of the step, and the seconds that it should take."""


class _Entrant:
    """The graph as it was traced, or one rewrite of it."""

    def __init__(self, lifted: Lifted, effort: float, candidate: Candidate | None = None) -> None:
        self.lifted, self.candidate = lifted, candidate
        self.planner = Planner(lifted.problem, effort)
        self.glance = Planner(lifted.problem, effort * GLANCE)

    def pick(self, schedule: Schedule) -> Pick:
        return Pick(self.lifted, self.planner, schedule, self.candidate)

    @cached_property
    def _gradients(self) -> int:
        return self.lifted.problem.size_of(self.lifted.problem.ops[-1].reads)

    @cached_property
    def _weights(self) -> int:
        """Frozen ones too. Data is counted with them, and is small where tiling pays."""
        inputs = self.lifted.joint.graph.find_nodes(op="placeholder")
        return sum(self.lifted.ruler.copy(node) for node in inputs if nodes.is_tensor(node))

    def room_in_parts(self, candidate: Candidate, limit: int) -> int:
        """The peak of this graph that a part of the batch scales down to the limit."""
        return candidate.step_tiles * (limit - self._gradients - candidate.shared_bytes)

    def price_of_parts(self, candidate: Candidate) -> float:
        """The seconds that running on parts of the batch adds: launches, weights, sums and packing."""
        profile = self.lifted.ruler.profile
        moved = 2 * (profile.weight_passes * self._weights + self._gradients)
        each = len(self.lifted.problem.ops) * profile.launch + moved / profile.bandwidth
        return (candidate.step_tiles - 1) * each + PACKING_PASSES * candidate.packed_bytes / profile.bandwidth

    def forecasts(self, steps: list[Candidate], limit: int) -> list[Forecast]:
        """For those that should fit. It is far quicker than building them."""
        rooms = ((each, self.room_in_parts(each, limit)) for each in steps)
        return [
            (each, found.seconds + self.price_of_parts(each))
            for each, room in rooms
            if room >= self.glance.bound and (found := self.glance.attempt(room)).peak <= room
        ]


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

    def promising(self, forecasts: list[Forecast]) -> Candidate | None:
        """The fewest tiles that should be nearly best."""
        least = min((seconds for _, seconds in forecasts), default=math.inf)
        # Packed masks and tiled blocks are not in a forecast, so any gain at all is worth a look.
        if self.best and least >= self.best[1].seconds:
            return None
        return next((each for each, seconds in forecasts if (1 - WORTH_TILING) * seconds <= least), None)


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
        self._tiled: dict[object, _Entrant] = {}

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

    def seconds_of(self, style: Style) -> float:
        """A forecast for a plan that was made at other sizes."""
        is_tiled = style.recipe and self._candidates
        entrant = (
            self._entrant(replace(self._candidates[0], recipe=style.recipe)) if is_tiled else self._untiled
        )
        return style.overhead * entrant.glance.fastest.seconds

    @cached_property
    def _candidates(self) -> list[Candidate]:
        if not self.may_tile:
            return []
        return tiling.candidates(
            self.joint,
            self.num_fwd_outputs,
            self.sizes,
            tiling.guardable_sizes(self.joint.graph),
            self.target.fused,
        )

    def _entrant(self, candidate: Candidate) -> _Entrant:
        if candidate.recipe not in self._tiled:
            sizes = tiling.TileSizes(self.sizes, self.joint.graph)
            lifted = lift(candidate.build(), self.num_fwd_outputs, sizes, self.target, Tags.HINTS)
            # As many moves of search as the untiled graph gets, however many ops the tiles add.
            effort = min(1.0, len(self.lifted.problem.ops) / len(lifted.problem.ops))
            self._tiled[candidate.recipe] = _Entrant(lifted, effort, candidate)
        return self._tiled[candidate.recipe]

    def _best_at_a_glance(self, limit: int) -> tuple[_Entrant, Schedule] | None:
        """Building a candidate takes longer than searching it, so none is built that could hardly win."""
        race = _Race(limit, self.planner.fastest.seconds - self.lifted.paging_seconds)
        blocks = [candidate for candidate in self._candidates if candidate.step_tiles == 1]
        steps = [candidate for candidate in self._candidates if candidate.step_tiles > 1]
        race.enter(self._untiled)
        if not race.is_won:
            self._enter_plain_loops(race, steps)
        # Tiling the step tiles its blocks too.
        whole = self._untiled
        for candidate in blocks[: 1 if steps else None]:
            if race.is_won or (race.best and whole.candidate and limit >= ROOMY * whole.glance.bound):
                break
            race.enter(whole := self._entrant(candidate))
        forecasts = [] if race.is_won else whole.forecasts(steps, limit)
        for choice in [race.promising(forecasts)] if forecasts else steps[-2:]:
            if choice and not race.is_won:
                race.enter(self._entrant(choice))
        if race.best is None:
            self._enter_fewest_turns(race, steps)
        for candidate in (*reversed(steps), *blocks):
            if race.best is None:
                race.enter(self._entrant(candidate))
        self._coarsen(race)
        return race.best

    def _enter_fewest_turns(self, race: _Race, steps: list[Candidate]) -> None:
        """Forecasts miss where a loop's totals are much of the limit, and the finest loop is very slow."""

        def fits(loop: Candidate) -> bool:
            race.enter(entrant := self._entrant(loop.with_block_tiles(1)))
            return (
                entrant.glance.bound <= race.limit and entrant.glance.attempt(race.limit).peak <= race.limit
            )

        loops = [each for each in steps if each.rolls]
        if len(loops) > FEW_LOOPS and fits(loops[-1]):
            bisect_left(loops[:-1], True, key=fits)

    def _coarsen(self, race: _Race) -> None:
        """Halves the winner's tiles for as long as that pays. Each reads its block's weights again."""
        tried = None
        while race.best and race.best[0] is not tried and (candidate := race.best[0].candidate):
            tried, fewer = race.best[0], candidate.block_tiles // 2
            is_dear = tried.glance.fastest.seconds > (1 + NEARLY_FREE) * race.ideal_seconds
            if is_dear and fewer * candidate.step_tiles > 1:
                race.enter(self._entrant(candidate.with_block_tiles(fewer)))

    def _enter_plain_loops(self, race: _Race, steps: list[Candidate]) -> None:
        """With no tiled blocks. First the cheapest that should fit with next to nothing repeated."""
        whole, needed = self._untiled, (1 - EASILY_SHED) * self._untiled.glance.fastest.peak
        loops = [each for each in steps if each.rolls]
        roomy = (each for each in loops if whole.room_in_parts(each, race.limit) >= needed)
        if not (loop := min(roomy, key=whole.price_of_parts, default=None)):
            return
        race.enter(self._entrant(loop.with_block_tiles(1)))
        race.is_won = bool(race.best and race.best[1].seconds <= (1 + NEARLY_FREE) * race.ideal_seconds)
        # Where the weights are large, fewer turns that repeat a little are faster.
        fewer = [each for each in loops if each.step_tiles < loop.step_tiles]
        if not race.is_won and (choice := race.promising(whole.forecasts(fewer, race.limit))):
            race.enter(self._entrant(choice.with_block_tiles(1)))

    @cached_property
    def _lowest_entrant(self) -> _Entrant:
        """Of the finest that tiles blocks, the finest that tiles the step, and the untiled graph."""
        finest = {candidate.step_tiles > 1: candidate for candidate in self._candidates}
        if not finest:
            return self._untiled
        best = min(map(self._entrant, finest.values()), key=lambda entrant: entrant.glance.lowest.peak)
        to_beat, untiled = best.glance.lowest.peak / (1 - WORTH_TILING), self._untiled.glance
        return self._untiled if untiled.bound <= to_beat and untiled.lowest.peak <= to_beat else best
