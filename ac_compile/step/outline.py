"""A step as a list of segments, each with the ways in which it can run.

The backward meets the segments in reverse. So while one runs, in either pass, every earlier one holds what it
saved, and one peak and one held size say all that a step needs to know of an option.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

UNHIDDEN = 0.02
"""Of a copy's time, even while compute hides it, as it takes some of the memory's bandwidth."""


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
    host: int = 0
    """What leaves for the host while the next segment runs, and comes back during that one's backward."""
    waits: bool = False
    """The step waits for both copies instead, so that the next segment has that room."""

    @property
    def in_flight(self) -> int:
        return 0 if self.waits else self.host

    @property
    def on_device(self) -> Option:
        return replace(self, host=0, waits=False) if self.host else self


@dataclass(frozen=True)
class Host:
    """The memory that may be used for offload."""

    nbytes: int = 0
    page: int = 1
    """A segment takes whole ones."""
    speed: float = 1.0
    """Of the link, in bytes per second each way."""

    def taken_by(self, nbytes: int) -> int:
        return -(-nbytes // self.page) * self.page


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

    def within(self, rooms: Sequence[Room]) -> Sequence[Option]:
        """The fastest in each, or the lowest. It stands in for `options` where peaks decide too."""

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

    def within(self, rooms: Sequence[Room]) -> Sequence[Option]:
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
    movable: int | None = None
    """What can leave the device besides what its option holds: inputs, less outputs. With None, nothing."""
    is_taken: bool = False
    """The user's own saved-tensor hooks take that off the device, at once."""
    idle: int = 0
    """Its output, if that is freed before its backward. A plan counts it throughout."""

    def height(self, option: Option) -> int:
        return self.around + option.peak - min(self.idle, option.past_forward)

    def leaving(self, option: Option) -> int:
        return 0 if self.movable is None else max(option.held + self.movable, 0)

    def taken(self, option: Option) -> int:
        return self.leaving(option) if self.is_taken else 0

    def offloaded(self, option: Option, waits: bool) -> Option:
        nbytes = 0 if self.is_taken else self.leaving(option)
        return replace(option, host=nbytes, waits=waits and nbytes > 0)

    def hidden(self, option: Option, host: Host) -> int:
        """The bytes that can be copied during a forward like its own."""
        return int(self.forward_share * option.seconds * host.speed)

    def seconds(self, option: Option, host: Host) -> float:
        """With the wait for its copies. The segment that hides them is taken to be like this one."""
        if not option.host:
            return option.seconds
        copy, forward = option.host / host.speed, self.forward_share * option.seconds
        if option.waits:
            return option.seconds + 2 * copy
        return max(forward, copy) + max(option.seconds - forward, copy) + 2 * UNHIDDEN * copy


@dataclass(frozen=True)
class Outline:
    """It comes from a recorded step, or from a graph alone."""

    segments: tuple[Segment, ...]
    before: int = 0
    """The most bytes before the first segment, which is also where the backward ends."""
    host: Host = Host()

    def seconds(self, options: Sequence[Option]) -> float:
        pairs = zip(self.segments, options, strict=True)
        return sum(segment.seconds(option, self.host) for segment, option in pairs)

    @cached_property
    def stack(self) -> range:
        """The most segments in a row whose outputs can be made again."""
        runs = groupby(range(len(self.segments)), lambda place: self.segments[place].output > 0)
        longest = max((list(run) for can_be_remade, run in runs if can_be_remade), key=len, default=[])
        return range(longest[0], longest[-1] + 1) if longest else range(0)
