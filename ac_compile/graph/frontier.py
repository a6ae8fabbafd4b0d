"""The plans of one joint graph at one range of sizes.

A limit on the peak goes to the `Contest` of tilings. A limit on what is held between the passes is then put
on the winner, as ballast at the boundary. Every answer is kept, and may serve a later question.
"""

from __future__ import annotations

import time
from functools import cached_property

from torch import fx

from ..joint import Sizes, Tags, aot, tags
from ..lasting import no_full_collections
from ..lift import Target, lift
from ..planner import Kind, Planner
from .contest import Contest
from .limits import AS_TAGGED, FASTEST, LEAN, LEANEST, LOWEST, UNBUDGETED, UNLIMITED, Limits
from .pick import Pick

OFFER_EFFORT = 0.25
"""For a limit on the held bytes alone, which only says roughly where a call's share of a budget lies."""
WORTH_HOLDING_LESS = 0.02
"""Of what is held. Running more of the forward again is not worth a smaller gain."""
MOST_OFF_THE_PEAK = 0.8
"""Of what is usually saved, under PyTorch's own budget. The rest would take several more forwards."""


class Frontier:
    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, may_tile: bool
    ) -> None:
        self._graph, self._may_tile = (joint, num_fwd_outputs, sizes, target), may_tile
        self._picks: dict[Limits, Pick] = {}
        self.solve_seconds = 0.0

    def within(self, limits: Limits) -> Pick:
        """The fastest plan found within them. If there is none, that of their last resort."""
        if limits not in self._picks:
            start, before = time.perf_counter(), self.solve_seconds
            with no_full_collections:
                found = self._search(limits)
            self._picks[limits] = found if limits == UNBUDGETED else _as_annotated(found)
            self.solve_seconds = before + time.perf_counter() - start
        return self._picks[limits]

    @cached_property
    def contest(self) -> Contest:
        return Contest(*self._graph, self._may_tile)

    @cached_property
    def _has_tags(self) -> bool:
        return tags.are_in(self._graph[0].graph)

    def _search(self, limits: Limits) -> Pick:
        if limits.tags is not Tags.HINTS:
            if self._has_tags:
                planner = Planner((lifted := lift(*self._graph, limits.tags)).problem)
            else:
                lifted, planner = self.contest.lifted, self.contest.planner
            return Pick(lifted, planner, planner.classic)
        if limits == LOWEST:
            # The user's own regions are a schedule too, and the search may not have met it.
            tagged = [self.within(AS_TAGGED)] if self._has_tags else []
            return min([self.contest.lowest, *tagged], key=lambda pick: pick.schedule.peak)
        if limits in (LEANEST, LEAN):
            return _leanest(self.within(LOWEST if limits == LEANEST else FASTEST))
        found = self.contest.within(limits.peak) if limits.held == UNLIMITED else self._holding(limits)
        if not limits.admit(found.schedule):
            found = self.within(limits.last_resort(found.schedule))
        earlier = (pick for asked, pick in self._picks.items() if asked.tags is Tags.HINTS)
        fitting = (pick for pick in (found, *earlier) if limits.admit(pick.schedule))
        return min(fitting, key=lambda pick: pick.schedule.seconds, default=found)

    def _holding(self, limits: Limits) -> Pick:
        pick = self.within(Limits(limits.peak))
        if limits.admit(pick.schedule):
            return pick
        peak = min(limits.peak, pick.schedule.peak + _passing_through(pick))
        effort = OFFER_EFFORT if limits.peak == UNLIMITED else 1.0
        return pick.on(pick.holding(peak, limits.held, effort).attempt(peak))


def _leanest(start: Pick) -> Pick:
    """Holds next to nothing but its outputs. Running the forward again beside them may raise the peak."""
    found = start.on(start.planner.leanest(start.schedule))
    return found if found.schedule.held < (1 - WORTH_HOLDING_LESS) * start.schedule.held else start


def _as_annotated(pick: Pick) -> Pick:
    """Honours `activation_memory_budget`, global or for a region: the share of the saved bytes to keep.

    The peak comes down by as much, or the backward could make everything again at once. It never goes up.
    """
    problem, schedule = pick.lifted.problem, pick.schedule
    shares = [aot.saved_share(node) for node in pick.lifted.buffer_nodes]
    if min(shares, default=1) >= 1:
        return pick
    usual = pick.on(pick.planner.classic)
    saved = {
        buffer: pick.planner.simulator.sizes[buffer]
        for buffer in usual.timeline.held_across(usual.timeline.boundary)
        if problem.buffers[buffer].kind is Kind.TEMPORARY and not problem.ops[problem.producers[buffer]].once
    }
    dropped = int(sum(size * (1 - shares[buffer]) for buffer, size in saved.items()))
    peak = usual.schedule.peak - min(dropped, int(MOST_OFF_THE_PEAK * sum(saved.values())))
    wished = Limits(min(max(peak, pick.planner.bound), schedule.peak), usual.schedule.held - dropped)
    if wished.admit(schedule):
        return pick
    found = pick.on(pick.holding(wished.peak, wished.held).within(wished.peak))
    return found if found.schedule.peak <= schedule.peak else pick


def _passing_through(pick: Pick) -> int:
    """The bytes of the outputs and their gradients."""
    problem = pick.lifted.problem
    boundary = problem.ops[problem.boundary]
    return problem.size_of(boundary.reads) + problem.size_of(boundary.writes)
