"""The plugin itself: a partition function for AOTAutograd and for Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from .budget import BudgetLike, fits, parse_budget
from .errors import budget_error
from .graph import LOWEST, UNBUDGETED, Limits, Reach
from .graph.caching import environment_key, publish
from .graph.frontiers import Frontiers
from .graph.lowering import Passes, emit_nested, emit_pick
from .inductor import calling, pass_parts_as_views
from .joint import aot
from .joint.tags import warn_of_offloading
from .lift import Target
from .recording import log


class Partitioner(calling.PartitionerBase):
    """The partitioner alone: `aot_autograd`'s `partition_fn`, or Inductor's `custom_partitioner_fn`.

    It does not tile, and does not check Inductor's fusion and reordering, as `backend` does.

    Args:
        budget: As for `backend`, but not `"auto"`. It holds for the two graphs run op by op.

    Raises:
        BudgetError: While compiling, which Dynamo wraps in `BackendCompilerFailed`.

    Example:
        >>> options = {"custom_partitioner_fn": ac_compile.Partitioner("1GiB")}
        >>> model = torch.compile(torch.nn.Linear(8, 8), options=options)
    """

    def __init__(self, budget: BudgetLike = None) -> None:
        self._budget = parse_budget(budget)

    def __call__(
        self, joint: fx.GraphModule, joint_inputs: Sequence[object], *, num_fwd_outputs: int, **context: Any
    ) -> Passes:
        passes = self._partition(joint, num_fwd_outputs, is_inductor=context.get("compiler") == "inductor")
        for module in passes:  # `aot_autograd` does not say which compiler comes next.
            pass_parts_as_views(module)
        return passes

    def _partition(self, joint: fx.GraphModule, num_fwd_outputs: int, is_inductor: bool) -> Passes:
        reach = Reach.of(self._budget)
        # A budget is promised of the graphs as emitted, so it cannot count on fusion.
        target = Target(fused=is_inductor and not self._budget, is_exact=not is_inductor)
        frontiers = Frontiers(joint, num_fwd_outputs, target)
        if aot.is_nested_region(joint.graph):
            return emit_nested(frontiers)
        warn_of_offloading(joint.graph.nodes)

        def peak(limits: Limits) -> int:
            return frontiers.pick(limits, limits, reach)[0].schedule.peak

        limit = self._budget.in_bytes(usual=lambda: peak(UNBUDGETED), lowest=lambda: peak(LOWEST))
        limits = LOWEST if self._budget.lowest else Limits.of(limit)
        pick, code = frontiers.plan(limits, limits, reach)
        code.plan = replace(code.plan, budget=limit)
        if not fits(code.plan.peak, limit):
            raise budget_error(code.plan)
        log.info("%s", code.plan)
        publish(code)
        return emit_pick(pick)

    def uuid(self) -> str:
        return f"{environment_key()} {self._budget}"

    def __repr__(self) -> str:
        return f"Partitioner({self._budget})"
