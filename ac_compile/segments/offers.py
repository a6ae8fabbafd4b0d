"""The options that a graph offers to the solver. `compile` and `explain` ask the same questions."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..graph import FASTEST, LEAN, LEANEST, LOWEST, Code, Cost, Limits
from ..step import Call, Option, Room, Segment
from ._torch.kept import example_of
from .failures import CannotCompile
from .graphs import PlannedGraph

HELD_LEVELS = 5
"""Between holding everything and nothing. Equal segments can mix two of them, so more would gain under 1%."""
HEAD_PARTS = (3, 6)
"""A loss head takes little longer within these parts of its usual peak. At twice its lowest it is still
quick, where the lowest plan itself may take one token at a time."""
ALIKE, WORTH_BUILDING = 1.1, 0.03
"""A plan of a menu has to be that much lower than any code, or else save that much of the first code's time.
So none is built for a rare batch that is very small."""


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
        between = [*self._lower_peaks(), LOWEST] if is_last else [*self._held_levels(LEANEST), LEAN, LEANEST]
        distinct = {(each.peak, each.held, each.seconds): each for each in self.planned(FASTEST, *between)}
        return list(distinct.values())

    def within(self, rooms: Sequence[Room]) -> Sequence[Option]:
        return self.planned(*(Limits(*room) for room in rooms), LEANEST)

    def few(self, is_last: bool) -> list[Limits]:
        """Both ends, and of the levels between them the one that gains most over a mix of the ends."""
        if is_last:
            return [FASTEST, *self._lower_peaks()]
        high, low, *levels = self.planned(FASTEST, LEAN, *self._held_levels(LEAN))
        price = (low.seconds - high.seconds) / max(high.held - low.held, 1)
        best = sorted(levels, key=lambda each: each.seconds + price * each.held)[:1]
        return [FASTEST, *(each.way for each in best), LEAN]

    def leanest(self) -> Sequence[Option]:
        return self.planned(LEAN, LEANEST) if self.least == LEANEST else self.planned(self.least)

    def _lower_peaks(self) -> list[Limits]:
        high, low = self.planned(FASTEST, LOWEST)
        # Where its weight's gradient is most of the lowest peak, twice that is hardly below the highest.
        still_quick = min(2 * low.peak, low.peak + (high.peak - low.peak) // HEAD_PARTS[0])
        peaks = (max(high.peak // parts, still_quick) for parts in HEAD_PARTS)
        return list(map(Limits, dict.fromkeys([*peaks, still_quick])))

    def _held_levels(self, least: Limits) -> list[Limits]:
        high, low = self.planned(FASTEST, least)
        step = (high.held - low.held) // HELD_LEVELS
        return [Limits(held=low.held + level * step) for level in range(1, HELD_LEVELS) if step > 0]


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

    def from_menu(self) -> Call:
        """A graph that is a whole step has all the room to itself, which a few plans would not use well."""
        if not self.sizes or self.kind.is_whole_step or self.kind.failure or not self.kind.menu.codes:
            return self
        return MenuCall(self.kind, self.sizes)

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


@dataclass(frozen=True)
class MenuCall(GraphCall):
    """A dynamic graph that offers only its menu. No search is made at these sizes."""

    def fastest(self) -> Option:
        return min(self._offered([FASTEST], is_last=False), key=lambda option: option.seconds)

    def options(self, is_last: bool) -> Sequence[Option]:
        return self._offered(self._menu_for(is_last), is_last)

    def within(self, rooms: Sequence[Room]) -> Sequence[Option]:
        return self.options(is_last=False)

    def leanest(self) -> Sequence[Option]:
        return [self.lowest()]

    def lowest(self) -> Option:
        existing = self._existing(self.kind.menu.codes)
        return min(existing, key=lambda each: (each.held, each.peak)) if existing else super().lowest()

    def build(self, option: Option, room: Room | None, negligible: float) -> Option:
        if isinstance(option.way, Code):
            return option
        menu, asked = self.kind.menu, option.way
        if asked is None:  # It is the step's only segment.
            fitting = [each for each in self.options(is_last=True) if room and each.peak <= room.peak]
            fastest = min(fitting, key=lambda each: each.seconds, default=None)
            return self.build(fastest, room, negligible) if fastest else self.lowest()
        with suppress(CannotCompile):
            menu.add(asked, menu.sizes, self.kind.ask(lambda graph: graph.as_planned(asked, menu.sizes)))
            return next(iter(self._existing([menu.answers[asked]])), None) or self.lowest()
        return self.lowest()

    @property
    def _where_planned(self) -> GraphCall:
        return GraphCall(self.kind, self.kind.menu.sizes)

    def _menu_for(self, is_last: bool) -> list[Limits]:
        menu = self.kind.menu
        if is_last not in menu.asked:
            menu.asked[is_last] = self._where_planned.few(is_last)
        return menu.asked[is_last]

    def _offered(self, asked: list[Limits], is_last: bool) -> list[Option]:
        """A plan that has not been built is taken to grow as the first code does."""
        menu = self.kind.menu
        existing = self._existing(menu.codes)
        missing = [limits for limits in asked if limits not in menu.answers]
        first = self._existing(menu.codes[:1])
        if not (missing and first) or self.kind.failure:
            return existing or [self.lowest()]
        growth = first[0].peak / max(menu.codes[0].cost.peak, 1)
        planned = [
            Option(int(growth * each.peak), int(growth * each.held), growth * each.seconds, way=each.way)
            for each in self._where_planned.planned(*missing)
        ]
        negligible = WORTH_BUILDING * menu.codes[0].cost.seconds

        def is_as_good(old: Option, new: Option) -> bool:
            is_as_low = old.peak <= ALIKE * new.peak if is_last else old.held <= ALIKE * new.held
            return is_as_low and old.seconds <= new.seconds + negligible

        return [*existing, *(new for new in planned if not any(is_as_good(old, new) for old in existing))]

    def _existing(self, codes: Sequence[Code]) -> list[Option]:
        """Their times are all told from the first code's, so that they compare."""
        first = self.kind.menu.codes[0]
        with suppress(CannotCompile):
            moved, *others = (self.kind.at(code, self.sizes) for code in (first, *codes))
            growth = moved.cost.peak / max(first.cost.peak, 1) if moved else 1.0
            fastest = growth * first.cost.seconds / first.plan.slowdown
            return [replace(built(code), seconds=fastest * code.plan.slowdown) for code in others if code]
        return []
