"""A joint graph's frontiers, one for each range of sizes, and choosing the range for a plan."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from .. import tiling
from ..budget import fits
from ..inductor import Totals
from ..joint import Tags, clean
from ..lift import Lifted, Target, lift
from ..plan import Plan
from ..planner import Planner, Timeline
from .caching import Code
from .describe import describe
from .frontier import Frontier
from .limits import LOWEST, UNLIMITED, Limits
from .pick import Pick
from .ranges import Caps, Range, Reach

FUSED_MARGIN = 0.02
"""What Inductor builds is often a little above the plan, and a miss costs a whole compilation."""


class Frontiers:
    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, target: Target, may_tile: bool = False
    ) -> None:
        clean(joint.graph, num_fwd_outputs)
        self.joint, self.num_fwd_outputs, self.target, self.may_tile = (
            joint,
            num_fwd_outputs,
            target,
            may_tile,
        )
        self.call = Range.of_call(joint.graph)
        self._frontiers: dict[str, Frontier] = {}

    def at(self, span: Range) -> Frontier:
        sizes = span.sizes()
        if (key := str(sizes.ranges)) not in self._frontiers:
            self._frontiers[key] = Frontier(
                self.joint, self.num_fwd_outputs, sizes, self.target, self.may_tile
            )
        return self._frontiers[key]

    def range_of(self, cover: Reach | Caps, limit: int = UNLIMITED) -> Range:
        if not isinstance(cover, Reach):
            return replace(self.call, caps=cover)
        if cover in (Reach.LEVELS, Reach.LEVELS_OR_MISS):
            return self.call.by_levels(lambda span: self._rough_peak(span) / limit)
        return self.call.by_powers() if cover is Reach.POWERS else self.call

    def pick(self, limits: Limits, asked: Limits, cover: Reach | Caps) -> tuple[Pick, Range]:
        """The planner is asked for less than `limits` once the compiler has overshot a plan."""
        span = self.range_of(cover, limits.peak)
        may_overshoot = self.target.fused and limits == Limits(limits.peak)
        if may_overshoot and not limits.admit(self.at(span).contest.planner.fastest):
            asked = replace(asked, peak=min(asked.peak, int(limits.peak * (1 - FUSED_MARGIN))))
        if cover in (Reach.LEVELS, Reach.LEVELS_OR_MISS) and not asked.admit(
            self.at(span).within(asked).schedule
        ):
            floor = self._lowest_peak(self.call)
            if fits(floor, asked.peak):
                span = span.shrunk(self._lowest_peak, asked.peak)
            else:
                reaches_up = cover is Reach.LEVELS_OR_MISS and not fits(floor, limits.peak)
                span = self.call.from_call_up() if reaches_up else self.call
        return self.at(span).within(asked), span

    def plan(self, limits: Limits, asked: Limits, cover: Reach | Caps) -> tuple[Pick, Code]:
        """A pick with the planner's figures for it. A reach is guarded from here on."""
        pick, span = self.pick(limits, asked, cover)
        if is_guarded := isinstance(cover, Reach) and cover is not Reach.CALL:
            span.guard()
        plan = self.describe(pick, span, limits, is_guarded)
        return pick, Code(
            plan, pick.cost, pick.cost, is_last_resort=not asked.admit(pick.cost), has_backward=True
        )

    def totals_at(self, pick: Pick, tags: Tags, caps: Caps) -> Totals | None:
        """Of the same ops in the same order at other sizes. None if they are lifted in another way there."""
        span = self.range_of(caps)
        if pick.lifted.joint is self.joint and tags is Tags.HINTS:
            lifted = self.at(span).contest.lifted
        else:
            sizes = tiling.TileSizes(span.sizes(), self.joint.graph) if pick.candidate else span.sizes()
            lifted = lift(pick.lifted.joint, self.num_fwd_outputs, sizes, self.target, tags)
        if _wiring(lifted) != _wiring(pick.lifted):
            return None
        return _totals(Planner(lifted.problem).simulator.simulate(pick.schedule.order))

    def describe(self, pick: Pick, span: Range, limits: Limits, is_guarded: bool) -> Plan:
        notes, fastest = tuple(span.notes(is_guarded)), None
        if limits.tags is Tags.HINTS:
            fastest = self.at(span).contest.planner.fastest.seconds
            if self.may_tile:
                notes = *tiling.notes(self.joint, self.num_fwd_outputs, span.sizes()), *notes
        return describe(pick, notes, fastest, sum(each.solve_seconds for each in self._frontiers.values()))

    def _lowest_peak(self, span: Range) -> int:
        return self.at(span).within(LOWEST).schedule.peak

    def _rough_peak(self, span: Range) -> int:
        """With nothing recomputed, and without running kernels to learn their scratch space."""
        lifted = lift(
            self.joint, self.num_fwd_outputs, span.sizes(), replace(self.target, probes=False), Tags.HINTS
        )
        return Planner(lifted.problem).plain.peak


def _totals(timeline: Timeline) -> Totals:
    peak, forward = timeline.schedule.peak, timeline.heights[: timeline.boundary]
    return Totals(peak, timeline.schedule.held, peak - int(forward.max()))


def _wiring(lifted: Lifted) -> list[object]:
    return [(node, op.reads, op.writes) for node, op in zip(lifted.op_nodes, lifted.problem.ops, strict=True)]
