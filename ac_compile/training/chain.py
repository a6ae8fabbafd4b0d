"""The memory of a step that is one graph cut into sections, worked out from the graph alone.

Each section is a link with a few plans on offer. Even if each holds nothing but its output, those outputs
may be too many. A row of links then keeps only as many as there are slots, and makes the others again when
the backward needs them. `compile` and `explain` both choose by this arithmetic.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import fx

from ..graph import FASTEST, LEAN, LEANEST, LOWEST, Cost, Limits
from ..joint import leaves
from . import binomial
from ._torch.cutting import Section
from ._torch.kept import example_of
from .sharing import Surroundings, heights, seconds_of, step_peak, with_few_plans

Measure = Callable[[torch.Tensor], int]
Offers = dict[Limits, Cost]
"""What one graph answers to each of these limits. Links of one graph share the object."""
HELD_LEVELS = 5
"""Between holding everything and nothing. Links can mix two of them, so more would gain under 1%."""
HEAD_PARTS = 4
"""A loss head takes next to no longer within this part of its usual peak. At twice its lowest it is still
quick, where the lowest plan itself may take one token at a time."""
SLACK = 2**14
"""Bytes, for the loss and its gradient, and for generators' states while a link runs again."""


@dataclass(frozen=True)
class Link:
    """What a section's own plans do not count."""

    left: int
    """The gradients that it alone makes, which stay until the step ends."""
    passing: int
    """Other gradients, and returned tensors, that are there during its backward."""
    handed_on: int
    """Its output, if only the next link reads that and it can be made again. Otherwise 0."""
    forward_seconds: float = 0.0
    state: int = 0
    """What is kept so that it can run again."""


@dataclass(frozen=True)
class Arrangement:
    asked: tuple[Limits, ...]
    """For each link, which of its offers it runs."""
    slots: int | None
    """For the row's outputs. With None, all are kept."""
    cost: Cost


def sizes_of(nodes: Collection[Any], bytes_of: Measure, only_gradients: bool = False) -> list[int]:
    """Of the tensors that these nodes of Dynamo's stand for."""
    tensors = (x for x in leaves([*map(example_of, nodes)]) if isinstance(x, torch.Tensor))
    return [bytes_of(x) for x in tensors if x.requires_grad or not only_gradients]


def links_of(sections: Sequence[Section], returned: Collection[fx.Node], bytes_of: Measure) -> list[Link]:
    """Whoever knows that a section cannot run twice has to clear its `handed_on`."""

    def size(nodes: Collection[fx.Node], only_gradients: bool = False) -> int:
        return sum(sizes_of(nodes, bytes_of, only_gradients))

    born = {node: at for at, section in enumerate(sections) for node in section.outputs}
    readers: dict[fx.Node, list[int]] = {node: [] for node in born}
    for at, section in enumerate(sections):
        for node in section.inputs:
            readers.setdefault(node, []).append(at)
    left, passing = [0] * len(sections), [0] * len(sections)
    for node, places in readers.items():
        made, gradient = born.get(node, -1), size([node], only_gradients=True)
        if node in returned:
            places = [*places, len(sections)]
            passing[: max(made, 0)] = (each + size([node]) for each in passing[: max(made, 0)])
        if made < 0 and len(places) == 1:
            left[places[0]] += gradient
            continue
        # Autograd may add a second reader's share out of place.
        for at in (*range(made + 1, places[-1]), *places[:-1]) if gradient else ():
            passing[at] += gradient

    def handed_on(at: int, section: Section) -> int:
        if len(section.outputs) != 1 or readers[output := section.outputs[0]] != [at + 1]:
            return 0
        return size([output]) if output not in returned and section.makes_its_outputs else 0

    return [Link(left[at], passing[at], handed_on(at, each)) for at, each in enumerate(sections)]


def plain_cost(section: Section, bytes_of: Measure) -> Cost:
    """At most, for a section with no backward."""
    return Cost(sum(sizes_of(section.nodes, bytes_of)), sum(sizes_of(section.outputs, bytes_of)), 0.0)


def offers_of(costs: Callable[..., list[Cost]], is_last: bool) -> Offers:
    """What the last link holds is in no other's way."""
    high, low = costs(FASTEST, LOWEST if is_last else LEANEST)
    if is_last:
        asked = [FASTEST, Limits(max(high.peak // HEAD_PARTS, 2 * low.peak)), Limits(2 * low.peak), LOWEST]
    else:
        step = (high.held - low.held) // HELD_LEVELS
        levels = (Limits(held=low.held + level * step) for level in range(1, HELD_LEVELS) if step > 0)
        asked = [FASTEST, *levels, LEAN, LEANEST]
    return dict(zip(asked, costs(*asked), strict=True))


@dataclass(frozen=True)
class Chain:
    links: Sequence[Link]
    throughout: int = 0
    at_the_end: int = 0
    """Two amounts that no link causes."""

    @cached_property
    def row(self) -> range:
        """The most links in a row whose outputs can be made again."""
        runs = groupby(range(len(self.links)), lambda at: self.links[at].handed_on > 0)
        longest = max(([*run] for can_drop, run in runs if can_drop), key=len, default=[])
        return range(longest[0], longest[-1] + 1) if longest else range(0)

    @property
    def _extremes(self) -> tuple[int | None, ...]:
        """Of the number of slots. Dropping outputs takes some memory too, so either may be lower."""
        return (None, binomial.fewest_slots(len(self.row))) if self.row else (None,)

    @property
    def _base(self) -> int:
        return self.throughout + sum(link.state for link in self.links)

    def gradients_after(self) -> list[int]:
        """For each link, and then for none, the gradients that are finished when its backward begins."""
        *later, everything = accumulate((link.left for link in reversed(self.links)), initial=0)
        return [*reversed(later), everything]

    def dropped(self, slots: int | None) -> list[int]:
        """Before each link, the least that has been dropped of what the earlier ones hold."""
        sizes = [link.handed_on * (at in self.row) for at, link in enumerate(self.links)]
        kept = sum(sizes) if slots is None else slots * max(sizes)
        return [max(below - kept, 0) for below in accumulate(sizes[:-1], initial=0)]

    def below(self, costs: Sequence[Cost], slots: int | None) -> list[int]:
        """What is held as each link's forward begins."""
        held = accumulate((cost.held for cost in costs), initial=self._base)
        return [total - dropped for total, dropped in zip(held, self.dropped(slots), strict=False)]

    def around(self, costs: Sequence[Cost], slots: int | None) -> Surroundings:
        base, (*gradients, everything) = self._base, self.gradients_after()
        during = [
            base + link.passing + finished - dropped
            for link, finished, dropped in zip(self.links, gradients, self.dropped(slots), strict=True)
        ]
        between = [base + everything + self.at_the_end, *during]
        if slots is not None:
            # A backward that runs other links first holds its incoming gradient, and all that it saved.
            highest = max(costs[at].peak - costs[at].past_forward for at in self.row)
            for at in self.row[1:]:
                during[at] += max(self.links[at].handed_on + costs[at].held + highest - costs[at].peak, 0)
        return Surroundings(tuple(during), tuple(between))

    def cost(self, costs: Sequence[Cost], slots: int | None) -> Cost:
        held = sum(cost.held + link.state for cost, link in zip(costs, self.links, strict=True))
        peak = step_peak(costs, self.around(costs, slots))
        return Cost(peak, held - self.dropped(slots)[-1], seconds_of(costs) + self.rerun_seconds(slots))

    def rerun_seconds(self, slots: int | None) -> float:
        if slots is None:
            return 0.0
        mean = sum(self.links[at].forward_seconds for at in self.row) / len(self.row)
        return binomial.reruns(len(self.row), slots) * mean

    def peak_place(self, costs: Sequence[Cost], slots: int | None) -> int:
        """The link that runs at the peak, or the first if that is where the step ends."""
        found = heights(costs, self.around(costs, slots))
        return max(found.index(max(found)) - 1, 0) // 2

    def peaks_at_the_end(self, costs: Sequence[Cost], slots: int | None) -> bool:
        end, *others = heights(costs, self.around(costs, slots))
        return end > max(others)

    def notes(self, slots: int | None) -> list[str]:
        if slots is None:
            return []
        times = binomial.reruns(len(self.row), slots) / len(self.row)
        return [
            f"only {slots} of {len(self.row)} blocks' outputs are held at a time, and making the "
            f"others again takes {times:.1f} more forwards"
        ]

    def lowest(self, offers: Sequence[Offers]) -> Arrangement:
        floor = self.floor(offers)
        return self.within(offers, Limits(floor.cost.peak)) or floor

    def floor(self, offers: Sequence[Offers]) -> Arrangement:
        """The lowest peak, with no thought of time."""
        found = (
            self.arranged(offers, _leanest(offers, style), slots)
            for style in (LEAN, LEANEST)
            for slots in self._extremes
        )
        return min(found, key=lambda each: each.cost.peak)

    def least_peak(self, costs: Sequence[Cost]) -> int:
        return min(step_peak(costs, self.around(costs, slots)) for slots in self._extremes)

    def leanest(self, offers: Sequence[Offers]) -> Arrangement:
        return self.arranged(offers, _leanest(offers, LEANEST), None)

    def within(self, offers: Sequence[Offers], limits: Limits) -> Arrangement | None:
        """The fastest that is found."""
        nested = (self._nested(offers, limits, style) for style in (LEAN, LEANEST) if self.row)
        found = filter(None, (self._shared_out(offers, limits, None), *nested))
        return min(found, key=lambda each: each.cost.seconds, default=None)

    def arranged(self, offers: Sequence[Offers], asked: Sequence[Limits], slots: int | None) -> Arrangement:
        return Arrangement(tuple(asked), slots, self.cost(costs_in(offers, asked), slots))

    def _nested(self, offers: Sequence[Offers], limits: Limits, style: Limits) -> Arrangement | None:
        """With as many slots as fit. The row's links all run one kind of plan, as any may run in another."""
        asked, choices = _leanest(offers, style), range(binomial.fewest_slots(len(self.row)), len(self.row))
        fitting = bisect_left(
            choices, True, key=lambda slots: not limits.admit(self.arranged(offers, asked, slots).cost)
        )
        left = [{key: offers[at][key]} if at in self.row else offers[at] for at, key in enumerate(asked)]
        return self._shared_out(left, limits, choices[fitting - 1]) if fitting else None

    def _shared_out(self, offers: Sequence[Offers], limits: Limits, slots: int | None) -> Arrangement | None:
        around = self.around(costs_in(offers, _leanest(offers, LEANEST)), slots)
        ballast = max(limits.peak - limits.held, 0)
        around = replace(around, between=(*around.between[:-1], around.between[-1] + ballast))
        lists = {id(each): list(each.values()) for each in offers}
        if not (costs := with_few_plans([lists[id(each)] for each in offers], around, limits.peak)):
            return None
        keys = (list(each)[lists[id(each)].index(cost)] for each, cost in zip(offers, costs, strict=True))
        return self.arranged(offers, list(keys), slots)


def _leanest(offers: Sequence[Offers], style: Limits) -> list[Limits]:
    return [style if style in each else min(each, key=lambda key: each[key].peak) for each in offers]


def costs_in(offers: Sequence[Offers], asked: Sequence[Limits]) -> list[Cost]:
    return [each[key] for each, key in zip(offers, asked, strict=True)]
