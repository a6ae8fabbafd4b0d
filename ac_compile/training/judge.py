"""Has each step assessed, and acts on the verdict if it is over the budget.

A step that nothing foretold is refused. A run that is under way is told, and goes on.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import BudgetError
from ..graph import Code
from ..plan import Plan
from ..segments import dynamo
from ..segments.failures import CannotCompile
from ..step import Limit, Memory, Precedent, StepPlan, Tracing, solver, verdict
from ..watch import Footprint, eager_tensors
from . import messages
from .assessing import Assessor, alternatives_to
from .largest import Largest
from .models import Models
from .step import Outcome, Step

ALWAYS_JUDGED = 16
"""Forwards of one step. After more, it is judged each time that their number has doubled."""
_OTHER_TRACING = {
    Tracing.USUAL: "its blocks have graph breaks and do not fit compiled, so they will run uncompiled",
    Tracing.EVERYTHING: "Dynamo cannot trace its blocks whole, and uncompiled they do not fit",
    Tracing.OFF: "its graphs do not fit, so it will run uncompiled",
}
_TRACE_ALL = "it took more than was estimated for compiling its blocks apart, so it will be traced whole"


class Judge:
    """For one run. It sees a step after each forward, and again if the backward shows something new."""

    def __init__(self, models: Models, on_miss: str) -> None:
        self.models, self.on_miss = models, on_miss
        self.warner = messages.Warner()
        self._assessor = Assessor(models)

    def after_forward(self, step: Step, result: Any, arguments: Any) -> BudgetError | None:
        step.judgement.is_current, count = False, len(step.forwards)
        # Judging takes time for each event, so a long loop of calls waits for its backward.
        is_put_off = count > ALWAYS_JUDGED and count.bit_count() > 1
        is_put_off |= step.history.hangs_on_results and bool(step.precedents)
        is_known = not is_put_off and self._assessor.look_up(step) is not None
        step.recording.leave(result, () if is_known else (arguments, self.models.stashed()))
        return None if is_put_off else self._judge(step)

    def of_largest(self, step: Step, largest: Largest | None) -> BudgetError | None:
        """After a forward. Until a step's graphs serve the largest batch, each step is asked."""
        outcome, growth, history, segments = step.judgement.outcome, step.growth, step.history, step.segments
        if not (outcome and growth and growth.pairs) or history.has_room_for_largest:
            return None
        was_asked = outcome.served_by is not None and outcome.served_by.may_reach_largest
        if was_asked or segments.has_put_off or step.is_smaller or step.limit.known is None:
            return None
        # A custom Function or a region may be a loss in chunks, which take no more for a larger batch.
        is_chunked = segments.has_regions or any(event.kind == "function" for event in step.recording.events)
        plan = growth.lowest_plan(segments.calls, outcome.memory, step.limit, grows_outside=not is_chunked)
        if plan is None or verdict.might_fit(plan, step.limit):
            history.has_room_for_largest = all(call.sizes for call in segments.calls if call.is_compiled)
            if outcome.served_by:
                outcome.served_by.may_reach_largest = True
            return None
        if step.tracing in (Tracing.BLOCKS, Tracing.APART):
            step.run.switch_tracing(step, Tracing.USUAL)
            return None
        note = f"this is worked out for the largest batch, {largest}, and not for this one"
        return messages.refusal(plan, step.limit.to_judge(plan), (), note)

    def shown(self, step: Step) -> list[Plan]:
        """Until it has been judged, the plans that it follows."""
        if outcome := step.judgement.outcome:
            return outcome.plans
        return self._assessor.plans_of(step.precedents[0]) if step.precedents else []

    def catch_up(self, step: Step) -> None:
        """As its backward begins, or when it is over."""
        if step.judgement.is_current:
            return
        with dynamo.compile_lock:
            if not step.judgement.is_current and not step.is_running and step.forwards:
                self.refuse(self._judge(step), must_go_on=True)

    def after_backward(self, step: Step, freed: frozenset[int]) -> None:
        """It has shown what custom Functions take, and which gradients stay."""
        judgement, is_as_expected = step.judgement, freed == step.freed
        if judgement.outcome is None or (is_as_expected and not judgement.measures_functions):
            return
        if is_as_expected and judgement.outcome.served_by and self._has_room_for_functions(step):
            return
        cause = "the backward of a custom autograd Function took more than its forward"
        with dynamo.compile_lock:
            self._assessor.forget(step)
            if not is_as_expected:
                cause = "gradients stayed that were expected to be freed"
                step.freed, step.segments.forecast = freed, None
            self._error_or_warning(step, self._assess(step).ran, is_in_time=False, cause=cause)

    def vet(self, step: Step, plan: StepPlan) -> None:
        """Before a graph that is the whole step runs."""
        if not step.limit.admits(plan):
            self.refuse(messages.refusal(plan, step.limit.to_judge(plan), (), *_advice(step, plan)))
            step.judgement.has_warned = True

    def vet_precedents(self, precedents: list[Precedent], limit: Limit) -> None:
        """Refuses a step before it runs, if every way that it might go is known not to fit."""
        if precedents and all(
            each.may_refuse and not verdict.might_fit(each.plan, limit) for each in precedents
        ):
            self.refuse(_refusal(precedents[0].plan, precedents[0].memory, limit))

    def refuse(self, error: BudgetError | None, step: Step | None = None, must_go_on: bool = False) -> None:
        if error and self.on_miss == "raise" and not must_go_on:
            if step:
                step.forwards.clear()  # The traceback keeps its results, but no forward may join it.
            raise error
        if error:
            reason = "on_miss='warn'" if self.on_miss == "warn" else "this step cannot be stopped"
            message = f"{error}\nRunning the lowest plans, as {reason}."
            self.warner.of_step("its lowest plans do not fit", message)

    def check_rerun(self, reference: Callable[[], Step | None], place: int, rerun: Code) -> None:
        """A graph runs again on top of all that it has saved."""
        step = reference()
        if step is None or (outcome := step.judgement.outcome) is None or outcome.ran.limit is None:
            return
        options = list(outcome.ran.options)
        options[place] = replace(options[place], peak=options[place].held + rerun.cost.peak)
        if not (again := replace(outcome.ran, options=tuple(options))).fits:
            cause = "an output other than the loss got its first gradient, so its graph runs a second time"
            self.warner.of_excess(again.peak, outcome.ran.limit, cause)

    def _judge(self, step: Step) -> BudgetError | None:
        judgement = step.judgement
        step.recording.settle()
        if outcome := self._assessor.look_up(step):
            judgement.outcome = outcome
        else:
            outcome = self._assess(step)
            if step.holding.holds_any and not step.limit.is_ample_for(outcome.ran.peak, times=2):
                step.end_holding()
                outcome = self._assess(step)
            judgement.measures_functions = self._assessor.functions.watch(step.recording)
            if (
                step.is_running
                and not judgement.has_warned
                and self._assessor.hangs_on_results(step, outcome.ran)
            ):
                step.history.hangs_on_results = True
                return None
        judgement.is_current = True
        is_in_time = not step.is_under_way and len(step.forwards) == 1
        return self._error_or_warning(step, outcome.ran, is_in_time, _cause(step))

    def _has_room_for_functions(self, step: Step) -> bool:
        """Whether it fits with what they took beyond the guess on top, which needs no new assessment."""
        assert step.judgement.outcome is not None
        ran, excess = step.judgement.outcome.ran, self._assessor.functions.beyond_guess(step.recording)
        return step.limit.has_room_on_top(ran, excess)

    def _assess(self, step: Step) -> Outcome:
        outcome = step.judgement.outcome = self._assessor.assess(step)
        return outcome

    def _error_or_warning(
        self, step: Step, ran: StepPlan, is_in_time: bool, cause: str
    ) -> BudgetError | None:
        judgement, limit = step.judgement, step.limit
        if limit.admits(ran):
            return None
        # A step that has a precedent which fits has simply taken more than that.
        is_at_its_lowest = not any(precedent.has_room for precedent in step.precedents)
        judgement.is_in_doubt = is_at_its_lowest and (
            verdict.might_fit(ran, limit) or self._assessor.hangs_on_a_guess(step, ran)
        )
        if judgement.has_warned:
            return None
        if judgement.is_in_doubt:
            judgement.has_warned = True
            self.warner.of_doubt(ran.peak, limit.to_judge(ran))
            return None
        tracing = verdict.other_tracing(ran, limit, step.tracing, step.history, alternatives_to(step, ran))
        if (tracing or is_in_time) and _has_lower_plans(ran, limit):
            tracing, is_in_time = None, False
        is_known_unfit = step.precedents and all(p.may_refuse and not p.has_room for p in step.precedents)
        if tracing:
            step.run.switch_tracing(step, tracing)
            cause = _TRACE_ALL if step.tracing in (Tracing.BLOCKS, Tracing.APART) else _OTHER_TRACING[tracing]
        elif is_in_time or is_known_unfit:
            return self._final_refusal(step)
        judgement.has_warned = True
        self.warner.of_excess(ran.peak, limit.to_judge(ran), cause)
        return None

    def _final_refusal(self, step: Step) -> BudgetError:
        """Its floor has to hold, both for what is guessed of custom Functions and for what they do take."""
        assert step.judgement.outcome is not None
        outcomes, compiled = [step.judgement.outcome], step.segments.compiled_floor
        if self.on_miss == "raise" and step.is_running and self._assessor.functions.dry_run(step.recording):
            outcomes.append(self._assess(step))
        highest = max(outcomes, key=lambda outcome: outcome.ran.peak)
        ran = highest.ran
        if compiled and compiled.peak < ran.peak:
            return messages.refusal(compiled, step.limit.to_judge(ran), (), *_advice(step, compiled))
        if not step.segments.forecast:  # A first step makes outputs again only if its graph shows the need.
            ran = replace(ran, remaking=None)
        step.history.tracing = step.run.tracing
        return _refusal(ran, highest.memory, step.limit, *_advice(step, ran))


def _has_lower_plans(ran: StepPlan, limit: Limit) -> bool:
    with suppress(CannotCompile):
        return verdict.might_fit(solver.lowest(ran.outline, ran.limit), limit)
    return False


def _refusal(ran: StepPlan, memory: Memory, limit: Limit, *notes: str) -> BudgetError:
    if isinstance(memory, Footprint) and len(memory.places) == len(ran.options):
        return messages.refusal(ran, limit.to_judge(ran), eager_tensors(memory, ran), *notes)
    return messages.refusal(ran, limit.to_judge(ran), (), *notes)


def _advice(step: Step, ran: StepPlan) -> list[str]:
    segmented = step.segments.as_sections if len(ran.options) == 1 else None
    return messages.offload_advice(ran.peak, step.limit, segmented or ran)


def _cause(step: Step) -> str:
    if len(step.forwards) > 1 and not step.precedents:
        return "a forward ran while an earlier one awaited its backward"
    if step.is_smaller and not step.is_foreseen:
        return "its batch is smaller than the others, and divides into tiles less well (try drop_last=True)"
    if not step.is_foreseen:
        return "its first plans left too little room for the rest of it"
    if step.precedents:
        return "its eager code took more memory than in earlier steps"
    return "it ran other graphs than earlier steps did, or on larger tensors than its arguments showed"
