"""What a step took, from its survey, and what the user hears if that is over the budget."""

from __future__ import annotations

import threading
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
from .assigning import Assignment, GraphCall
from .footprint import Footprint, footprint_of, forward_peak
from .free_memory import Allowance
from .models import Models
from .routes import LOOSEST, Route, Routes, limit_of
from .sharded import Sharding, sharding_of
from .step import Step
from .survey import Event, Survey

TOLERATED = 1 + free_memory.MARGIN / 4
"""How far into "auto"'s margin a plan may eat."""
MOST_OUTCOMES = 1024  # One for each batch size and length.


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
    is_superseded: bool = False
    """Later steps run its broken blocks the other way, so it foretells nothing."""


class Judge:
    def __init__(self, models: Models, budget: Budget, on_miss: str) -> None:
        self.models, self.budget, self.on_miss = models, budget, on_miss
        self._appetites: dict[type, float] = {}
        self._warned: set[str] = set()
        self.lock = threading.RLock()
        """Held by whoever reads or changes a run's routes."""

    def after_forward(self, opened: OpenStep, result: Any, arguments: Any) -> BudgetError | None:
        """Nearly every step is like an earlier one, and costs a look-up."""
        step, outcomes = opened.step, opened.routes.outcomes
        assert step.survey is not None
        caps = hash(tuple(call.caps for call in step.calls))
        key = step.survey.digest, caps, hash(tuple(step.codes)), len(step.repeated), len(step.forwards)
        known = outcomes.get(key) if step.routes else None
        step.survey.leave(result, () if known and known[1] else (arguments, self.models.stashed()))
        if known and known[1]:
            (step.outcome, opened.served_by), opened.footprint = known, None
        else:
            self._assess(opened)
            self._watch_functions(opened, key)
            if len(outcomes) < MOST_OUTCOMES and step.outcome:
                outcomes[key] = step.outcome, opened.served_by
        return self._error_or_warning(opened, is_in_time=not step.is_foreseen and len(step.forwards) == 1)

    def _assess(self, opened: OpenStep) -> None:
        """Sets what the step took, and the route that had room for it."""
        step, survey, sharding = opened.step, opened.step.survey, sharding_of(self.models)
        assert survey is not None
        if len(survey.events) == 2 and step.calls and step.calls[0].graph.is_whole and sharding == Sharding():
            opened.footprint = Footprint.alone(survey.live_at_end)
        else:
            opened.footprint = footprint_of(survey, step.stretches, sharding, self._appetites)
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

    def _watch_functions(self, opened: OpenStep, key: Hashable) -> None:
        """A custom Function's backward is measured as it runs, and the step is then judged again."""
        assert opened.step.survey is not None
        device, reference = opened.step.survey.device, weakref.ref(opened)

        def finish(event: Event, kind: type, inner: Survey, *_: object) -> None:
            inner.watcher.stop()
            event.backward = max(forward_peak(each, device) for each in inner.events)
            self._appetites[kind] = event.backward / max(forward_peak(event, device) - event.before, 1)
            if (later := reference()) and later.step.survey and not later.is_running:
                with self.lock:
                    later.routes.outcomes.pop(key, None)
                    self._assess(later)
                    if later.step.outcome and later.served_by:
                        later.routes.outcomes[key] = later.step.outcome, later.served_by
                    self._error_or_warning(later, is_in_time=False)

        for event in opened.step.survey.events:
            if (node := event.node()) is not None and not event.is_watched:
                event.is_watched, inner = True, Survey(device)
                node.register_prehook(inner.watcher.start)
                node.register_hook(partial(finish, event, type(node), inner))

    def _error_or_warning(self, opened: OpenStep, is_in_time: bool) -> BudgetError | None:
        """A step that nothing foretold is refused. A run that is under way is told, and goes on."""
        step = opened.step
        assert step.outcome is not None and step.breaks is not None
        if opened.is_superseded or not (error := self.verdict(step.outcome, opened.allowance)):
            return None
        limit = opened.allowance.limit if opened.allowance else step.outcome.limit or 0
        if (untraced := step.breaks.other_way(step.outcome.peak - limit)) is not None:
            opened.routes.start_again(untraced)
            opened.is_superseded = True
            self._warn_of_excess(step.outcome.peak, limit, "Dynamo cannot trace its blocks whole")
            return None
        if is_in_time or (step.routes and all(r.may_refuse and not r.has_room for r in step.routes)):
            return error
        opened.is_over = True
        self._warn_of_excess(step.outcome.peak, limit, _cause(step))
        return None

    def vet(self, allowance: Allowance | None, call: GraphCall, code: Code, footprint: Footprint) -> None:
        around = footprint.surroundings()
        limit = limit_of(self.budget, [call], around, allowance.limit if allowance else 0)
        self.refuse(self.verdict(Assignment.of([call], [code], around, limit), allowance))

    def verdict(self, ran: Assignment, allowance: Allowance | None) -> BudgetError | None:
        limit = allowance.limit if allowance else ran.limit or 0
        if self.budget.lowest or fits(ran.peak, int(limit * TOLERATED) if allowance else limit):
            return None
        return ran.refusal(limit)

    def refuse(self, error: BudgetError | None, opened: OpenStep | None = None) -> None:
        if error and self.on_miss == "raise":
            if opened:
                opened.step.forwards.clear()  # The traceback keeps its results, but no forward may join it.
            raise error
        if error:
            self._warn_once("refused", f"{error}\nRunning the lowest plans, as on_miss='warn'.")

    def check_rerun(self, reference: Callable[[], Step | None], index: int, rerun: Code) -> None:
        if (step := reference()) and (ran := step.outcome) and ran.limit is not None:
            held = sum(code.cost.held for code in step.codes[: index + 1])
            if not fits(peak := held + ran.around.during[index] + rerun.cost.peak, ran.limit):
                cause = (
                    "an output other than the loss got its first gradient, so its graph runs a second time"
                )
                self._warn_of_excess(peak, ran.limit, cause)

    def _warn_of_excess(self, peak: int, limit: int, cause: str) -> None:
        self._warn_once(
            cause,
            f"This step may take {format_bytes(peak)}, over the budget of {format_bytes(limit)}: {cause}. "
            "Later steps are planned for that, or run the lowest plans if they cannot fit.",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


def _cause(step: Step) -> str:
    if len(step.forwards) > 1 and not step.routes:
        return "a forward ran while an earlier one awaited its backward"
    if not step.is_foreseen:
        return "the backward of a custom autograd Function took more than its forward"
    if step.routes:
        return "its eager code took more memory than in earlier steps"
    return "it ran other graphs than earlier steps did, or on larger tensors than its arguments showed"
