"""A step as a list of segments, each with the ways in which it can run.

The backward meets the segments in reverse. So while one runs, in either pass, every earlier one holds what it
saved, and one peak and one held size say all that a step needs to know of an option.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol


class Uncompiled(enum.Enum):
    """The two ways to run a block that need no compiler."""

    KEPT = enum.auto()
    REPEATED = enum.auto()


@dataclass(frozen=True)
class Option:
    """One way to run a segment."""

    peak: int
    held: int
    """Between the passes, its outputs included."""
    seconds: float = 0.0
    past_forward: int = 0
    """How far its peak is above its forward's own, if that is known."""
    way: Any = None
    """Tells its offer how to build it, or once it is built, how to run it."""


class Room(NamedTuple):
    """What a segment may take while the others stay as they are."""

    peak: int
    held: int


class Offer(Protocol):
    """Where a segment's options come from. Segments with equal offers share what is built.

    A graph has too many plans to list, and each costs a search. So the solver asks only what it needs to
    know.
    """

    @property
    def needs_building(self) -> bool: ...

    def fastest(self) -> Option: ...

    def options(self, is_last: bool) -> Sequence[Option]:
        """From the fastest to the lowest. What the last segment holds is in no other's way."""

    def leanest(self) -> Sequence[Option]:
        """Those that hold least, with the lowest peak last."""

    def usual(self) -> Option:
        """With no budget."""

    def lowest(self) -> Option:
        """It is built."""

    def slowdown(self, built: Option) -> float:
        """Its time over the fastest's."""

    def build(self, option: Option, room: Room | None, negligible: float) -> Option:
        """That option, or given room, the fastest within it. `negligible` seconds are worth no build."""


class Fixed:
    """An offer whose options are all known, and need no compiler."""

    needs_building = False

    def __init__(self, *options: Option) -> None:
        self._options = options

    def fastest(self) -> Option:
        return min(self._options, key=lambda option: option.seconds)

    def options(self, is_last: bool) -> Sequence[Option]:
        return self._options

    def leanest(self) -> Sequence[Option]:
        return [self.lowest()]

    def usual(self) -> Option:
        return self.fastest()

    def lowest(self) -> Option:
        return min(self._options, key=lambda option: (option.held, option.peak, option.seconds))

    def slowdown(self, built: Option) -> float:
        return built.seconds / fastest if (fastest := self.fastest().seconds) else 1.0

    def build(self, option: Option, room: Room | None, negligible: float) -> Option:
        return option


@dataclass(frozen=True)
class Segment:
    """A block, a graph, or a section of one. Eager code between two segments is the first one's `after`."""

    offer: Offer
    around: int = 0
    """The most bytes that no option counts, while it runs: eager code's, and other segments' gradients."""
    after: int = 0
    """The same, between it and the next."""
    output: int = 0
    """Its output, if only the next segment reads that and it can be made again. Otherwise 0."""
    forward_share: float = 0.4
    """Of its time: a third if its weights are trained, and half if they are frozen."""
    state: int = 0
    """What it holds besides, if its output is to be made again."""


@dataclass(frozen=True)
class Outline:
    """It comes from a recorded step, or from a graph alone."""

    segments: tuple[Segment, ...]
    before: int = 0
    """The most bytes before the first segment, which is also where the backward ends."""

    @cached_property
    def stack(self) -> range:
        """The most segments in a row whose outputs can be made again."""
        runs = groupby(range(len(self.segments)), lambda place: self.segments[place].output > 0)
        longest = max((list(run) for can_be_remade, run in runs if can_be_remade), key=len, default=[])
        return range(longest[0], longest[-1] + 1) if longest else range(0)
