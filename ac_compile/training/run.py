"""One budget over the steps of a training run: forecasts each step, judges it, and learns from it.

A step is judged after each of its forwards, from its survey. It is learned from when the next one starts,
since until then another forward may join it, and its backward may show more.
"""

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
from ..recording import log, record
from . import free_memory, ranks
from .assigning import GraphCall
from .footprint import Footprint, footprint_of, forward_peak
from .free_memory import Allowance
from .inputs import Inputs
from .models import Models
from .pending import Pending
from .routes import HEADROOM, LOOSEST, Assignment, Route, Routes, limit_of
from .sharded import Sharding, sharding_of
from .step import Step, current
from .survey import Event, Survey, reachable

# "auto" plans again when it could use this much more, or when a plan eats this far into the margin.
WORTH_GROWING, TOLERATED = 1.2, 1 + free_memory.MARGIN / 4
# Compiling takes host memory too, so "auto" looks again afterwards.
AUTO_ROUNDS = 3
MOST_FORWARDS = 64
"""In one step. More are taken for a loop that keeps its results and never runs their backward."""
MOST_KINDS = 4
"""Beyond these, a small integer among the arguments is taken for a counter, and not a switch."""
MOST_OUTCOMES = 1024  # One for each batch size and length.


@dataclass(eq=False)
class _Open:
    """A step that has not been learned from yet."""

    step: Step
    routes: Routes
    sizes: tuple[int, ...]
    allowance: Allowance | None
    footprint: Footprint | None = None
    served_by: Route | None = None
    is_running: bool = True
    is_over: bool = False


class TrainingRun:
    def __init__(self, models: Models, budget: Budget, on_miss: str, is_module: bool) -> None:
        """A call of a module that is made while earlier ones await their backward is part of their step."""
        self.models, self.budget, self.on_miss, self._is_module = models, budget, on_miss, is_module
        self._routes: dict[Hashable, Routes] = {}
        self._open: list[_Open] = []
        self._appetites: dict[type, float] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def step(self, forward: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.budget:
            result = _run(step := Step(), forward)
            for code in step.codes:
                record(code.plan)
            return result
        # With other ranks, a refusal has to wait for the end of the forward, where they all meet.
        groups = ranks.groups_of(self.models)
        with self._lock:
            opened = self._joined() or self._begin(args, kwargs, may_refuse=not groups)
        step = opened.step
        try:
            result = _run(step, forward)
        except BaseException:
            with self._lock:
                self._open.remove(opened)
            raise
        with self._lock:
            step.forwards.append(Pending(reachable(result)))
            error = self._judge(opened, result, (args, kwargs))
            opened.is_running = False
        assert step.outcome is not None
        for plan in step.outcome.plans:
            record(plan)
        if error := ranks.shared_verdict(groups, self.models.device, error) if groups else error:
            self._refuse(error, opened)
        return result

    def _joined(self) -> _Open | None:
        """Learns from the steps that are over, and returns this thread's if it is not."""
        found = None
        for opened in [each for each in self._open if not each.is_running]:
            forwards = opened.step.forwards
            if not (self._is_module and all(forwards) and 0 < len(forwards) < MOST_FORWARDS):
                self._open.remove(opened)
                self._learn(opened)
            elif opened.step.thread == threading.get_ident():
                found, opened.is_running = opened, True
        return found

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_refuse: bool) -> _Open:
        # Trainers pass a function the batch's index.
        has_switches = self._is_module and len(self._routes) < MOST_KINDS
        inputs = Inputs.of(args, kwargs, self.models.modes(), has_switches)
        routes = self._routes.get(inputs.kind) or self._routes.setdefault(inputs.kind, Routes(inputs.sizes))
        routes.note_step(inputs.sizes)
        covering, allowance = self._forecast(routes, inputs.sizes)
        if covering and may_refuse and all(route.may_refuse for route in covering):
            errors = [self._verdict(route.assignment, allowance) for route in covering if route.assignment]
            if all(errors):
                self._refuse(errors[0])
        device = self.models.device
        step = Step(covering, Survey(device) if covering else Survey(device, self.models.notice))
        step.vet = partial(self._vet, allowance) if may_refuse else None
        step.on_rerun = partial(self._check_rerun, weakref.ref(step))
        self._open.append(opened := _Open(step, routes, inputs.sizes, allowance))
        return opened

    def _forecast(self, routes: Routes, sizes: tuple[int, ...]) -> tuple[list[Route], Allowance | None]:
        """The routes to follow, with their plans compiled. Solving one can narrow the sizes it covers."""
        allowance, rounds = self._allowance(), 0
        while True:
            covering = routes.covering(sizes)
            if not (stale := [route for route in covering if self._is_stale(route, allowance, rounds)]):
                return covering, allowance
            for route in stale:
                route.solve(self.budget, allowance.safe if allowance else 0)
                for plan in route.assignment.plans if route.assignment else ():
                    log.info("%s", plan)
            routes.outcomes.clear()
            allowance, rounds = self._allowance(), rounds + 1

    def _is_stale(self, route: Route, allowance: Allowance | None, rounds: int) -> bool:
        found = route.assignment
        if found is None or not found.is_current:
            return True
        if allowance is None or found.limit is None or rounds >= AUTO_ROUNDS:
            return False
        if not fits(found.peak, int(allowance.safe * TOLERATED)):
            return found.fits  # Otherwise these are the lowest plans already.
        is_slowed = found.recomputes or route.repeated > 0
        return is_slowed and allowance.safe > max(found.limit, found.peak) * WORTH_GROWING

    def _judge(self, opened: _Open, result: Any, arguments: Any) -> BudgetError | None:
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

    def _assess(self, opened: _Open) -> None:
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
            is_loose = found.recomputes and route.looseness(opened.sizes, step.calls) > LOOSEST
            opened.served_by = route if len(found.calls) == len(step.calls) and not is_loose else None
        else:
            usual = opened.footprint.surroundings(repeated=step.repeated if self.budget.lowest else ())
            free = opened.allowance.limit if opened.allowance else 0
            ran, opened.served_by = ran.within(limit_of(self.budget, step.calls, usual, free)), None
        step.outcome = ran

    def _watch_functions(self, opened: _Open, key: Hashable) -> None:
        """A custom Function's backward is measured as it runs, and the step is then judged again."""
        assert opened.step.survey is not None
        device, reference = opened.step.survey.device, weakref.ref(opened)

        def finish(event: Event, kind: type, inner: Survey, *_: object) -> None:
            inner.watcher.stop()
            event.backward = max(forward_peak(each, device) for each in inner.events)
            self._appetites[kind] = event.backward / max(forward_peak(event, device) - event.before, 1)
            if (later := reference()) and later.step.survey and not later.is_running:
                with self._lock:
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

    def _error_or_warning(self, opened: _Open, is_in_time: bool) -> BudgetError | None:
        """A step that nothing foretold is refused. A run that is under way is told, and goes on."""
        step = opened.step
        assert step.outcome is not None
        if not (error := self._verdict(step.outcome, opened.allowance)):
            return None
        if is_in_time or (step.routes and all(r.may_refuse and not r.has_room for r in step.routes)):
            return error
        opened.is_over = True
        limit = opened.allowance.limit if opened.allowance else step.outcome.limit
        self._warn_of_excess(step.outcome.peak, limit or 0, _cause(step))
        return None

    def _learn(self, opened: _Open) -> None:
        step, routes = opened.step, opened.routes
        if opened.served_by:
            routes.note_need(opened.served_by)
        elif opened.footprint and step.survey and step.survey.device == self.models.refreshed().device:
            is_unawares = step.is_foreseen or len(step.forwards) > 1 or opened.is_over
            headroom = HEADROOM if step.is_foreseen and routes.knows(step.calls) else 1.0
            route = Route(
                opened.sizes, step.calls, opened.footprint, routes.varying, headroom, not is_unawares
            )
            routes.add(route, opened.is_over)

    def _vet(self, allowance: Allowance | None, call: GraphCall, code: Code, footprint: Footprint) -> None:
        around = footprint.surroundings()
        limit = limit_of(self.budget, [call], around, allowance.limit if allowance else 0)
        self._refuse(self._verdict(Assignment.of([call], [code], around, limit), allowance))

    def _verdict(self, ran: Assignment, allowance: Allowance | None) -> BudgetError | None:
        limit = allowance.limit if allowance else ran.limit or 0
        if self.budget.lowest or fits(ran.peak, int(limit * TOLERATED) if allowance else limit):
            return None
        return ran.refusal(limit)

    def _refuse(self, error: BudgetError | None, opened: _Open | None = None) -> None:
        if error and self.on_miss == "raise":
            if opened:
                opened.step.forwards.clear()  # The traceback keeps its results, but no forward may join it.
            raise error
        if error:
            self._warn_once("refused", f"{error}\nRunning the lowest plans, as on_miss='warn'.")

    def _check_rerun(self, reference: Callable[[], Step | None], index: int, rerun: Code) -> None:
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

    def _allowance(self) -> Allowance | None:
        if not self.budget.auto:
            return None
        return free_memory.allowance(self.models.device, self.models.trained(), self.models.have_stepped())


def _cause(step: Step) -> str:
    if len(step.forwards) > 1 and not step.routes:
        return "a forward ran while an earlier one awaited its backward"
    if not step.is_foreseen:
        return "the backward of a custom autograd Function took more than its forward"
    if step.routes:
        return "its eager code took more memory than in earlier steps"
    return "it ran other graphs than earlier steps did, or on larger tensors than its arguments showed"


def _run(step: Step, forward: Callable[[], Any]) -> Any:
    token = current.set(step)
    try:
        return step.survey.watcher.watching(forward) if step.survey else forward()
    finally:
        current.reset(token)
