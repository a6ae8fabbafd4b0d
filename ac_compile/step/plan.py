"""An option for each segment, and the memory that they add up to. This is the only model of a step's peak."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ..budget import fits
from ..plan import format_bytes
from . import binomial
from .outline import Option, Outline, Room


class Remaking(NamedTuple):
    """Of these segments' outputs only a few are held. The backward makes the others again."""

    places: range
    slots: int

    @property
    def reruns(self) -> int:
        return binomial.reruns(len(self.places), self.slots)

    def note(self) -> str:
        count = len(self.places)
        return (
            f"only {self.slots} of {count} blocks' outputs are held at a time, and recomputing the "
            f"others takes {self.reruns / count:.1f} more forwards"
        )


@dataclass(frozen=True)
class StepPlan:
    """With no `limit` it always fits."""

    outline: Outline
    options: tuple[Option, ...]
    remaking: Remaking | None = None
    limit: int | None = None

    @cached_property
    def heights(self) -> list[int]:
        """The peak before the first segment, in it, before the second, and so on to the end."""
        found = [self.outline.before]
        below = 0
        for segment, option, away in zip(self.with_remaking.segments, self.options, self.away, strict=True):
            found.append(below - away + segment.height(option))
            below += option.held
            found.append(below - away + segment.after)
        return found

    @cached_property
    def peak(self) -> int:
        return max(self.heights)

    @property
    def peak_place(self) -> int:
        """The segment that runs at the peak, or the first if that is where the step ends."""
        return max(self.heights.index(self.peak) - 1, 0) // 2

    @property
    def fits(self) -> bool:
        return fits(self.peak, self.limit) and self.has_room_on_host

    @property
    def has_room_on_host(self) -> bool:
        return fits(self.host, self.outline.host.nbytes)

    @cached_property
    def host(self) -> int:
        return sum(self.outline.host.taken_by(option.host) for option in self.options)

    @cached_property
    def away(self) -> list[int]:
        """While each segment runs, in either pass, what is off the device of all that earlier ones hold."""
        found, gone, in_flight = [], 0, 0
        for segment, option in zip(self.outline.segments, self.options, strict=True):
            found.append(gone)
            gone += in_flight + segment.taken(option) + option.host - option.in_flight
            in_flight = option.in_flight
        return found

    def beside(self, place: int) -> int:
        """What else is on the device during that segment's backward."""
        segment = self.outline.segments[place]
        return self.below[place] - self.away[place] + segment.around - segment.idle

    def offloading(self, waits: Mapping[int, bool]) -> StepPlan:
        """The same options, with the segments at these places offloaded."""
        pairs = enumerate(zip(self.outline.segments, self.options, strict=True))
        options = (
            segment.offloaded(own, waits[at]) if at in waits else own.on_device
            for at, (segment, own) in pairs
        )
        return replace(self, options=tuple(options))

    def offloading_first(self, count: int) -> StepPlan:
        """In the least memory."""
        return self.offloading(dict.fromkeys(range(count), True))

    def offload_note(self) -> str:
        count = sum(option.host > 0 for option in self.options)
        return f"{count} blocks and graphs keep their saved tensors on the host, in {format_bytes(self.host)}"

    @property
    def seconds(self) -> float:
        return self.outline.seconds(self.options) + self.rerun_seconds

    @cached_property
    def rerun_seconds(self) -> float:
        if self.remaking is None:
            return 0.0
        segments = [self.outline.segments[place] for place in self.remaking.places]
        seconds = {offer: offer.fastest().seconds for offer in {segment.offer for segment in segments}}
        forward = sum(segment.forward_share * seconds[segment.offer] for segment in segments)
        return self.remaking.reruns * forward / len(segments)

    @cached_property
    def below(self) -> list[int]:
        """What earlier segments have saved as each begins, whether or not it has been dropped."""
        return list(accumulate((option.held for option in self.options), initial=0))

    @cached_property
    def dropped(self) -> list[int]:
        """As each segment begins, the least that has been dropped of that."""
        sizes = [0] * len(self.options)
        if self.remaking is None:
            return sizes
        for place in self.remaking.places:
            sizes[place] = self.outline.segments[place].output
        kept = self.remaking.slots * max(sizes)
        return [max(total - kept, 0) for total in accumulate(sizes[:-1], initial=0)]

    @cached_property
    def with_remaking(self) -> Outline:
        """The outline, less what is dropped, and with what it takes to make that again."""
        if self.remaking is None:
            return self.outline
        places = self.remaking.places
        highest_forward = max(self.options[at].peak - self.options[at].past_forward for at in places)
        states = [self.outline.segments[at].state for at in places]
        # A rerun also puts the present state aside.
        state, segments = sum(states) + 2 * max(states), []
        for place, segment in enumerate(self.outline.segments):
            option, dropped = self.options[place], self.dropped[place] - state
            # A backward that runs other segments first holds its incoming gradient, and all that it saved.
            while_rerunning = segment.output + option.held + highest_forward if place in places[1:] else 0
            around = segment.around + max(while_rerunning - option.peak, 0) - dropped
            segments.append(replace(segment, around=around, after=segment.after - dropped, idle=0))
        return Outline(tuple(segments), self.outline.before)

    def room_for(self, places: Sequence[int]) -> Room:
        """What the segments at these places, on one option, may each take."""
        assert self.limit is not None
        option = self.options[places[0]]
        offloaded = [place for place in places if self.options[place].host]
        # Of those that are offloaded, only one that runs and one in flight are on the device together.
        together = len(places) - max(len(offloaded) - 2, 0)
        more_held = (self.limit - max(self.heights[2 * places[0] + 2 :])) // together
        if offloaded:
            more_held = min(more_held, self._more_on_host(offloaded))
        highest = max(self.heights[2 * place + 1] for place in places)
        more_peak = self.limit - highest - (together - 1) * max(more_held, 0)
        return Room(max(option.peak + more_peak, 1), max(option.held + more_held, 1))

    def _more_on_host(self, places: Sequence[int]) -> int:
        """For each, as far as the host has room and compute hides the copy."""
        host, option = self.outline.host, self.options[places[-1]]
        spare = (host.nbytes - self.host) // len(places) // host.page * host.page
        return max(min(spare, self.outline.segments[places[-1]].hidden(option, host) - option.host), 0)

    def allows(self, place: int, held: int) -> bool:
        """Whether the rest can still run as planned, if the step holds this much as that segment begins."""
        spare = max((self.limit or 0) - self._highest_from[2 * place + 1], 0)
        return fits(held, self.below[place] + self.outline.segments[place].around + spare)

    def surrounds(self, other: StepPlan) -> bool:
        """Whether it allows for as much memory outside the segments."""
        pairs = zip(self.outline.segments, other.outline.segments, strict=False)
        is_enough = all(theirs.around <= ours.around and theirs.after <= ours.after for ours, theirs in pairs)
        return is_enough and other.outline.before <= self.outline.before

    @cached_property
    def _highest_from(self) -> list[int]:
        return list(accumulate(reversed(self.heights), max))[::-1]
