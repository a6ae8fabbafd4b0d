"""The planner's front door: cuts for the coarse shape of a schedule, annealing for the rest."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from .cuts import cut_at_any_price, cut_at_peaks, cut_between_passes
from .edits import with_repeats
from .problem import Kind, Problem, Schedule
from .simulator import Simulator

# Effort is counted in moves, never in seconds, so that every machine finds the same plan.
MOVES_PER_OP = 300
MOST_MOVES = 1_500_000
# Moves are quick on a small problem, so it gets enough of them to reach its optimum.
MOVES_PER_PAIR = 100
MOST_SMALL_MOVES = 250_000
# A descent gets stuck by chance. Short ones, each from the best so far, end lower than one long one does.
FEWEST_DESCENTS, MOST_DESCENTS = 4, 8
WORTH_DESCENDING = 0.01
"""Of the peak. After a descent that gains less, there is no other."""
NEAR = 1.05
"""Holding less may raise the peak by this much. Beyond it the search may be stuck, and starts afresh."""


class Planner:
    """Schedules for one problem. `effort` scales the search, for a quick look at many problems."""

    def __init__(self, problem: Problem, effort: float = 1.0) -> None:
        self.problem, self._effort = problem, effort
        self.simulator = Simulator(problem)
        count = len(problem.ops)
        moves = max(MOVES_PER_OP * count, min(MOVES_PER_PAIR * count**2, MOST_SMALL_MOVES))
        self.moves = int(effort * min(moves, MOST_MOVES))

    @cached_property
    def plain(self) -> Schedule:
        """Repeats only what may not be saved."""
        order = with_repeats(self.problem, range(len(self.problem.ops)), 0, set())
        return self.simulator.simulate(order).schedule

    @cached_property
    def classic(self) -> Schedule:
        """Also repeats cheap ops where that saves fewer bytes for the backward."""
        return cut_between_passes(self.simulator)

    @cached_property
    def fastest(self) -> Schedule:
        if not self.problem.fuses:
            return self.plain
        # A fused repeat can take less time than writing its result and reading it back.
        start = min(self.plain, self.classic, key=lambda schedule: schedule.seconds)
        return self.simulator.anneal(start, start.peak, self.moves // 8)

    @cached_property
    def bound(self) -> int:
        """No schedule has a lower peak: an op that is not fused needs its own inputs and outputs at once."""
        problem = self.problem
        certain = {Kind.TEMPORARY, Kind.OUTPUT}
        return max(
            op.scratch
            + problem.size_of([b for b in (*op.reads, *op.writes) if problem.buffers[b].kind in certain])
            - (problem.size_of(op.writes) if op.overwrites else 0)
            for op in map(problem.ops.__getitem__, self.plain.order)
            if not op.loop
        )

    @cached_property
    def lowest(self) -> Schedule:
        """The lowest peak found, then the least time at that peak."""
        start = cut_at_peaks(self.simulator, self.fastest, (self.bound + self.fastest.peak // 8) // 2)
        start = min(start, self.plain, self.classic, key=lambda schedule: schedule.peak)
        low = self._descend(start)
        return self.simulator.anneal(low, low.peak, self.moves // 2)

    def attempt(self, budget: int) -> Schedule:
        """One search for the fastest schedule within the budget. It may end above it."""
        if self.fastest.peak <= budget:
            return self.fastest
        return self.simulator.anneal(cut_at_peaks(self.simulator, self.fastest, budget), budget, self.moves)

    def within(self, budget: int) -> Schedule:
        """The fastest schedule found within the budget, or `lowest` if even that is above it."""
        if budget >= self.bound and (found := self.attempt(budget)).peak <= budget:
            return found
        if self.lowest.peak >= budget:
            return self.lowest
        return self.simulator.anneal(self.lowest, budget, self.moves)

    def leanest(self, start: Schedule) -> Schedule:
        """Holds the least between the passes, and comes as near to the peak of `start` as it can."""
        problem, cut = self.problem, cut_at_any_price(self.simulator, start)
        held = {*cut.held_across(cut.boundary), *problem.ops[problem.boundary].writes}
        buffers = tuple(
            replace(buffer, savable=False) if buffer.kind is Kind.TEMPORARY and index not in held else buffer
            for index, buffer in enumerate(problem.buffers)
        )
        lean = Planner(replace(problem, buffers=buffers), self._effort)
        found = lean.simulator.anneal(cut.schedule, start.peak, self.moves)
        if found.peak <= NEAR * max(start.peak, lean.bound) or found.peak <= NEAR * lean.lowest.peak:
            return found
        return lean.simulator.anneal(lean.lowest, start.peak, self.moves)

    def _descend(self, found: Schedule) -> Schedule:
        """Lowers the peak, whatever that costs in time."""
        for seed in range(MOST_DESCENTS):
            before = found.peak
            if before <= self.bound:
                break
            found = self.simulator.anneal(found, self.bound, self.moves // 2, seed=seed, descend=True)
            if seed + 1 >= FEWEST_DESCENTS and found.peak > (1 - WORTH_DESCENDING) * before:
                break
        return found
