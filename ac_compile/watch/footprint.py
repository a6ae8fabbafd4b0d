"""The bytes at each event of a recorded step, and the `Outline` that they come to.

A graph is one event, and its own plan counts what happens inside it. An uncompiled block is a span of events,
so its two options are read off here: what the step holds over that span if the block is kept, and if it is
repeated.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..step import Call, Fixed, Option, Outline, Segment, Uncompiled
from .recording import Allocation
from .repeats import Span

FORWARDS_IN_A_STEP = 3
"""A backward takes about twice its forward's time."""


class Place(NamedTuple):
    """Where a segment lies among the events."""

    start: int
    stop: int
    span: Span | None = None
    """If it can be repeated."""
    likeness: Hashable = None
    """Equal for calls of equal blocks on tensors of equal sizes."""

    original: Place | None = None
    """If it was only tallied, the call whose figures it has."""
    excess: int = 0
    """Beyond those, if it turned out to be no twin. For a graph, beyond its plan."""

    movable: int | None = None
    is_taken: bool = False
    """As a `Segment` has them, if what it saves was followed."""

    @property
    def saved(self) -> int:
        recorded = self.original or self
        return recorded.span.saved if recorded.span else 0


@dataclass(frozen=True)
class Footprint:
    """Each array has a figure for each event, with no block repeated."""

    forward: np.ndarray
    backward: np.ndarray
    flowing: np.ndarray
    """The part of `backward` that is gradients on their way. These three grow with the batch."""
    gradients: np.ndarray
    """Set by the parameters."""
    steady: np.ndarray
    """In both passes: what FSDP gathers, less the outputs that graphs' plans count and nothing holds."""
    seconds: np.ndarray
    places: tuple[Place, ...]
    allocations: tuple[Allocation, ...]
    """What eager code holds for the backward. This and the next are for errors."""
    workings: tuple[tuple[object, int, int], ...]
    """Each event's name, and the bytes of its own in each pass."""
    is_at_best: bool = False
    """A repeat is then taken to need no more than keeping would."""

    @property
    def eager_peak(self) -> tuple[int, int]:
        return len(self.forward), int(max(self.forward.max(), self.backward.max()))

    def outside_segments(self) -> int:
        """The most that eager code takes between them, less the parameters' gradients."""
        forward, backward = self.passes(False)
        heights = np.maximum(forward, backward - self.gradients)
        for place in self.places:
            heights[place.start : place.stop] = 0
        return int(heights.max())

    def passes(self, are_repeated: bool, growth: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Less what earlier blocks have saved, which their options count."""
        saved = np.zeros_like(self.forward)
        for place in self.places:
            saved[place.stop] += place.saved
        forward, backward = (each - np.cumsum(saved) for each in (self.forward, self.backward))
        entering, leaving = forward * growth, backward * growth + self.gradients
        for place in self.places if are_repeated else ():
            if place.span:
                place.span.repeat(forward, backward, self.flowing)
        forward, backward = forward * growth, backward * growth + self.gradients
        # A twin rises as far as its original does, above the level at which each pass reaches it.
        for place in self.places:
            if original := place.original:
                own, theirs = slice(place.start + 1, place.stop), slice(original.start, original.stop)
                rise = forward[theirs].max() - entering[original.start]
                forward[own] = entering[place.start] + rise + place.excess
                rise = backward[theirs].max() - leaving[original.stop - 1]
                backward[own] = leaving[place.stop - 1] + rise + place.excess
        return forward, backward

    def outline(self, calls: Sequence[Call], growth: float = 1.0, is_forecast: bool = False) -> Outline:
        forward, backward = self.passes(False, growth)
        kept = np.ceil(np.maximum(forward, backward)) + self.steady
        repeated = np.ceil(np.maximum(*self.passes(True, growth))) + self.steady
        if self.is_at_best:
            repeated = np.minimum(repeated, kept)
        edges = pairwise([Place(0, 0), *self.places, Place(len(kept), len(kept))])
        gaps = ((kept[earlier.stop : later.start], earlier.stop) for earlier, later in edges)
        before, *after = (int(gap.max() if len(gap) else self.steady[start]) for gap, start in gaps)
        most_saved = self._most_saved() if is_forecast else {}
        segments = []
        for call, place, gap in zip(calls, self.places, after, strict=True):
            own = slice(place.start, place.stop)
            highest = int(kept[own].max())
            if call.is_compiled:
                segments.append(call.as_segment(highest + place.excess, gap))
            elif place.span is None and place.original is None:
                segments.append(Segment(Fixed(Option(0, 0)), highest, gap))
            else:
                around = int(forward[place.start] + self.steady[place.start])
                more = math.ceil(growth * max(most_saved.get(place.likeness, 0) - place.saved, 0))
                held, recorded = math.ceil(growth * place.saved) + more, place.original or place
                seconds = float(self.seconds[recorded.start : recorded.stop].sum())
                offer = Fixed(
                    Option(highest + more - around, held, FORWARDS_IN_A_STEP * seconds, way=Uncompiled.KEPT),
                    Option(
                        int(repeated[own].max()) + more - around,
                        0,
                        (FORWARDS_IN_A_STEP + 1) * seconds,
                        way=Uncompiled.REPEATED,
                    ),
                )
                segments.append(Segment(offer, around, gap))
        return Outline(tuple(map(partial(_with_movable, growth), segments, self.places)), before)

    def _most_saved(self) -> dict[Hashable, int]:
        """If equal blocks save different amounts, data or chance decides, and next time any may save most."""
        found: dict[Hashable, int] = {}
        for place in self.places:
            if place.likeness is not None:
                found[place.likeness] = max(found.get(place.likeness, 0), place.saved)
        return found


def _with_movable(growth: float, segment: Segment, place: Place) -> Segment:
    movable = None if place.movable is None else math.floor(growth * place.movable)
    return replace(segment, movable=movable, is_taken=place.is_taken)
