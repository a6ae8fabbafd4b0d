"""What is asked of one graph, and what a plan for it takes."""

from __future__ import annotations

from dataclasses import dataclass

from ..budget import fits
from ..joint import Tags
from ..planner import Schedule

UNLIMITED = 2**56  # More than any device, and still safe to add up in 64 bits.


@dataclass(frozen=True)
class Cost:
    peak: int
    held: int
    """Between the passes, the outputs included."""
    seconds: float
    past_forward: int = 0
    """How far the peak is above the forward's own, if that is known."""

    @classmethod
    def of(cls, schedule: Schedule) -> Cost:
        return cls(schedule.peak, schedule.held, schedule.seconds)


@dataclass(frozen=True)
class Limits:
    """On a graph's peak, and on what it holds between the passes. Zero asks for the least."""

    peak: int = UNLIMITED
    held: int = UNLIMITED
    tags: Tags = Tags.HINTS
    """Any other value asks for the graph as it is written, with no search."""

    @classmethod
    def of(cls, limit: int | None) -> Limits:
        """For a budget in bytes, or for none."""
        return AS_TAGGED if limit is None else cls(limit)

    def admit(self, used: Cost | Schedule) -> bool:
        return fits(used.peak, self.peak) and fits(used.held, self.held)

    def last_resort(self, missed: Cost | Schedule) -> Limits:
        """The least of whichever figure was too high."""
        return LEANEST if fits(missed.peak, self.peak) else LOWEST


FASTEST, LOWEST, LEANEST = Limits(), Limits(peak=0), Limits(held=0)
LEAN = Limits(held=1)
"""Holds as little as LEANEST, but at the fastest plan's peak, and so is many times quicker to compile."""
EXTREMES = LOWEST, LEANEST, LEAN
AS_TAGGED, UNBUDGETED = Limits(tags=Tags.BINDING), Limits(tags=Tags.IGNORED)
