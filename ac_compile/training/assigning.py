"""Picks and compiles a plan for each call of a step, until what was built is within the limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph.menu import FASTEST, Aim
from .graphs import Caps, Graph, Variant
from .sharing import Cost, Surroundings, allocate, room_for, step_peak

# After each miss, figures that only the planner vouches for count this much more.
MARGINS = (0.0, 0.005, 0.02, 0.06)
# Compiling another plan for a graph has to save this share of that graph's time.
WORTHWHILE = 0.002


@dataclass(frozen=True)
class Call:
    graph: Graph
    caps: Caps


def fastest_within(calls: Sequence[Call], around: Surroundings, limit: int) -> list[Variant] | None:
    """None if not even the lowest plans fit."""
    search = _Search(calls, around, limit)
    for margin in MARGINS:
        if (aims := search.pick(margin)) is None:
            break
        variants = search.build(aims)
        if step_peak([variant.cost for variant in variants], around) <= limit:
            return variants
    variants = [call.graph.lowest(call.caps) for call in calls]
    return variants if step_peak([variant.cost for variant in variants], around) <= limit else None


class _Search:
    def __init__(self, calls: Sequence[Call], around: Surroundings, limit: int) -> None:
        self.calls, self.around, self.limit = calls, around, limit
        self.overshoot = dict.fromkeys(calls, 1.0)
        """How far the compiler has exceeded the planner's figures."""
        self.margin = 0.0

    def pick(self, margin: float) -> list[Aim] | None:
        self.margin = margin
        aims = [FASTEST] * len(self.calls)
        if self._fits(aims):
            return aims
        if len(self.calls) == 1:
            aims = [self._aim_at_room(0, aims)]
            return aims if self._fits(aims) else None
        offers = {
            call: call.graph.aims(call.caps, call not in self.calls[:-1])
            for call in dict.fromkeys(self.calls)
        }
        menus = {call: [self._cost(call, aim) for aim in offered] for call, offered in offers.items()}
        picks = allocate([menus[call] for call in self.calls], self.around, self.limit)
        if picks is None:
            return None
        return self._topped_up([offers[call][pick] for call, pick in zip(self.calls, picks, strict=True)])

    def build(self, aims: list[Aim]) -> list[Variant]:
        built = {}
        for call, aim in dict.fromkeys(zip(self.calls, aims, strict=True)):
            planned, _ = call.graph.estimate(call.caps, aim)
            built[call, aim] = call.graph.variant(call.caps, aim)
            self.overshoot[call] = max(
                self.overshoot[call], built[call, aim].cost.peak / max(planned.peak, 1)
            )
        return [built[pair] for pair in zip(self.calls, aims, strict=True)]

    def _topped_up(self, aims: list[Aim]) -> list[Aim]:
        """Offers what is left to each graph that is called once, as that takes no extra compiling."""
        counts = Counter(self.calls)
        for index, call in reversed(list(enumerate(self.calls))):
            if counts[call] == 1 and aims[index] != FASTEST:
                trial = [*aims[:index], self._aim_at_room(index, aims), *aims[index + 1 :]]
                before, after = (self._cost(call, each[index]).seconds for each in (aims, trial))
                if after < before * (1 - WORTHWHILE) and self._fits(trial):
                    aims = trial
        return aims

    def _aim_at_room(self, index: int, aims: list[Aim]) -> Aim:
        call = self.calls[index]
        scale, kept = self.overshoot[call] + self.margin, call.graph.state_bytes()
        peak, held = room_for(index, self._costs(aims), self.around, self.limit)
        peak, held = (max(int(room / scale) - kept, 1) for room in (peak, held))
        return Aim(peak) if held >= peak else Aim(peak, held)

    def _fits(self, aims: list[Aim]) -> bool:
        return step_peak(self._costs(aims), self.around) <= self.limit

    def _costs(self, aims: list[Aim]) -> list[Cost]:
        pairs = list(zip(self.calls, aims, strict=True))
        costs = {pair: self._cost(*pair) for pair in dict.fromkeys(pairs)}
        return [costs[pair] for pair in pairs]

    def _cost(self, call: Call, aim: Aim) -> Cost:
        planned, built = call.graph.estimate(call.caps, aim)
        if built is not None:
            return built.cost
        peak = int(planned.peak * (self.overshoot[call] + self.margin))
        return Cost(peak, int(planned.held * (1 + self.margin)), planned.seconds)
