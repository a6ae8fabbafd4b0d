"""Shares a step's budget among its graph calls, and has each graph compiled for its share.

Each graph offers a spread of plans, and `quickest` takes one for each call. That only settles the shares:
from the last call back, each is then compiled for all the room that the others leave, as they are by then.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..budget import fits
from ..errors import BudgetError, budget_error
from ..graph import FASTEST, LOWEST, Caps, Code, Cost
from ..plan import NOTHING, Plan, TensorInfo, format_bytes
from .graphs import StepGraph
from .sharing import WORTH_A_PLAN, Surroundings, heights, room_for, seconds_of, step_peak, with_few_plans

# Below this a plan repeats only what is free, and no tighter one is worth compiling.
NEGLIGIBLE_SLOWDOWN = 1.01


@dataclass(frozen=True)
class GraphCall:
    graph: StepGraph
    caps: Caps

    def lowest(self) -> Code:
        return self.graph.lowest(self.caps)

    def is_within(self, other: GraphCall) -> bool:
        pairs = zip(self.caps, other.caps, strict=False)
        return self.graph is other.graph and all(size <= cap for (_, size), (_, cap) in pairs)


@dataclass(frozen=True)
class Assignment:
    """A code for each call of a step."""

    calls: list[GraphCall]
    codes: list[Code]
    around: Surroundings
    peak: int
    limit: int | None
    plans: list[Plan]
    """One for each code, as `record_plans` shows it."""

    @classmethod
    def of(
        cls, calls: list[GraphCall], codes: list[Code], around: Surroundings, limit: int | None
    ) -> Assignment:
        peak = step_peak([code.cost for code in codes], around)
        plans = []
        for code, count in Counter(codes).items():
            share = f"runs {count} of the {len(codes)} graph calls in a step"
            note = f"{share} that peaks at {format_bytes(peak)}, eager code included"
            notes = (*code.plan.notes, *[note] * (peak != code.plan.peak))
            plans.append(replace(code.plan, budget=limit, notes=notes))
        return cls(calls, codes, around, peak, limit, plans)

    def within(self, limit: int | None) -> Assignment:
        return replace(self, limit=limit, plans=[replace(plan, budget=limit) for plan in self.plans])

    def surrounds(self, other: Assignment) -> bool:
        """Whether it allows for as much eager memory."""
        ours, theirs = (each.around for each in (self, other))
        pairs = (
            *zip(theirs.during, ours.during, strict=False),
            *zip(theirs.between, ours.between, strict=False),
        )
        return all(fits(taken, allowed) for taken, allowed in pairs)

    @property
    def fits(self) -> bool:
        return fits(self.peak, self.limit)

    @property
    def is_current(self) -> bool:
        """False once an output that it spares has been differentiated."""
        return all(call.graph.is_current(code) for call, code in zip(self.calls, self.codes, strict=True))

    def refusal(self, limit: int, eager_tensors: Callable[[int], Iterable[TensorInfo]]) -> BudgetError:
        """Names the tensors of the call at the peak, and what was held around it."""
        place = heights([code.cost for code in self.codes], self.around).index(self.peak)
        earlier = self.codes[: place // 2]
        own = self.codes[place // 2].plan if place % 2 else NOTHING
        held = sum(code.cost.held for code in earlier)
        note = (
            f"at that peak, {len(earlier)} earlier graph calls hold {format_bytes(held)}, and eager code, "
            f"gradients and returned tensors {format_bytes(self.peak - held - own.peak)}"
        )
        notes = (*own.notes, *[note] * (own.peak != self.peak))
        at_peak = (
            *own.at_peak,
            *(each for code in earlier for each in code.plan.saved),
            *eager_tensors(place),
        )
        return budget_error(replace(own, peak=self.peak, budget=limit, at_peak=at_peak, notes=notes))

    @property
    def recomputes(self) -> bool:
        return any(plan.slowdown > NEGLIGIBLE_SLOWDOWN for plan in self.plans)


def admitted(graph: StepGraph, code: Code, args: Sequence[Any]) -> Code:
    """Only the first code is sure to serve all the sizes that Dynamo sends."""
    if graph.kept.satisfies(args, code.conditions):
        return code
    if GraphCall(graph, graph.caps_of(args)).is_within(GraphCall(graph, graph.first_caps)):
        return graph.first
    warnings.warn(
        "A plan's code does not serve this call's sizes, so the first plan runs, and may pass the budget at "
        "these sizes. Pass dynamic=False to compile for each size.",
        stacklevel=2,
    )
    return replace(graph.first, cost=code.cost)


def middling_costs(calls: Sequence[GraphCall]) -> list[Cost]:
    """Halfway from the fastest plans to the lowest, where graphs give up memory for little time."""
    ends = {call: call.graph.compiled.costs(call.caps, FASTEST, LOWEST) for call in dict.fromkeys(calls)}
    return [
        Cost((a.peak + b.peak) // 2, (a.held + b.held) // 2, 0.0) for a, b in map(ends.__getitem__, calls)
    ]


def fastest_within(calls: Sequence[GraphCall], around: Surroundings, limit: int) -> list[Code]:
    """The lowest plans, if no others are found to fit."""
    if costs := _shares(calls, around, limit):
        alike: dict[tuple[GraphCall, Cost], list[int]] = {}
        for place, pair in enumerate(zip(calls, costs, strict=True)):
            alike.setdefault(pair, []).append(place)
        codes, negligible = {}, WORTH_A_PLAN * seconds_of(costs)
        for (call, _), places in reversed(alike.items()):
            room = room_for(places, costs, around, limit)
            code = call.graph.compiled.within(room, call.caps, negligible / len(places))
            for place in places:
                codes[place], costs[place] = code, code.cost
        if fits(step_peak(costs, around), limit):
            return [codes[place] for place in range(len(calls))]
    return [call.lowest() for call in calls]


def _shares(calls: Sequence[GraphCall], around: Surroundings, limit: int) -> list[Cost] | None:
    if len(calls) == 1:  # It gets all the room, and asking its costs would trace it once more.
        return [Cost(0, 0, 0.0)]
    distinct = dict.fromkeys(calls)
    fastest = {call: call.graph.compiled.costs(call.caps, FASTEST)[0] for call in distinct}
    if fits(step_peak([fastest[call] for call in calls], around), limit):
        return [fastest[call] for call in calls]
    earlier = set(calls[:-1])
    offers = {call: call.graph.compiled.spread(call.caps, is_last=call not in earlier) for call in distinct}
    return with_few_plans([offers[call] for call in calls], around, limit)
