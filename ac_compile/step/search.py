"""The quickest choice among known options, by dynamic programming over the segments in order.

Only the first segments of a step are offloaded, since theirs are the tensors that can stay away longest. So
two sets of choices are carried along: those that have offloaded everything so far, which compete for the
host's memory, and all others, which compete for the device's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ..budget import fits
from .outline import Offer, Option, Outline

MOST_STATES, MOST_OFFLOADED_STATES = 400, 24
"""Choices that are carried from segment to segment. They keep the search linear in the segments."""
LATE_BIAS = 1e-7
"""Among equal segments the later ones keep their activations, since they give them up soonest."""

Menus = Mapping[Offer, Sequence[Option]]


class _State(NamedTuple):
    """A choice for the segments so far."""

    held: int
    """Once the last one's copy has ended."""
    in_flight: int
    host: int
    seconds: float
    option: Any
    earlier: Any


def quickest(outline: Outline, menus: Menus, limit: int) -> tuple[Option, ...] | None:
    states = [_State(0, 0, 0, 0.0, None, None)] if fits(outline.before, limit) else []
    offloaded = states if outline.host.nbytes else []
    last_offloaded: list[_State] = []
    for place, segment in enumerate(outline.segments):
        menu, earlier = menus[segment.offer], [*states, *last_offloaded]
        extended = [state for option in menu for state in _extended(earlier, option, outline, place, limit)]
        states = _undominated(extended, attrgetter("held"), MOST_STATES)
        # What is in flight depends on the last option, so each has choices of its own.
        ways = (segment.offloaded(option, waits) for option in menu if offloaded for waits in (False, True))
        groups = [_offloaded(offloaded, way, outline, place, limit) for way in dict.fromkeys(ways)]
        offloaded = [state for group in groups for state in group]
        last_offloaded = [group[-1] for group in groups if group]
    if not states:
        return None
    options, state = [], states[-1]
    while state.earlier is not None:
        options.append(state.option)
        state = state.earlier
    return tuple(reversed(options))


def _offloaded(
    states: list[_State], option: Option, outline: Outline, place: int, limit: int
) -> list[_State]:
    extended = _extended(states, option, outline, place, limit)
    fitting = [state for state in extended if fits(state.host, outline.host.nbytes)]
    return _undominated(fitting, attrgetter("host"), MOST_OFFLOADED_STATES)


def _extended(states: list[_State], option: Option, outline: Outline, place: int, limit: int) -> list[_State]:
    segment = outline.segments[place]
    needed = max(segment.height(option), option.held + segment.after)
    held, host = option.held - option.host - segment.taken(option), outline.host.taken_by(option.host)
    seconds = (1 + LATE_BIAS * place) * segment.seconds(option, outline.host)
    return [
        _State(state.held + held, option.in_flight, state.host + host, state.seconds + seconds, option, state)
        for state in states
        if fits(state.held + state.in_flight + needed, limit)
    ]


def _undominated(states: list[_State], nbytes: Callable[[_State], int], most: int) -> list[_State]:
    """From the one with the fewest bytes to the fastest. Thinning keeps both ends."""
    kept: list[_State] = []
    for state in sorted(states, key=lambda state: (nbytes(state), state.seconds)):
        if not kept or state.seconds < kept[-1].seconds:
            kept.append(state)
    if len(kept) <= most:
        return kept
    return [kept[step * (len(kept) - 1) // (most - 1)] for step in range(most)]
