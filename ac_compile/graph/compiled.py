"""Compiles one Dynamo graph until what was built is within the budget."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ..inductor._torch import calling as inductor
from ..inductor.build import Build, Step
from ..joint._torch import aot, ops
from ..partitioner import carry_out
from ..recording import log
from ._torch.fallbacks import borders_eager_checkpoint
from .caching import Outcome, announce_no_backward, environment_key, listening
from .planning import Decision, Request, decide

# After each miss the next plan aims lower by the miss and this much more. Then comes the lowest.
EXTRA_MARGINS = (0.005, 0.02, 0.06)
EAGER_REGION = (
    "A torch.utils.checkpoint region has a graph break, so it runs under torch's eager checkpointing, "
    "outside the plan. That runs its Python twice: gradients are wrong if it updates state or draws from "
    "a generator of its own. Remove the region and let a budget decide, or call ac_compile.checkpoint "
    "outside torch.compile."
)
Decider = Callable[[fx.GraphModule, int, Request], Decision]


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any]
    outcome: Outcome | None
    """None for a graph with no backward."""

    @property
    def fits(self) -> bool:
        plan = self.outcome.plan if self.outcome else None
        return plan is None or plan.budget is None or plan.peak <= plan.budget


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    request: Request,
    settings: dict[str, Any],
    decider: Decider = decide,
) -> Compiled:
    """Returns the lowest plan if none fits. `settings` are Inductor's."""
    if borders_eager_checkpoint(module, inputs):
        warnings.warn(EAGER_REGION, stacklevel=2)
    compiled = _compile_once(module, inputs, request, settings, decider)
    for extra in (*EXTRA_MARGINS, None):
        outcome = compiled.outcome
        if outcome is None or compiled.fits or outcome.is_lowest:
            break
        plan = outcome.plan
        log.debug(
            "planned %d bytes, compiled %d, budget %d: planning again",
            outcome.planned_peak,
            plan.peak,
            plan.budget,
        )
        margin = 1 - outcome.planned_peak / plan.peak + (extra or 0)
        request = replace(
            request, margin=max(margin, request.margin + (extra or 0)), last_resort=extra is None
        )
        compiled = _compile_once(module, inputs, request, settings, decider)
        if compiled.outcome is not None:
            spent = plan.solve_seconds + compiled.outcome.plan.solve_seconds
            compiled.outcome.plan = replace(compiled.outcome.plan, solve_seconds=spent)
    return compiled


def _compile_once(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    request: Request,
    settings: dict[str, Any],
    decider: Decider,
) -> Compiled:
    partition = _Partition(request, decider, _saved_shares(module))
    with listening() as heard:

        def correct(peak: int, held: int) -> None:
            outcome = heard[-1]
            assert outcome is not None
            plan = outcome.plan
            outcome.plan = replace(plan, peak=peak, budget=peak if request.budget.lowest else plan.budget)
            outcome.held = held

        def no_backward() -> None:
            aot.attach_to_cache_entry(announce_no_backward())

        def build() -> Callable[..., Any]:
            if request.target.fused:
                inner = Build(lambda: partition.step, correct, no_backward)
                return inductor.compile_with(module, inputs, partition, inner, settings)
            return aot.compile_eagerly(module, inputs, partition, no_backward)

        run = build()
        if not heard:  # The code came from a cache entry that has lost its plan, so nobody has checked it.
            with aot.uncached():
                run = build()
    return Compiled(run, heard[-1] if heard else None)


def _saved_shares(module: fx.GraphModule) -> list[float]:
    """torch's cache key has the first op's alone."""
    return [aot.saved_share(node) for node in ops.all_nodes(module.graph)]


class _Partition(aot.PartitionerBase):
    step: Step

    def __init__(self, request: Request, decider: Decider, shares: list[float]) -> None:
        self.request, self.decider, self.shares = request, decider, shares

    def __call__(
        self, joint: fx.GraphModule, joint_inputs: Sequence[object], *, num_fwd_outputs: int, **_: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        decision = self.decider(joint, num_fwd_outputs, self.request)
        forward, backward = carry_out(joint, decision)
        lifted, problem = decision.choice.lifted, decision.choice.lifted.problem
        self.step = Step(
            lifted.ruler.sizes,
            lifted.ruler.device,
            saved=tuple(aot.saved_inputs(forward.graph, backward.graph, num_fwd_outputs)),
            incoming=problem.size_of(problem.ops[problem.boundary].writes),
            handover=problem.ops[-1].scratch,
            channels_last=lifted.ruler.channels_last,
            version=environment_key(),
        )
        return forward, backward

    def __deepcopy__(self, memo: dict[int, Any]) -> _Partition:
        return self  # Inductor copies its settings, and `step` holds a whole ShapeEnv.

    def uuid(self) -> str:
        return f"{environment_key()} {self.request} {self.shares}"
