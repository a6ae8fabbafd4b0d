"""What a step took, from its survey, and what the user hears if that is over the budget."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..budget import Budget, fits
from ..errors import BudgetError
from ..graph import Code
from ..plan import format_bytes
from . import free_memory
from ._torch import dynamo
from .assigning import Assignment, GraphCall
from .culprits import eager_tensors
from .footprint import Footprint, footprint_of
from .free_memory import Allowance
from .functions import Functions
from .models import Models
from .routes import LOOSEST, Route, Routes, limit_of
from .sharded import Sharding, sharding_of
from .step import AMPLE, Step

TOLERATED = 1 + free_memory.MARGIN / 4
"""How far into "auto"'s margin a plan may eat."""
MOST_OUTCOMES = 1024  # One for each batch size and length.
ALWAYS_JUDGED = 16
"""Forwards of one step. After more, it is judged each time that their number has doubled."""


@dataclass(eq=False)
class OpenStep:
    """A step that has not been learned from yet."""

    step: Step
    routes: Routes
    sizes: tuple[int, ...]
    allowance: Allowance | None
    footprint: Footprint | None = None
    served_by: Route | None = None
    is_running: bool = True
    is_over: bool = False
    is_judged: bool = False
    """As it stands, with all its forwards."""
    is_superseded: bool = False
    """Later steps run its broken blocks the other way, so it foretells nothing."""


class Judge:
    def __init__(self, models: Models, budget: Budget, on_miss: str) -> None:
        self.models, self.budget, self.on_miss = models, budget, on_miss
        self._functions = Functions()
        self._warned: set[str] = set()

    def after_forward(self, opened: OpenStep, result: Any, arguments: Any) -> BudgetError | None:
        step, count = opened.step, len(opened.step.forwards)
        assert step.survey is not None
        opened.is_judged = False
        # Judging takes time for each event, so a long loop of calls waits for its backward.
        is_put_off = count > ALWAYS_JUDGED and count.bit_count() > 1
        is_known = not is_put_off and self._known(opened) is not None
        step.survey.leave(result, () if is_known else (arguments, self.models.stashed()))
        return None if is_put_off else self._judge(opened)

    def catch_up(self, opened: OpenStep) -> None:
        """As its backward begins, or when it is over."""
        with dynamo.compile_lock:
            if not opened.is_judged and not opened.is_running and opened.step.forwards:
                self.refuse(self._judge(opened), must_go_on=True)

    def _judge(self, opened: OpenStep) -> BudgetError | None:
        """Nearly every step is like an earlier one, and costs a look-up."""
        step, outcomes = opened.step, opened.routes.outcomes
        assert step.survey is not None
        opened.is_judged = True
        step.survey.settle()
        if known := self._known(opened):
            (step.outcome, opened.served_by), opened.footprint = known, None
        else:
            self._assess(opened)
            assert step.outcome is not None
            if step.reprieve.holds_any and not fits(step.outcome.peak, AMPLE // 2 * step.reprieve.room):
                step.end_reprieve()
                self._assess(opened)
            key = _likeness(step)
            self._functions.watch(step.survey, partial(self._judge_again, weakref.ref(opened), key))
            if len(outcomes) < MOST_OUTCOMES and opened.served_by:
                outcomes[key] = step.outcome, opened.served_by
        return self._error_or_warning(opened, is_in_time=not step.is_foreseen and len(step.forwards) == 1)

    def _known(self, opened: OpenStep) -> tuple[Assignment, Route] | None:
        return opened.routes.outcomes.get(_likeness(opened.step)) if opened.step.routes else None

    def _assess(self, opened: OpenStep) -> None:
        """Sets what the step took, and the route that had room for it."""
        step, survey, sharding = opened.step, opened.step.survey, sharding_of(self.models)
        assert survey is not None
        if len(survey.events) == 2 and step.calls and step.calls[0].graph.is_whole and sharding == Sharding():
            opened.footprint = Footprint.alone(survey.live_at_end)
        else:
            opened.footprint = footprint_of(survey, step.stretches, sharding, self._functions.appetites)
        around = opened.footprint.surroundings(repeated=step.repeated)
        ran = Assignment.of(list(step.calls), list(step.codes), around, None)
        routes = sorted(step.routes, key=lambda route: (len(route.codes), route.footprint.forward.max()))
        planned = [(route, route.assignment) for route in routes if route.assignment]
        roomy = [
            (route, found) for route, found in planned if fits(ran.peak, max(found.limit or 0, found.peak))
        ]
        if roomy:
            route, found = next((each for each in roomy if each[1].surrounds(ran)), roomy[-1])
            is_as_planned = found.codes[: len(step.codes)] == step.codes
            ran = (
                replace(ran, limit=found.limit, plans=found.plans)
                if is_as_planned
                else ran.within(found.limit)
            )
            is_loose = route.recorded != step.calls and route.looseness(opened.sizes, step.calls) > LOOSEST
            is_loose = is_loose and (found.recomputes or route.repeated > 0)
            opened.served_by = route if len(found.calls) == len(step.calls) and not is_loose else None
        else:
            usual = opened.footprint.surroundings(repeated=step.repeated if self.budget.lowest else ())
            free = opened.allowance.limit if opened.allowance else 0
            ran, opened.served_by = ran.within(limit_of(self.budget, step.calls, usual, free)), None
        step.outcome = ran

    def _judge_again(self, reference: Callable[[], OpenStep | None], key: Hashable) -> None:
        """Once a custom Function's backward has been measured."""
        if (opened := reference()) and not opened.is_running:
            with dynamo.compile_lock:
                opened.routes.outcomes.pop(key, None)
                self._assess(opened)
                if opened.step.outcome and opened.served_by:
                    opened.routes.outcomes[key] = opened.step.outcome, opened.served_by
                self._error_or_warning(opened, is_in_time=False)

    def _error_or_warning(self, opened: OpenStep, is_in_time: bool) -> BudgetError | None:
        """A step that nothing foretold is refused. A run that is under way is told, and goes on."""
        step = opened.step
        assert step.outcome is not None and step.breaks is not None
        if opened.is_superseded or opened.is_over or self.admits(step.outcome, opened.allowance):
            return None
        limit = _limit(step.outcome, opened.allowance)
        if (untraced := step.breaks.other_way(step.outcome.peak - limit)) is not None:
            opened.routes.start_again(untraced)
            opened.is_superseded = True
            self._warn_of_excess(step.outcome.peak, limit, "Dynamo cannot trace its blocks whole")
            return None
        if is_in_time or (step.routes and all(r.may_refuse and not r.has_room for r in step.routes)):
            return self._refusal(opened, limit)
        opened.is_over = True
        self._warn_of_excess(step.outcome.peak, limit, _cause(step))
        return None

    def _refusal(self, opened: OpenStep, limit: int) -> BudgetError:
        """Its floor has to hold, both for what is guessed of custom Functions and for what they do take."""
        step = opened.step
        assert step.survey is not None
        found = [(step.outcome, opened.footprint or (opened.served_by and opened.served_by.footprint))]
        if self.on_miss == "raise" and opened.is_running and self._functions.dry_run(step.survey):
            self._assess(opened)
            found.append((step.outcome, opened.footprint))
        ran, footprint = max(((a, f) for a, f in found if a and f), key=lambda pair: pair[0].peak)
        return ran.refusal(limit, partial(eager_tensors, footprint, step.repeated))

    def vet(
        self, reference: Callable[[], OpenStep | None], call: GraphCall, code: Code, footprint: Footprint
    ) -> None:
        """Before a graph that is the whole step runs."""
        opened = reference()
        assert opened is not None
        around, allowance = footprint.surroundings(), opened.allowance
        limit = limit_of(self.budget, [call], around, allowance.limit if allowance else 0)
        if not self.admits(ran := Assignment.of([call], [code], around, limit), allowance):
            self.refuse(ran.refusal(limit, partial(eager_tensors, footprint, ())))
            opened.is_over = True

    def vet_routes(self, routes: list[Route], allowance: Allowance | None) -> None:
        """Refuses a step before it runs, if every way that it might go is known not to fit."""
        planned = [(route, route.assignment) for route in routes if route.assignment]
        if planned and all(route.may_refuse and not self.admits(ran, allowance) for route, ran in planned):
            route, ran = planned[0]
            culprits = partial(eager_tensors, route.footprint, range(route.repeated))
            self.refuse(ran.refusal(_limit(ran, allowance), culprits))

    def admits(self, ran: Assignment, allowance: Allowance | None) -> bool:
        limit = _limit(ran, allowance)
        return self.budget.lowest or fits(ran.peak, int(limit * TOLERATED) if allowance else limit)

    def refuse(
        self, error: BudgetError | None, opened: OpenStep | None = None, must_go_on: bool = False
    ) -> None:
        if error and self.on_miss == "raise" and not must_go_on:
            if opened:
                opened.step.forwards.clear()  # The traceback keeps its results, but no forward may join it.
            raise error
        if error:
            cause = "its lowest plans do not fit"
            reason = "on_miss='warn'" if self.on_miss == "warn" else "this step cannot be stopped"
            self._warn(cause, f"{error}\nRunning the lowest plans, as {reason}.")

    def check_rerun(self, reference: Callable[[], Step | None], index: int, rerun: Code) -> None:
        if (step := reference()) and (ran := step.outcome) and ran.limit is not None:
            held = sum(code.cost.held for code in step.codes[: index + 1])
            if not fits(peak := held + ran.around.during[index] + rerun.cost.peak, ran.limit):
                cause = (
                    "an output other than the loss got its first gradient, so its graph runs a second time"
                )
                self._warn_of_excess(peak, ran.limit, cause)

    def _warn_of_excess(self, peak: int, limit: int, cause: str) -> None:
        self._warn(
            cause,
            f"This step may take {format_bytes(peak)}, over the budget of {format_bytes(limit)}: {cause}. "
            "Later steps are planned for that, or run the lowest plans if they cannot fit.",
        )

    def _warn(self, cause: str, message: str) -> None:
        """Every step warns. After the first the words are the same, so Python prints them only once."""
        if cause in self._warned:
            message = f"Another step may be over the budget: {cause}."
        self._warned.add(cause)
        warnings.warn(message, stacklevel=2)


def _limit(ran: Assignment, allowance: Allowance | None) -> int:
    return allowance.limit if allowance else ran.limit or 0


def _likeness(step: Step) -> Hashable:
    assert step.survey is not None
    caps = hash(tuple(call.caps for call in step.calls))
    return step.survey.digest, caps, hash(tuple(step.codes)), len(step.repeated), len(step.forwards)


def _cause(step: Step) -> str:
    if len(step.forwards) > 1 and not step.routes:
        return "a forward ran while an earlier one awaited its backward"
    if not step.is_foreseen:
        return "the backward of a custom autograd Function took more than its forward"
    if step.routes:
        return "its eager code took more memory than in earlier steps"
    return "it ran other graphs than earlier steps did, or on larger tensors than its arguments showed"
