"""Shares a step's budget among its graph calls, and has each graph compiled for its share.

Each graph offers a spread of plans, and `quickest` takes one for each call. That only settles the shares:
from the last call back, each is then compiled for all the room that the others leave, as they are by then.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller

from ..budget import fits
from ..graph import FASTEST, Caps, Code, Cost
from .graphs import StepGraph
from .sharing import Surroundings, quickest, room_for, step_peak


@dataclass(frozen=True)
class GraphCall:
    graph: StepGraph
    caps: Caps

    def lowest(self) -> Code:
        return self.graph.lowest(self.caps)


def fastest_within(calls: Sequence[GraphCall], around: Surroundings, limit: int) -> list[Code]:
    """The lowest plans, if no others are found to fit."""
    if costs := _shares(calls, around, limit):
        alike: dict[tuple[GraphCall, Cost], list[int]] = {}
        for place, pair in enumerate(zip(calls, costs, strict=True)):
            alike.setdefault(pair, []).append(place)
        codes = {}
        for (call, _), places in reversed(alike.items()):
            code = call.graph.compiled.within(room_for(places, costs, around, limit), call.caps)
            for place in places:
                codes[place], costs[place] = code, code.cost
        if fits(step_peak(costs, around), limit):
            return [codes[place] for place in range(len(calls))]
    return [call.lowest() for call in calls]


def _shares(calls: Sequence[GraphCall], around: Surroundings, limit: int) -> list[Cost] | None:
    distinct = dict.fromkeys(calls)
    fastest = {
        c: c.graph.compiled.costs(c.caps, lambda frontier: [frontier.within(FASTEST)])[0] for c in distinct
    }
    if len(calls) == 1 or fits(step_peak([fastest[call] for call in calls], around), limit):
        return [fastest[call] for call in calls]
    offers = {
        call: call.graph.compiled.costs(call.caps, methodcaller("spread", is_last=call not in calls[:-1]))
        for call in distinct
    }
    taken = quickest([offers[call] for call in calls], around, limit)
    return None if taken is None else [offers[call][index] for call, index in zip(calls, taken, strict=True)]
