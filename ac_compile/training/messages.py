"""What the user is shown of a step: its plans, the error for a budget that it cannot meet, and warnings."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ..errors import BudgetError, budget_error
from ..graph import Code
from ..plan import NOTHING, Plan, TensorInfo, format_bytes, together
from ..segments.failures import Failure
from ..step import Limit, StepPlan, Uncompiled, verdict

ROOMY_HOST = 1.1
"""Advice leaves room for rounding, and for pages that are partly filled."""


def plans_of(ran: StepPlan) -> list[Plan]:
    """One for each code. Sections that are offloaded or made again are one plan, as none stands alone."""
    codes = [option.way for option in ran.options if isinstance(option.way, Code)]
    if ran.remaking or ran.host or not codes:
        return [_as_one(ran)] if ran.options else []
    plans = []
    for code, count in Counter(codes).items():
        share = f"runs {count} of the {len(codes)} graph calls in a step"
        note = f"{share} that peaks at {format_bytes(ran.peak)}, eager code included"
        notes = (*code.plan.notes, *_uncompiled_notes(ran), *[note] * (ran.peak != code.plan.peak))
        plans.append(replace(code.plan, budget=ran.limit, notes=notes))
    return plans


def refusal(ran: StepPlan, limit: int, eager_tensors: Iterable[TensorInfo], *more_notes: str) -> BudgetError:
    """Names the tensors of the segment at the peak, and what was held around it."""
    earlier, own = _around_the_peak(ran)
    held = sum(code.cost.held for code in earlier)
    note = (
        f"at that peak, {len(earlier)} earlier graph calls hold {format_bytes(held)}, and eager code, "
        f"gradients and returned tensors {format_bytes(ran.peak - held - own.peak)}"
    )
    notes = (ran.remaking.note(),) if ran.remaking else [note] * (own.peak != ran.peak)
    at_peak = (*own.at_peak, *(each for code in earlier for each in code.plan.saved), *eager_tensors)
    more_notes += (ran.offload_note(),) * (ran.host > 0)
    return budget_error(
        replace(own, peak=ran.peak, budget=limit, at_peak=at_peak, notes=(*own.notes, *notes, *more_notes))
    )


def offload_advice(floor: int, limit: Limit, segmented: StepPlan) -> list[str]:
    """`segmented` is the refused step as blocks, however its lowest plan ran."""
    if len(segmented.options) <= 2:
        return []
    offloaded = verdict.if_offloaded(segmented)
    if not limit.is_gained_by(offloaded, floor):
        return []
    size = format_bytes(math.ceil(ROOMY_HOST * offloaded.host)).replace(" ", "")
    return [
        f'with offload="{size}" of host memory, the lowest peak would be about {format_bytes(offloaded.peak)}'
    ]


class Warner:
    """For one run."""

    def __init__(self) -> None:
        self._causes: set[str] = set()

    def of_excess(self, peak: int, limit: int, cause: str) -> None:
        self.of_step(
            cause,
            f"This step may take {format_bytes(peak)}, over the budget of {format_bytes(limit)}: {cause}. "
            "Later steps are planned for that, or use the least memory that they can.",
        )

    def of_doubt(self, peak: int, limit: int) -> None:
        self.of_step(
            "it runs at its lowest, and its estimate errs high",
            f"This step is estimated at {format_bytes(peak)} at its lowest, over the budget of "
            f"{format_bytes(limit)}. The estimate of eager code errs high, and it may well fit, so the "
            f"run goes on. To be sure, use budget={peak}.",
        )

    def of_step(self, cause: str, message: str) -> None:
        """Every step warns. After the first the words are the same, so Python prints them only once."""
        if cause in self._causes:
            message = f"Another step may be over the budget: {cause}."
        self._causes.add(cause)
        warnings.warn(message, stacklevel=2)

    def of_failure(self, failure: Failure) -> None:
        """Once for each cause, however many blocks meet it."""
        if failure.cause in self._causes:
            return
        self._causes.add(failure.cause)
        remedy = "Install a compiler, or pass" if failure.is_the_machines else "To skip compiling, pass"
        warnings.warn(
            f"Could not compile {failure.what}: {failure.cause.rstrip('.')}. Training goes on more "
            f'slowly, in the same memory. {remedy} compiler="eager".',
            stacklevel=2,
        )


def _around_the_peak(ran: StepPlan) -> tuple[list[Code], Plan]:
    """The codes that have run before it, and the plan that is running."""
    number, is_inside = divmod(ran.heights.index(ran.peak), 2)
    earlier = [option.way for option in ran.options[:number] if isinstance(option.way, Code)]
    way = ran.options[number].way if is_inside else None
    return earlier, way.plan if isinstance(way, Code) else NOTHING


def _as_one(ran: StepPlan) -> Plan:
    """Equal sections name the first layer that they serve."""
    earlier, own = _around_the_peak(ran)
    plans = [option.way.plan for option in ran.options if isinstance(option.way, Code)]
    pairs = zip(ran.outline.segments, ran.options, strict=True)
    fastest = sum(option.seconds / segment.offer.slowdown(option) for segment, option in pairs)
    at_peak = *(tensor for code in earlier for tensor in code.plan.saved), *own.at_peak
    plan = together(plans, ran.peak, ran.seconds / fastest if fastest else 1.0, at_peak)
    notes = *plan.notes, *_uncompiled_notes(ran), *([ran.remaking.note()] if ran.remaking else [])
    return replace(plan, budget=ran.limit, notes=(*notes, *[ran.offload_note()] * (ran.host > 0)))


def _uncompiled_notes(ran: StepPlan) -> list[str]:
    ways = Counter(option.way for option in ran.options if isinstance(option.way, Uncompiled))
    note = f"the step recomputes {ways[Uncompiled.REPEATED]} of its {ways.total()} uncompiled blocks"
    return [note] if ways else []
