"""A traced step as the graphs that `compile` would run, and the plans that they have together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from itertools import compress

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
from ..inductor import is_padded_on_gpu
from ..joint import ops
from ..training.chain import SLACK, Arrangement, Chain, Link, Offers, costs_in, offers_of
from ..training.sharded import Sharding
from .curve import budgets_between, sketch, undominated
from .holdings import Parallel

OVERSHOOT = 1 / 8
"""Of a lowest plan's peak, less its gradients. It covers the rehearsals in docs/figures.md."""
AROUND_A_SHARDED_HEAD = 2
"""Tensors like the last block's output. FSDP's hooks leave the stem and the last norm apart from the graphs
that follow them, and what each hands on is then held."""


@dataclass(frozen=True, eq=False)
class Part:
    """A graph with a backward. It may serve many stages."""

    graph: CompiledGraph
    frontiers: Frontiers
    is_weight: tuple[bool, ...]
    """For each placeholder of the joint graph."""
    block: str = ""
    """The module that it was traced from."""
    _built: dict[Limits, Cost] = field(default_factory=dict)

    @property
    def frontier(self) -> Frontier:
        return self.frontiers.at(self.frontiers.call)

    def cost(self, limits: Limits) -> Cost:
        """Code that is over another plan is made again for less. The lowest have no such way out."""
        if limits not in (LOWEST, LEANEST):
            return Cost.of(self.frontier.within(limits).schedule)
        if limits not in self._built:
            self._built[limits] = self._as_built(limits)
        return self._built[limits]

    def _as_built(self, limits: Limits) -> Cost:
        """Inductor writes code only for a device that is here."""
        if self.frontiers.target.probes:
            return self.graph.read_back(limits)
        pick = self.frontier.within(limits)
        problem, cost = pick.lifted.problem, Cost.of(pick.schedule)
        overshoot = int(OVERSHOOT * (cost.peak - problem.size_of(problem.ops[-1].reads)))
        return replace(cost, peak=cost.peak + overshoot + self._padding(), past_forward=overshoot)

    def _padding(self) -> int:
        """A GPU's graph has a padded copy of an odd matrix, such as GPT-2's head."""
        given = compress(self.frontiers.joint.graph.find_nodes(op="placeholder"), self.is_weight)
        return sum(
            x.nbytes for node in given for x in ops.tensors_of(node) if x.is_cpu and is_padded_on_gpu(x)
        )


@dataclass(frozen=True)
class Stage:
    part: Part | None
    block: str = ""
    link: Link = Link(0, 0, 0)  # noqa: RUF009
    doubled: Link = Link(0, 0, 0)  # noqa: RUF009
    """For twice the batch."""
    plainly: Cost = Cost(0, 0, 0.0)  # noqa: RUF009
    """If it has no backward."""

    def link_at(self, scale: float) -> Link:
        pairs = zip(astuple(self.link)[:3], astuple(self.doubled), strict=False)
        left, passing, handed_on = (round(once + (twice - once) * (scale - 1)) for once, twice in pairs)
        return replace(self.link, left=left, passing=passing, handed_on=handed_on)


@dataclass(frozen=True)
class Planned:
    picks: Sequence[Pick | None]
    costs: Sequence[Cost]
    slots: int | None
    cost: Cost


def forward_seconds(pick: Pick) -> float:
    seconds = [pick.lifted.problem.ops[op].seconds for op in pick.schedule.order]
    return pick.schedule.seconds * sum(seconds[: pick.timeline.boundary]) / (sum(seconds) or 1.0)


class Stages:
    """Of a graph that is cut into sections."""

    slack = SLACK

    def __init__(self, stages: Sequence[Stage], parallel: Parallel, sharding: Sharding) -> None:
        self.stages, self.parallel, self.sharding = stages, parallel, sharding
        self.parts = [*dict.fromkeys(stage.part for stage in stages if stage.part)]

    @cached_property
    def chain(self) -> Chain:
        return self.chain_at(1)

    def chain_at(self, scale: float) -> Chain:
        """Under FSDP each block is a graph of its own, and so keeps its input."""
        links, is_sharded = [], self.parallel.shards > 1
        for stage in self.stages:
            link, shards = stage.link_at(scale), self.parallel.shards if stage.block else 1
            handed_on, seconds = 0 if is_sharded else link.handed_on, self._forward_seconds[stage.part]
            links.append(
                replace(link, left=-(-link.left // shards), handed_on=handed_on, forward_seconds=seconds)
            )
        if is_sharded and len(links) > 1:
            more = round(AROUND_A_SHARDED_HEAD * scale * self.stages[-2].plainly.held)
            links[-1] = replace(links[-1], passing=links[-1].passing + more)
        return Chain(links, self.sharding.throughout + self.slack, self.sharding.at_ends)

    @cached_property
    def usual(self) -> Planned:
        return self.all_within(UNBUDGETED)

    @cached_property
    def fastest_seconds(self) -> float:
        return sum(s.part.frontier.contest.planner.fastest.seconds for s in self.stages if s.part) or 1.0

    @cached_property
    def lowest(self) -> Planned:
        return self._arranged(self.chain.lowest(self._offers))

    @property
    def leanest(self) -> Planned:
        """The plans that reach furthest as the step grows."""
        return self._arranged(self.chain.leanest(self._offers))

    def within(self, limit: int | None) -> Planned:
        """The lowest, if none is."""
        if limit is None:
            return self.all_within(AS_TAGGED)
        found = self.chain.within(self._offers, Limits(limit))
        return self._arranged(found) if found else self.lowest

    def curve(self, chosen: Planned) -> list[Cost]:
        high, low = self.all_within(FASTEST).cost, self.lowest.cost
        between = (self.within(budget).cost for budget in budgets_between(high.peak, low.peak))
        return undominated([high, chosen.cost, *between], low, chosen.cost)

    def all_within(self, limits: Limits) -> Planned:
        picks = [stage.part.frontier.within(limits) if stage.part else None for stage in self.stages]
        costs = [stage.part.cost(limits) if stage.part else stage.plainly for stage in self.stages]
        return Planned(picks, costs, None, self.chain.cost(costs, None))

    @cached_property
    def _forward_seconds(self) -> dict[Part | None, float]:
        return {None: 0.0} | {part: forward_seconds(part.frontier.within(UNBUDGETED)) for part in self.parts}

    @cached_property
    def _offers(self) -> list[Offers]:
        def costs(part: Part, *asked: Limits) -> list[Cost]:
            return list(map(part.cost, asked))

        def offered(part: Part) -> Offers:
            is_last = all(stage.part is not part for stage in self.stages[:-1])
            if is_last and self.parallel.shards > 1:  # FSDP's hooks see the logits, so they exist whole.
                return {UNBUDGETED: part.cost(UNBUDGETED)}
            return offers_of(partial(costs, part), is_last)

        offers = {part: offered(part) for part in self.parts}
        return [offers[stage.part] if stage.part else {FASTEST: stage.plainly} for stage in self.stages]

    def _arranged(self, found: Arrangement) -> Planned:
        pairs = zip(self.stages, found.asked, strict=True)
        picks = [stage.part.frontier.within(asked) if stage.part else None for stage, asked in pairs]
        return Planned(picks, costs_in(self._offers, found.asked), found.slots, found.cost)


class OneGraph(Stages):
    """Its plan is searched for as a whole."""

    slack = 0

    def __init__(self, part: Part, parallel: Parallel, sharding: Sharding) -> None:
        super().__init__([Stage(part)], parallel, Sharding(sharding.throughout + sharding.at_ends))
        self._frontier = part.frontier

    @cached_property
    def lowest(self) -> Planned:
        return self.all_within(LOWEST)

    @property
    def leanest(self) -> Planned:
        return self.lowest

    def within(self, limit: int | None) -> Planned:
        if not fits(self.lowest.cost.peak, limit):
            return self.lowest
        found = self.all_within(Limits.of(limit and limit - self.sharding.throughout))
        return found if fits(found.cost.peak, limit) and found.picks != self.lowest.picks else self.lowest

    def curve(self, chosen: Planned) -> list[Cost]:
        (pick,) = filter(None, chosen.picks)
        found = (self.chain.cost([Cost.of(schedule)], None) for schedule in sketch(self._frontier, pick))
        return undominated(list(found), self.lowest.cost, chosen.cost)
