"""A traced step as the segments that `compile` would run. The same solver plans them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from itertools import compress

import torch

from ..budget import fits
from ..graph import (
    AS_TAGGED,
    FASTEST,
    LEANEST,
    LOWEST,
    UNBUDGETED,
    CompiledGraph,
    Cost,
    Frontier,
    Limits,
    Pick,
)
from ..graph.frontiers import Frontiers
from ..graph.limits import UNLIMITED
from ..inductor import is_padded_on_gpu
from ..joint import ops
from ..segments.forecast import SLACK, Link, outline_of
from ..segments.offers import PlanOffer, limits_for, option_of
from ..step import Fixed, Host, Offer, Option, Outline, Room, StepPlan, solver
from ..watch import Sharding
from .curve import budgets_between, sketch, undominated
from .holdings import Parallel

OVERSHOOT = 0.07
"""Of a lowest plan's peak, less its gradients. It covers the rehearsals in scripts/bench_explain.py."""
QUANTIZED = 0.06
"""Of a lowest plan's peak. It covers what bitsandbytes' layers take beyond ours, in the same script."""
AROUND_A_SHARDED_HEAD = 2
"""Tensors like the last block's output. FSDP's hooks leave the stem and the last norm apart from the graphs
that follow them, and what each hands on is then held."""


@dataclass(frozen=True, eq=False)
class Part(PlanOffer):
    """A graph with a backward. It may serve many stages. Each option's way is the limits that it answers."""

    graph: CompiledGraph
    frontiers: Frontiers
    is_weight: tuple[bool, ...]
    """For each placeholder of the joint graph."""
    block: str = ""
    """The module that it was traced from."""
    is_last: bool = True
    _built: dict[Limits, Cost] = field(default_factory=dict)

    @property
    def frontier(self) -> Frontier:
        return self.frontiers.at(self.frontiers.call)

    @property
    def least(self) -> Limits:
        return LOWEST if self.is_last else LEANEST

    def planned(self, *asked: Limits) -> list[Option]:
        return [option_of(self._cost(limits), limits) for limits in asked]

    def usual(self) -> Option:
        return self.planned(UNBUDGETED)[0]

    def lowest(self) -> Option:
        return self.planned(self.least)[0]

    def slowdown(self, built: Option) -> float:
        return built.seconds / self.fastest().seconds

    def build(self, option: Option, room: Room | None, negligible: float) -> Option:
        asked = option.way
        if isinstance(asked, Limits) and max(asked.peak, asked.held) < UNLIMITED:
            return option  # It was searched for within a room of its own already.
        limits = limits_for(option, room)
        (found,) = self.planned(limits)
        is_lowest = self.frontier.within(limits) is self.frontier.within(self.least)
        if is_lowest or not fits(found.peak, limits.peak):
            found = self.lowest()
        return min(found, option, key=lambda each: each.seconds) if option.way else found

    @cached_property
    def forward_share(self) -> float:
        usual = self.frontier.within(UNBUDGETED)
        return forward_seconds(usual) / (usual.schedule.seconds or 1.0)

    def _cost(self, limits: Limits) -> Cost:
        """Code that is over another plan is made again for less. The lowest have no such way out."""
        if limits not in (LOWEST, LEANEST):
            return self.frontier.within(limits).cost
        if limits not in self._built:
            self._built[limits] = self._as_built(limits)
        return self._built[limits]

    def _as_built(self, limits: Limits) -> Cost:
        """Inductor writes code only for a device that is here."""
        if self.frontiers.target.probes:
            cost = self.graph.read_back(limits)
            more = int(QUANTIZED * cost.peak) * any(x.dtype == torch.uint8 for x in self._weights())
            return replace(cost, peak=cost.peak + more, past_forward=cost.past_forward + more)
        pick = self.frontier.within(limits)
        problem, cost = pick.lifted.problem, pick.cost
        overshoot = int(OVERSHOOT * (cost.peak - problem.size_of(problem.ops[-1].reads)))
        peak = cost.peak + overshoot + self._padding()
        return replace(cost, peak=peak, past_forward=cost.past_forward + overshoot)

    def _padding(self) -> int:
        """A GPU's graph has a padded copy of an odd matrix, such as GPT-2's head."""
        return sum(x.nbytes for x in self._weights() if x.is_cpu and is_padded_on_gpu(x))

    def _weights(self) -> list[torch.Tensor]:
        given = compress(self.frontiers.joint.graph.find_nodes(op="placeholder"), self.is_weight)
        return [tensor for node in given for tensor in ops.tensors_of(node)]


@dataclass(frozen=True)
class Stage:
    part: Part | None
    block: str = ""
    link: Link = Link()  # noqa: RUF009
    doubled: Link = Link()  # noqa: RUF009
    """For twice the batch."""
    plainly: Option = Option(0, 0)  # noqa: RUF009
    """If it has no backward."""

    def link_at(self, scale: float) -> Link:
        pairs = zip(astuple(self.link)[:5], astuple(self.doubled), strict=False)
        left, passing, handed_on, movable, idle = (
            round(once + (twice - once) * (scale - 1)) for once, twice in pairs
        )
        return replace(
            self.link,
            left=left,
            passing=passing,
            handed_on=handed_on,
            idle=idle,
            movable=movable if self.part else None,
        )


def forward_seconds(pick: Pick) -> float:
    seconds = [pick.lifted.problem.ops[op].seconds for op in pick.schedule.order]
    return pick.schedule.seconds * sum(seconds[: pick.timeline.boundary]) / (sum(seconds) or 1.0)


def cost_of(plan: StepPlan) -> Cost:
    return Cost(plan.peak, plan.below[-1], plan.seconds)


class Stages:
    """Of a graph that is cut into sections."""

    slack = SLACK

    def __init__(self, stages: Sequence[Stage], parallel: Parallel, sharding: Sharding, host: Host) -> None:
        self.stages, self.parallel, self.sharding, self.host = stages, parallel, sharding, host
        self.parts = [*dict.fromkeys(stage.part for stage in stages if stage.part)]

    @cached_property
    def outline(self) -> Outline:
        return self.outline_at(1)

    def outline_at(self, scale: float) -> Outline:
        throughout = self.sharding.throughout + self.slack
        outline = outline_of(self.links_at(scale), self._offers, throughout, self.sharding.at_ends)
        return replace(outline, host=self.host)

    def links_at(self, scale: float) -> list[Link]:
        """Under FSDP each block is a graph of its own, and so keeps its input."""
        links, is_sharded = [], self.parallel.shards > 1
        for stage in self.stages:
            link, shards = stage.link_at(scale), self.parallel.shards if stage.block else 1
            left = 0 if self.parallel.optimizer_in_backward else -(-link.left // shards)
            link = replace(link, left=left)
            link = replace(link, handed_on=0, idle=0) if is_sharded else link
            links.append(replace(link, forward_share=stage.part.forward_share) if stage.part else link)
        if is_sharded and len(links) > 1:
            # Its graphs are called apart, so autograd may add a tied weight's shares out of place.
            # `copied` is two of those.
            links[0] = replace(links[0], passing=links[0].passing + links[-2].copied // 2)
            more = round(AROUND_A_SHARDED_HEAD * scale * self.stages[-2].plainly.held)
            links[-1] = replace(links[-1], passing=links[-1].passing + more)
        return links

    def picks(self, plan: StepPlan) -> list[Pick | None]:
        pairs = zip(self.stages, plan.options, strict=True)
        return [stage.part.frontier.within(option.way) if stage.part else None for stage, option in pairs]

    @cached_property
    def usual(self) -> StepPlan:
        return solver.usual(self.outline)

    @cached_property
    def fastest_seconds(self) -> float:
        return sum(s.part.frontier.contest.planner.fastest.seconds for s in self.stages if s.part) or 1.0

    @cached_property
    def lowest(self) -> StepPlan:
        return solver.choose(self.outline, (floor := solver.lowest(self.outline)).peak) or floor

    @property
    def floor(self) -> StepPlan:
        """As low. With offload it is not also the quickest, which takes a search of its own."""
        return solver.lowest(self.outline) if self.outline.host.nbytes else self.lowest

    @property
    def leanest(self) -> StepPlan:
        """The plans that reach furthest as the step grows."""
        return solver.each_on(self.outline, lambda offer: offer.lowest())

    def within(self, limit: int | None) -> StepPlan:
        """The lowest, if none is."""
        if limit is None:
            return self.all_within(AS_TAGGED)
        found = solver.solve(self.outline, limit)
        return found if found.fits else self.lowest

    def curve(self, chosen: StepPlan) -> list[Cost]:
        high, low = cost_of(self.all_within(FASTEST)), cost_of(self.floor)
        outline = self._with_known_options(chosen) if self.host.nbytes else self.outline
        between = (solver.choose(outline, budget) for budget in budgets_between(high.peak, low.peak))
        return undominated(
            [high, cost_of(chosen), *map(cost_of, filter(None, between))], low, cost_of(chosen)
        )

    def all_within(self, limits: Limits) -> StepPlan:
        options = (
            each.planned(limits)[0] if isinstance(each, Part) else each.usual() for each in self._offers
        )
        return StepPlan(self.outline, tuple(options))

    def _with_known_options(self, chosen: StepPlan) -> Outline:
        """With offload each budget would take searches of its own. For a curve, mixes of a few plans do."""
        menus = {offer: [*offer.options(offer not in self._offers[:-1])] for offer in self._offers}
        for offer, option in zip(self._offers, chosen.options, strict=True):
            menus[offer].append(option.on_device)
        fixed = {offer: Fixed(*dict.fromkeys(menu)) for offer, menu in menus.items()}
        segments = tuple(replace(segment, offer=fixed[segment.offer]) for segment in self.outline.segments)
        return replace(self.outline, segments=segments)

    @cached_property
    def _offers(self) -> list[Offer]:
        offers: list[Offer] = [stage.part or Fixed(stage.plainly) for stage in self.stages]
        if len(offers) > 1 and self.parallel.shards > 1:  # FSDP's hooks see the logits, so they exist whole.
            offers[-1] = offers[-1] if offers[-1] in offers[:-1] else Fixed(offers[-1].usual())
        return offers


class OneGraph(Stages):
    """Its plan is searched for as a whole."""

    slack = 0

    def __init__(self, part: Part, parallel: Parallel, sharding: Sharding) -> None:
        super().__init__([Stage(part)], parallel, Sharding(sharding.throughout + sharding.at_ends), Host())
        self._frontier = part.frontier

    @cached_property
    def lowest(self) -> StepPlan:
        return solver.lowest(self.outline)

    def within(self, limit: int | None) -> StepPlan:
        return super().within(limit) if fits(self.lowest.peak, limit) else self.lowest

    def curve(self, chosen: StepPlan) -> list[Cost]:
        (pick,) = filter(None, self.picks(chosen))
        options = (option_of(Cost.of(schedule), None) for schedule in sketch(self._frontier, pick))
        found = [cost_of(StepPlan(self.outline, (option,))) for option in options]
        return undominated(found, cost_of(self.lowest), cost_of(chosen))
