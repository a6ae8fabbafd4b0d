"""The plugin itself: a partition function for AOTAutograd and for Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from .budget import BudgetLike, parse_budget
from .emit import emit
from .graph.caching import Outcome, announce, environment_key
from .graph.describe import budget_error
from .graph.planning import Decision, Request, decide
from .joint._torch import aot
from .lift import Target
from .recording import log
from .tiling import separate_values


class Partitioner(aot.PartitionerBase):
    """Splits a joint graph so that its two passes, run op by op, stay within `budget`.

    Use it as `aot_autograd`'s `partition_fn` or as Inductor's `custom_partitioner_fn`. Inductor
    fuses and reorders afterwards; `ac_compile.backend` holds the budget through that too.
    """

    def __init__(self, budget: BudgetLike = None) -> None:
        self._budget = parse_budget(budget)

    def __call__(
        self, joint: fx.GraphModule, joint_inputs: Sequence[object], *, num_fwd_outputs: int, **context: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        # A budget is promised of the graphs as emitted, so it cannot count on fusion.
        is_inductor = context.get("compiler") == "inductor"
        target = Target(fused=is_inductor and not self._budget, is_exact=not is_inductor)
        decision = decide(joint, num_fwd_outputs, Request(self._budget, target))
        if decision.plan.budget is not None and decision.plan.peak > decision.plan.budget:
            raise budget_error(decision.plan)
        log.info("%s", decision.plan)
        return carry_out(joint, decision)

    def uuid(self) -> str:
        return f"{environment_key()} {self._budget}"

    def __repr__(self) -> str:
        return f"Partitioner({self._budget})"


def carry_out(joint: fx.GraphModule, decision: Decision) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Emits the graphs, and lets the caches and `record_plans` know of the plan."""
    schedule = decision.choice.schedule
    if not aot.is_nested_region(joint.graph):
        outcome = Outcome(decision.plan, schedule.peak, schedule.held, decision.is_lowest)
        aot.attach_to_cache_entry(outcome)
        announce(outcome)
    if decision.choice.is_rewritten:
        separate_values(decision.choice.lifted.joint.graph)
    return emit(decision.choice.lifted, schedule)
