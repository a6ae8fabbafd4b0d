"""One budget over the steps of a training run: forecasts each step, and judges it after its forward."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..budget import Budget, fits
from ..cost.devices import main_device, profile_of
from ..eager import tensors
from ..errors import BudgetError
from ..graph import Code
from ..joint import leaves
from ..plan import format_bytes
from ..recording import log, record
from . import free_memory, ranks
from ._torch import parallel
from .assigning import GraphCall
from .footprint import Footprint, Surveyor
from .free_memory import Allowance
from .inputs import Inputs
from .routes import LOOSEST, Assignment, Route, Routes, limit_of
from .sharded import Sharding, sharding_of
from .sharing import Surroundings
from .step import Step, current

# "auto" plans again when it could use this much more, or when a plan eats this far into the margin.
WORTH_GROWING, TOLERATED = 1.2, 1 + free_memory.MARGIN / 4
# Compiling takes host memory too, so "auto" looks again afterwards.
AUTO_ROUNDS = 3


class TrainingRun:
    def __init__(self, model: nn.Module, budget: Budget, on_miss: str) -> None:
        self.model, self.budget, self.on_miss = model, budget, on_miss
        self._routes: dict[Hashable, Routes] = {}
        self._first_versions: list[int] | None = None
        self._has_warned = False

    def step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.budget:
            step = Step(None, None, None)
            result = _run(step, forward, args, kwargs)
            for code in step.codes:
                record(code.plan)
            return result
        parameters = list(self.model.parameters())
        device = main_device((*leaves((args, kwargs)), *parameters))
        groups = ranks.groups_of(self.model, parameters)
        inputs = Inputs.of(args, kwargs, self._modes(device, parameters))
        routes = self._routes.setdefault(inputs.kind, Routes(inputs.sizes))
        route, allowance = self._forecast(routes, inputs, device)

        # With other ranks, a refusal has to wait for the end of the forward, where they all meet.
        step = self._begin(route, inputs, allowance, device, may_refuse=not groups)
        result = _run(step, forward, args, kwargs)
        footprint = self._footprint(step, result, (args, kwargs))
        if route and not step.kept_to_route:
            routes.drop(route, step.calls)
        if footprint:
            routes.add(Route(inputs.sizes, step.calls, footprint, routes.varying))

        step.outcome = self._outcome(step, footprint, allowance)
        for plan in step.outcome.plans:
            record(plan)
        error = self._verdict(step.outcome, allowance, has_strayed=bool(route) and not step.kept_to_route)
        self._report(ranks.shared_verdict(groups, device, error) if groups else error)
        return result

    def _begin(
        self,
        route: Route | None,
        inputs: Inputs,
        allowance: Allowance | None,
        device: torch.device,
        may_refuse: bool,
    ) -> Step:
        forecast = route.assignment if route else None
        if forecast and may_refuse:
            self._report(self._verdict(forecast, allowance))
        is_loose = route and forecast and forecast.recomputes and route.looseness(inputs.sizes) > LOOSEST
        surveyor = Surveyor(device, profile_of(device).allocated) if route is None or is_loose else None
        return Step(forecast, surveyor, partial(self._vet, allowance) if may_refuse else None)

    def _forecast(
        self, routes: Routes, inputs: Inputs, device: torch.device
    ) -> tuple[Route | None, Allowance | None]:
        """The route to follow, with its plans compiled. Solving one can narrow the sizes that it covers."""
        allowance, rounds = self._allowance(device), 0
        while (route := routes.covering(inputs.sizes)) and self._is_stale(route, allowance, rounds):
            route.solve(self.budget, allowance.safe if allowance else 0)
            assert route.assignment is not None
            for plan in route.assignment.plans:
                log.info("%s", plan)
            allowance, rounds = self._allowance(device), rounds + 1
        return route, allowance

    def _is_stale(self, route: Route, allowance: Allowance | None, rounds: int) -> bool:
        found = route.assignment
        if found is None or not found.is_current:
            return True
        if allowance is None or found.limit is None or rounds >= AUTO_ROUNDS:
            return False
        if not fits(found.peak, int(allowance.safe * TOLERATED)):
            return found.fits  # Otherwise these are the lowest plans already.
        return found.recomputes and allowance.safe > max(found.limit, found.peak) * WORTH_GROWING

    def _footprint(self, step: Step, result: Any, arguments: Any) -> Footprint | None:
        surveyor, step.surveyor = step.surveyor, None
        if surveyor is None:
            return None
        sharding = sharding_of(self.model)
        if len(step.calls) == 1 and step.calls[0].graph.is_whole and sharding == Sharding():
            return surveyor.alone()
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        stashed = [value for value in attributes if isinstance(value, (torch.Tensor, list, tuple))]
        return surveyor.finish(result, (arguments, stashed), sharding)

    def _outcome(self, step: Step, footprint: Footprint | None, allowance: Allowance | None) -> Assignment:
        """What the step ran."""
        if (forecast := step.forecast) is None:
            assert footprint is not None
            return self._as_run(step.calls, step.codes, footprint.surroundings(), allowance)
        if step.codes == forecast.codes:
            return forecast
        return Assignment.of(
            step.calls, step.codes, forecast.around.stretched(len(step.calls)), forecast.limit
        )

    def _as_run(
        self, calls: list[GraphCall], codes: list[Code], around: Surroundings, allowance: Allowance | None
    ) -> Assignment:
        limit = limit_of(self.budget, calls, around, allowance.limit if allowance else 0)
        return Assignment.of(calls, codes, around, limit)

    def _vet(self, allowance: Allowance | None, call: GraphCall, code: Code, around: Surroundings) -> None:
        self._report(self._verdict(self._as_run([call], [code], around, allowance), allowance))

    def _verdict(
        self, ran: Assignment, allowance: Allowance | None, has_strayed: bool = False
    ) -> BudgetError | None:
        limit = allowance.limit if allowance else ran.limit or 0
        if self.budget.lowest or fits(ran.peak, int(limit * TOLERATED) if allowance else limit):
            return None
        if not has_strayed:
            return ran.refusal(limit)
        warnings.warn(
            f"This step ran other graphs than the one that it was planned from, and may take "
            f"{format_bytes(ran.peak)}, over the budget of {format_bytes(limit)}. The next steps run the "
            "lowest plans until the graphs settle.",
            stacklevel=2,
        )
        return None

    def _report(self, error: BudgetError | None) -> None:
        if error and self.on_miss == "raise":
            raise error
        if error and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{error}\nRunning the lowest plans, as on_miss='warn'.", stacklevel=2)

    def _allowance(self, device: torch.device) -> Allowance | None:
        if not self.budget.auto:
            return None
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        versions = list(map(tensors.version, trained))
        self._first_versions = self._first_versions or versions
        return free_memory.allowance(device, trained, optimizer_has_stepped=versions != self._first_versions)

    def _modes(self, device: torch.device, parameters: list[nn.Parameter]) -> Hashable:
        """What changes a step's graphs or its gradients, besides its arguments."""
        trained = sum(parameter.requires_grad for parameter in parameters)
        autocast = torch.is_autocast_enabled(device.type)
        return self.model.training, autocast, trained, parallel.syncs_gradients(self.model)


def _run(step: Step, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = current.set(step)
    try:
        with step.surveyor.watcher if step.surveyor else nullcontext():
            return forward(args, kwargs)
    finally:
        current.reset(token)
