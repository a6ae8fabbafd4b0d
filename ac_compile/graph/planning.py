"""From a joint graph and a budget to a decision: the shapes covered, the schedule and its Plan."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from torch import fx

from ..budget import Budget
from ..joint import clean
from ..joint._torch import aot
from ..joint.tags import warn_of_offloading
from ..lift import Tags, Target, lift
from ..plan import Plan
from ..planner import Planner
from .describe import describe
from .frontier import Choice, Chooser
from .holding import as_annotated
from .ranges import Shapes

# What Inductor builds is often a little above the plan, and a miss costs a whole compilation.
FUSED_MARGIN = 0.02


@dataclass(frozen=True)
class Request:
    budget: Budget
    target: Target
    tiling: bool = False
    margin: float = 0.0
    """The share of the budget to leave unused, after the compiler overshot an earlier plan."""
    last_resort: bool = False
    """Take the lowest plan for this very call, whatever the budget."""
    runs_on_miss: bool = False


@dataclass(frozen=True)
class Decision:
    choice: Choice
    plan: Plan
    is_lowest: bool
    """No other plan would take less memory."""


def decide(joint: fx.GraphModule, num_fwd_outputs: int, request: Request) -> Decision:
    """The plan may be over its budget; the caller decides what to do about that."""
    start = time.perf_counter()
    clean(joint.graph, num_fwd_outputs)
    if aot.is_nested_region(joint.graph):
        request = replace(request, budget=Budget())  # The calling graph's plan counts what it saves.
    elif not request.margin and not request.last_resort:
        warn_of_offloading(joint.graph.nodes)
    planning = _Planning(joint, num_fwd_outputs, request)
    shapes, choice, budget, is_lowest = planning.run()
    choice = as_annotated(choice)
    budget = choice.schedule.peak if request.budget.lowest else budget
    if request.budget:
        shapes.guard()
        choice.guard()
    plan = describe(
        choice, budget, shapes.notes(guarded=bool(request.budget)), planning.fastest_seconds(shapes)
    )
    return Decision(choice, replace(plan, solve_seconds=time.perf_counter() - start), is_lowest)


class _Planning:
    def __init__(self, joint: fx.GraphModule, num_fwd_outputs: int, request: Request) -> None:
        self.joint, self.num_fwd_outputs, self.request = joint, num_fwd_outputs, request
        self._choosers: dict[str, Chooser] = {}

    def run(self) -> tuple[Shapes, Choice, int | None, bool]:
        request, budget = self.request, self.request.budget
        call = Shapes.of_call(self.joint.graph)
        if not budget:
            return call, self._as_written(call, Tags.BINDING), None, False
        if budget.lowest:
            choice = self._chooser(call.by_powers()).lowest
            return call.by_powers(), choice, choice.schedule.peak, True

        if budget.nbytes is None:
            shapes = call.by_powers()
            limit = int(self._as_written(shapes, Tags.IGNORED).schedule.peak * (budget.share or 0))
        else:
            limit = budget.nbytes
            shapes = call.by_levels(lambda shapes: self._rough_peak(shapes) / limit)
        aim = int(limit * (1 - request.margin))
        if request.target.fused and self._chooser(shapes).planner.fastest.peak > limit:
            aim = min(aim, int(limit * (1 - FUSED_MARGIN)))
        narrowest = shapes if budget.nbytes is None else call
        if not request.last_resort:
            choice = self._chooser(shapes).within(aim)
            if choice.schedule.peak > aim and self._lowest_peak(narrowest) <= aim:
                shapes = shapes.shrunk(self._lowest_peak, aim)
                choice = self._chooser(shapes).within(aim)
            if choice.schedule.peak <= aim:
                return shapes, choice, limit, False
        # A plan that is run although it misses may as well serve the larger sizes, which miss too.
        if request.runs_on_miss and self._lowest_peak(narrowest) > limit:
            narrowest = narrowest.from_call_up()
        return narrowest, self._chooser(narrowest).lowest, limit, True

    def fastest_seconds(self, shapes: Shapes) -> float | None:
        return self._chooser(shapes).planner.fastest.seconds if self.request.budget else None

    def _lowest_peak(self, shapes: Shapes) -> int:
        return self._chooser(shapes).lowest.schedule.peak

    def _chooser(self, shapes: Shapes) -> Chooser:
        sizes = shapes.sizes()
        key = str(sizes.ranges)
        if key not in self._choosers:
            request = self.request
            self._choosers[key] = Chooser(
                self.joint, self.num_fwd_outputs, sizes, request.target, request.tiling
            )
        return self._choosers[key]

    def _as_written(self, shapes: Shapes, tags: Tags) -> Choice:
        return Choice.as_written(
            lift(self.joint, self.num_fwd_outputs, shapes.sizes(), self.request.target, tags)
        )

    def _rough_peak(self, shapes: Shapes) -> int:
        """With nothing recomputed, and without running kernels to learn their scratch space."""
        target = replace(self.request.target, probes=False)
        return Planner(
            lift(self.joint, self.num_fwd_outputs, shapes.sizes(), target, Tags.HINTS).problem
        ).plain.peak
