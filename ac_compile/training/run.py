"""One budget over the steps of a training run: forecasts each step, judges it, and learns from it.

A step is judged after each of its forwards, from its survey. It is learned from when the next one starts,
since until then another forward may join it, and its backward may show more.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..budget import Budget, fits
from ..eager import snapshot
from ..recording import log, record
from . import free_memory, ranks
from ._torch import dynamo
from .assigning import GraphCall
from .breaks import Breaks
from .footprint import Footprint
from .free_memory import Allowance
from .inputs import Inputs
from .judge import TOLERATED, Judge, OpenStep
from .models import Models
from .pending import Pending
from .reprieve import Reprieve
from .routes import HEADROOM, Route, Routes, limit_of
from .step import AMPLE, Step, current
from .survey import Survey, reachable

# "auto" plans again when it could use this much more.
WORTH_GROWING = 1.2
# Compiling takes host memory too, so "auto" looks again afterwards.
AUTO_ROUNDS = 3
MOST_KINDS = 4
"""Beyond these, a small integer among the arguments is taken for a counter, and not a switch."""


class TrainingRun:
    def __init__(self, models: Models, budget: Budget, on_miss: str, is_module: bool) -> None:
        """A call that is made while earlier ones await their backward is part of their step."""
        self.models, self.budget, self._is_module = models, budget, is_module
        self._routes: dict[Hashable, Routes] = {}
        self._open: list[OpenStep] = []
        self._judge = Judge(models, budget, on_miss)
        self._has_overlapped = False
        self._forecaster = free_memory.Forecaster() if budget.auto else None

    def step(self, forward: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.budget:
            result = _run(step := Step(), forward)
            for code in step.codes:
                record(code.plan)
            return result
        # With other ranks, a refusal has to wait for the end of the forward, where they all meet.
        groups = ranks.groups_of(self.models)
        # Planning needs Dynamo's lock, and Dynamo holds it as it calls us. A second lock would deadlock.
        with dynamo.compile_lock:
            opened = self._joined() or self._begin(args, kwargs, may_refuse=not groups)
        step = opened.step
        step.may_overlap = self._has_overlapped
        try:
            result = _run(step, forward)
        except BaseException:
            with dynamo.compile_lock:
                self._open.remove(opened)
            raise
        with dynamo.compile_lock:
            on_backward = partial(_catch_up, self._judge, weakref.ref(opened))
            step.forwards.append(Pending(reachable(result), on_backward=on_backward))
            error = self._judge.after_forward(opened, result, (args, kwargs))
            opened.is_running = False
        assert step.outcome is not None
        for plan in step.outcome.plans:
            record(plan)
        is_on_its_own = bool(groups) and not ranks.are_in_step(self.models)
        if groups and not is_on_its_own:
            error = ranks.shared_verdict(groups, error)
        self._judge.refuse(error, opened, must_go_on=is_on_its_own)
        return result

    def _joined(self) -> OpenStep | None:
        """Learns from the steps that are over, and returns this thread's if it is not."""
        found = None
        for opened in [each for each in self._open if not each.is_running]:
            forwards = opened.step.forwards
            if not (forwards and all(forwards)):
                self._open.remove(opened)
                self._judge.catch_up(opened)
                self._learn(opened)
            elif opened.step.thread == threading.get_ident():
                found, opened.is_running, self._has_overlapped = opened, True, True
        return found

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_refuse: bool) -> OpenStep:
        # Trainers pass a function the batch's index.
        has_switches = self._is_module and len(self._routes) < MOST_KINDS
        inputs = Inputs.of(args, kwargs, self.models.modes(), has_switches)
        routes = self._routes.get(inputs.kind) or self._routes.setdefault(inputs.kind, Routes(inputs.sizes))
        routes.note_step(inputs.sizes)
        covering, allowance = self._forecast(routes, inputs.sizes)
        if may_refuse and self._judge.on_miss == "raise":
            self._judge.vet_routes(covering, allowance)
        device = self.models.device
        step = Step(covering, Survey(device) if covering else Survey(device, self.models.notice))
        untraced = covering[0].untraced if covering else routes.untraced or frozenset()
        step.breaks = Breaks(
            self.budget, allowance.limit if allowance else 0, untraced, routes.untraced is None
        )
        if not covering:  # A share is not known in bytes yet, and comes to nothing here.
            limit = self.budget.in_bytes(lambda: 0, lambda: 0, allowance.safe if allowance else 0)
            step.reprieve = Reprieve((limit or 0) // AMPLE)
        step.foretell = partial(self._foretell, routes, inputs.sizes, device)
        if not self.budget.lowest:
            step.limit_of = lambda calls, around: limit_of(self.budget, calls, around, _free(allowance))
        step.on_rerun = partial(self._judge.check_rerun, weakref.ref(step))
        self._open.append(opened := OpenStep(step, routes, inputs.sizes, allowance))
        step.vet = partial(self._judge.vet, weakref.ref(opened)) if may_refuse else None
        return opened

    def _forecast(self, routes: Routes, sizes: tuple[int, ...]) -> tuple[list[Route], Allowance | None]:
        """The routes to follow, with their plans compiled. Solving one can narrow the sizes it covers."""
        allowance, rounds = self._allowance(), 0
        while True:
            covering = routes.covering(sizes)
            if not (stale := [route for route in covering if self._is_stale(route, allowance, rounds)]):
                return covering, allowance
            for route in stale:
                self._solve(route, allowance)
            routes.outcomes.clear()
            allowance, rounds = self._allowance(), rounds + 1

    def _foretell(
        self,
        routes: Routes,
        sizes: tuple[int, ...],
        device: torch.device,
        call: GraphCall,
        footprint: Footprint,
    ) -> Route | None:
        """The graph may have shown parameters that had not been found, and on another device."""
        if self.models.refreshed().device != device:
            return None
        self._solve(route := Route(sizes, [call], footprint, routes.varying), self._allowance())
        with dynamo.compile_lock:
            routes.add(route, was_over=False)
        return route

    def _solve(self, route: Route, allowance: Allowance | None) -> None:
        route.solve(self.budget, _free(allowance))
        for plan in route.assignment.plans if route.assignment else ():
            log.info("%s", plan)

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

    def _learn(self, opened: OpenStep) -> None:
        step, routes = opened.step, opened.routes
        if not step.breaks or opened.is_superseded:
            return
        if opened.served_by:
            routes.note_need(opened.served_by)
        elif opened.footprint and step.survey and step.survey.device == self.models.refreshed().device:
            is_unawares = step.is_foreseen or len(step.forwards) > 1
            headroom = HEADROOM if step.is_foreseen and routes.knows(step.calls) else 1.0
            recorded = opened.sizes, step.calls, opened.footprint, routes.varying
            route = Route(*recorded, headroom, not is_unawares, step.breaks.untraced)
            routes.add(route, opened.is_over)

    def _allowance(self) -> Allowance | None:
        if self._forecaster is None:
            return None
        return self._forecaster.allowance(self.models.device, self.models.trained())


def _free(allowance: Allowance | None) -> int:
    return allowance.budget() if allowance else 0


def _catch_up(judge: Judge, reference: Callable[[], OpenStep | None]) -> None:
    if (opened := reference()) and not opened.is_judged:
        judge.catch_up(opened)


def _run(step: Step, forward: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        stack.callback(current.reset, current.set(step))
        if step.survey is None:
            return forward()
        stack.callback(snapshot.on_copy.reset, snapshot.on_copy.set(step.survey.note_copy))
        stack.enter_context(snapshot.watched)
        snapshot.unseal_all()
        return step.survey.watcher.watching(forward)
