"""One budget for a sequence of graph calls.

The backward meets the calls in reverse, so while one call runs, in either pass, every earlier call
holds what it saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..budget import fits
from ..graph import Cost, Limits

MOST_STATES = 400
"""Partial assignments that are carried from call to call. It keeps the search linear in their number."""
# Among equal calls the later ones keep their activations, since they give them up soonest.
LATE_BIAS = 1e-7


@dataclass(frozen=True)
class Surroundings:
    """The most bytes that no call's own Cost covers."""

    during: tuple[int, ...]
    """While each call runs."""
    between: tuple[int, ...]
    """Before each call, and after the last."""


def heights(costs: Sequence[Cost], around: Surroundings) -> list[int]:
    """The peak before the first call, in it, before the second, and so on to the end."""
    below = list(accumulate((cost.held for cost in costs), initial=0))
    found = [around.between[0]]
    for index, cost in enumerate(costs):
        found += below[index] + around.during[index] + cost.peak, below[index + 1] + around.between[index + 1]
    return found


def step_peak(costs: Sequence[Cost], around: Surroundings) -> int:
    return max(heights(costs, around))


def room_for(places: Sequence[int], costs: Sequence[Cost], around: Surroundings, limit: int) -> Limits:
    """What the calls at these places, on one plan, may each take if the others stay as they are."""
    found, cost = heights(costs, around), costs[places[0]]
    more_held = (limit - max(found[2 * places[0] + 2 :])) // len(places)
    more_peak = limit - max(found[2 * at + 1] for at in places) - (len(places) - 1) * max(more_held, 0)
    peak, held = max(cost.peak + more_peak, 1), max(cost.held + more_held, 1)
    return Limits(peak) if held >= peak else Limits(peak, held)


def quickest(offers: Sequence[Sequence[Cost]], around: Surroundings, limit: int) -> list[int] | None:
    """An index into each call's offers, for the least time within the limit. None if nothing fits."""
    states: list[tuple[int, float, tuple[int, ...]]] = (
        [(0, 0.0, ())] if fits(around.between[0], limit) else []
    )
    for index, offered in enumerate(offers):
        weight = 1 + LATE_BIAS * index
        states = _undominated(
            [
                (held + cost.held, seconds + weight * cost.seconds, (*picks, pick))
                for held, seconds, picks in states
                for pick, cost in enumerate(offered)
                if fits(
                    held + max(around.during[index] + cost.peak, cost.held + around.between[index + 1]), limit
                )
            ]
        )
    return list(states[-1][2]) if states else None


def _undominated(
    states: list[tuple[int, float, tuple[int, ...]]],
) -> list[tuple[int, float, tuple[int, ...]]]:
    """From the one that holds least to the fastest. Thinning keeps both ends."""
    kept: list[tuple[int, float, tuple[int, ...]]] = []
    for state in sorted(states):
        if not kept or state[1] < kept[-1][1]:
            kept.append(state)
    if len(kept) <= MOST_STATES:
        return kept
    return [kept[step * (len(kept) - 1) // (MOST_STATES - 1)] for step in range(MOST_STATES)]
