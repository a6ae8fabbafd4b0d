"""The options that a graph offers to the solver. `compile` and `explain` ask the same questions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ..graph import FASTEST, LEAN, LEANEST, LOWEST, Code, Cost, Limits
from ..step import Call, Option, Room, Segment
from ._torch.kept import example_of
from .failures import CannotCompile
from .graphs import PlannedGraph

HELD_LEVELS = 5
"""Between holding everything and nothing. Equal segments can mix two of them, so more would gain under 1%."""
HEAD_PARTS = 4
"""A loss head takes next to no longer within this part of its usual peak. At twice its lowest it is still
quick, where the lowest plan itself may take one token at a time."""


def option_of(cost: Cost, way: Any) -> Option:
    return Option(cost.peak, cost.held, cost.seconds, cost.past_forward, way)


def built(code: Code) -> Option:
    return option_of(code.cost, code)


def limits_for(option: Option, room: Room | None) -> Limits:
    if room is None:
        return option.way
    return Limits(room.peak) if room.held >= room.peak else Limits(*room)


class PlanOffer:
    """Until an option is built, its way is the limits that it answers."""

    needs_building = True

    @property
    def least(self) -> Limits:
        """What its lowest option answers."""
        raise NotImplementedError

    def planned(self, *asked: Limits) -> list[Option]:
        raise NotImplementedError

    def fastest(self) -> Option:
        return self.planned(FASTEST)[0]

    def options(self, is_last: bool) -> Sequence[Option]:
        high, low = self.planned(FASTEST, LOWEST if is_last else LEANEST)
        if is_last:
            between = [Limits(max(high.peak // HEAD_PARTS, 2 * low.peak)), Limits(2 * low.peak), LOWEST]
        else:
            step = (high.held - low.held) // HELD_LEVELS
            levels = [Limits(held=low.held + level * step) for level in range(1, HELD_LEVELS) if step > 0]
            between = [*levels, LEAN, LEANEST]
        distinct = {(each.peak, each.held, each.seconds): each for each in self.planned(FASTEST, *between)}
        return list(distinct.values())

    def leanest(self) -> Sequence[Option]:
        return self.planned(LEAN, LEANEST) if self.least == LEANEST else self.planned(self.least)


@dataclass(frozen=True)
class GraphCall(Call, PlanOffer):
    """A graph at some sizes. Once it has failed to build an option, it offers only its lowest."""

    kind: PlannedGraph
    can_be_remade: bool = field(default=False, compare=False)
    """Whether only the next segment reads its output, and it may run again for that."""

    @property
    def is_compiled(self) -> bool:
        return True

    @property
    def least(self) -> Limits:
        return self.kind.least

    def as_segment(self, around: int, after: int) -> Segment:
        if not self.can_be_remade:
            return Segment(self, around, after)
        bytes_of = self.kind.kept.measure_at(dict(self.sizes))
        state = bytes_of(torch.get_rng_state()) if self.kind.is_random else 0
        return Segment(self, around, after, bytes_of(example_of(self.kind.kept.outputs[0])), state=state)

    def planned(self, *asked: Limits) -> list[Option]:
        if not self.kind.failure:
            with suppress(CannotCompile):
                costs = self.kind.ask(lambda compiled: compiled.costs(self.sizes, *asked))
                return list(map(option_of, costs, asked))
        return [self.lowest()] * len(asked)

    def usual(self) -> Option:
        return option_of(self.kind.ask(lambda compiled: compiled.unbudgeted(self.sizes)), None)

    def lowest(self) -> Option:
        return built(self.kind.lowest(self.sizes))

    def slowdown(self, built: Option) -> float:
        return built.way.plan.slowdown

    def build(self, option: Option, room: Room | None, negligible: float) -> Option:
        if not self.kind.failure:
            with suppress(CannotCompile):
                return built(self.kind.within(limits_for(option, room), self.sizes, negligible))
        return self.lowest()
