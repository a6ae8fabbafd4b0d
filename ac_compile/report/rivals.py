"""What people do today, priced on the same graphs: each as `torch.compile` would run it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..cost.devices import Profile
from ..graph import LOWEST, Cost
from ..offload import host_for
from ..planner import Kind
from ..segments.offers import option_of
from ..step import Option, StepPlan, solver
from .remedies import MOST_OFFLOAD
from .stages import Stages, cost_of, forward_seconds

PLAIN, CHECKPOINTING, FUSED, OFFLOADED, OURS = (
    "no checkpointing",
    "gradient checkpointing",
    "gradient checkpointing and a fused loss",
    "the same with offload",
    "ac_compile",
)


class Rival(NamedTuple):
    name: str
    peak: int
    slowdown: float
    fits: bool


def checkpointing(cut: Stages, profile: Profile) -> dict[str, Cost]:
    """Each block keeps only its outputs, and runs its forward again. A fused loss costs no time."""
    costs = list(cut.usual.options)
    for place, (stage, pick) in enumerate(zip(cut.stages, cut.picks(cut.usual), strict=True)):
        if stage.block and pick:
            outputs = sum(buffer.size for buffer in pick.lifted.problem.buffers if buffer.kind is Kind.OUTPUT)
            costs[place] = Option(costs[place].peak, outputs, costs[place].seconds + forward_seconds(pick))
    found = {CHECKPOINTING: cost_of(StepPlan(cut.outline, tuple(costs)))}
    # With no --offload, the host is taken to have whatever this needs.
    outline = replace(cut.outline, host=cut.host if cut.host.nbytes else host_for(MOST_OFFLOAD, profile))
    if (head := cut.stages[-1]).part and not head.block:
        lowest = option_of(Cost.of(head.part.frontier.within(LOWEST).schedule), LOWEST)
        costs[-1] = replace(lowest, seconds=costs[-1].seconds)
        found[FUSED] = cost_of(StepPlan(cut.outline, tuple(costs)))
    found[OFFLOADED] = cost_of(solver.with_most_offloaded(StepPlan(outline, tuple(costs))))
    return found
