"""What might still save a step that is over its limit on the options that it ran.

If nothing might, a first step is refused. A remedy is only a hope: the step warns, and the next one tries it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from . import solver
from .history import History, Tracing
from .limit import Limit
from .outline import Option, Uncompiled
from .plan import StepPlan

UNSURE = 1.0625
"""Eager memory is worked out from above, and can be high by this much."""


@dataclass(frozen=True)
class Alternatives:
    """At best, what a step's segments would take if it were traced in another way."""

    uncompiled: Sequence[Option]
    """For each segment."""
    held_by_pieces: int
    """More than their outputs, by blocks that were compiled in pieces."""
    left_uncompiled: Sequence[int]
    """The places of the blocks that Dynamo could be made to compile."""


def might_fit(ran: StepPlan, limit: Limit) -> bool:
    """Whether it fits, or repeats every uncompiled block and is over by no more than the estimate may be.

    The limit may be the very peak that checkpointing was measured to take. Such a step is not refused.
    """
    return limit.admits(ran, UNSURE if repeats_every_block(ran) else 1.0)


def repeats_every_block(ran: StepPlan) -> bool:
    """That is uncompiled, of which it has some."""
    return {option.way for option in ran.options if isinstance(option.way, Uncompiled)} == {
        Uncompiled.REPEATED
    }


def other_tracing(
    ran: StepPlan, limit: Limit, tracing: Tracing, history: History, alternatives: Alternatives
) -> Tracing | None:
    """One that has not been tried, and might fit."""
    excess = ran.peak - limit.to_judge(ran)
    hopes = []
    if tracing in (Tracing.PIECES, Tracing.BLOCKS, Tracing.APART):
        hopes.append(Tracing.USUAL)
    if tracing is not Tracing.OFF:
        without_compiler = replace(ran, options=tuple(alternatives.uncompiled), remaking=None)
        is_lower = without_compiler.peak < ran.peak and limit.admits(without_compiler, UNSURE)
        if is_lower or alternatives.held_by_pieces >= excess:
            hopes.append(Tracing.OFF)
    if alternatives.left_uncompiled and limit.admits(_if_compiled(ran, alternatives.left_uncompiled)):
        hopes.append(Tracing.EVERYTHING)
    return next((each for each in hopes if each is not tracing and each not in history.given_up), None)


def if_offloaded(ran: StepPlan) -> StepPlan:
    """About the lowest plan, if the host had no limit. What was not followed is taken to be able to leave."""
    segments = list(ran.outline.segments)
    for place, (segment, later) in enumerate(pairwise(ran.outline.segments)):
        if segment.movable is None:
            handed_on = 0 if segment.offer.needs_building else max(later.around - segment.around, 0)
            segments[place] = replace(segment, movable=handed_on)
    outline = replace(ran.outline, segments=tuple(segments))
    lowest = solver.each_on(outline, lambda offer: offer.leanest()[-1])
    return lowest.offloading_first(len(segments) - 1)


def _if_compiled(ran: StepPlan, places: Sequence[int]) -> StepPlan:
    """Plans and tiles seldom take off more than three quarters of a block's peak."""
    options = list(ran.options)
    for place in places:
        options[place] = replace(options[place], peak=options[place].peak // 4)
    return replace(ran, options=tuple(options))
