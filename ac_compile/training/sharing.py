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
MOST_PLANS, WORTH_A_PLAN = 3, 0.01
"""For the calls of one graph, and what each has to save of the step's time."""


@dataclass(frozen=True)
class Surroundings:
    """The most bytes that no call's own Cost covers."""

    during: tuple[int, ...]
    """While each call runs."""
    between: tuple[int, ...]
    """Before each call, and after the last."""

    @classmethod
    def level(cls, calls: int, nbytes: int = 0) -> Surroundings:
        return cls((nbytes,) * calls, (nbytes,) * (calls + 1))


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


def with_few_plans(offers: Sequence[Sequence[Cost]], around: Surroundings, limit: int) -> list[Cost] | None:
    """Like `quickest`, but each plan is a compilation, so those that gain little are given up.

    Calls of one graph share their list of offers.
    """

    def best(lists: dict[int, Sequence[Cost]]) -> list[Cost] | None:
        offered = [lists[id(each)] for each in offers]
        taken = quickest(offered, around, limit)
        return [each[index] for each, index in zip(offered, taken, strict=True)] if taken else None

    def used(costs: list[Cost]) -> dict[int, Sequence[Cost]]:
        pairs = dict.fromkeys(zip(map(id, offers), costs, strict=True))
        return {graph: [cost for each, cost in pairs if each == graph] for graph in dict(pairs.keys())}

    if not (found := best({id(each): each for each in offers})):
        return None
    bearable = (1 + WORTH_A_PLAN) * seconds_of(found)
    for graph in used(found):
        while len(plans := (lists := used(found))[graph]) > 1:
            fewer = (best(lists | {graph: [cost for cost in plans if cost != left]}) for left in plans)
            other = min(filter(None, fewer), key=seconds_of, default=None)
            if other is None or (len(plans) <= MOST_PLANS and seconds_of(other) > bearable):
                break
            found = other
    return found


def seconds_of(costs: Sequence[Cost]) -> float:
    return sum(cost.seconds for cost in costs)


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
