"""One budget over the steps of a training run: forecasts each step, and judges it after its forward."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._torch import parallel
from .._torch.eager_tensors import version
from .._torch.ops import leaves
from ..compilers.devices import profile_of
from ..errors import BudgetError
from ..plan import Plan, format_bytes
from ..runtime import free_memory, ranks
from ..runtime.footprint import Recorder
from ..runtime.free_memory import Allowance
from ..runtime.inputs import Inputs
from ..runtime.recording import log, record
from ..runtime.sharded import sharding_of
from ..runtime.sharing import Surroundings, heights
from .allocation import Call
from .budget import Budget
from .describe import budget_error
from .graph import Variant
from .routes import LOOSEST, Allocation, Route, Routes, limit_of
from .step import Step, current

# "auto" plans again when it could use this much more, or when a plan eats this far into the margin.
WORTH_GROWING, TOLERATED = 1.2, 1 + free_memory.MARGIN / 4
# Compiling takes host memory too, so "auto" looks again afterwards.
AUTO_ROUNDS = 3
ALONE = Surroundings((0,), (0, 0))


class Session:
    def __init__(self, model: nn.Module, budget: Budget, on_miss: str) -> None:
        self.model, self.budget, self.on_miss = model, budget, on_miss
        self._routes: dict[Hashable, Routes] = {}
        self._first_versions: list[int] | None = None
        self._has_warned = False

    def step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.budget:
            step = Step((), None, None, lambda *_: None)
            result = _run(step, forward, args, kwargs)
            for variant in step.variants:
                record(variant.plan)
            return result
        device = free_memory.main_device((*leaves((args, kwargs)), *self.model.parameters()))
        groups = ranks.groups_of(self.model)
        inputs = Inputs.of(args, kwargs, self._modes(device))
        routes = self._routes.setdefault(inputs.kind, Routes(inputs.sizes))
        route, allowance = self._forecast(routes, inputs, device)
        forecast = route and route.allocation
        is_loose = route and forecast and forecast.recomputes and route.looseness(inputs.sizes) > LOOSEST
        recorder = Recorder(device, profile_of(device).allocated) if route is None or is_loose else None
        vet = (lambda *_: None) if groups else partial(self._vet, allowance)
        if forecast and not groups:
            self._judge(forecast, allowance, [], device)

        step = Step(route.calls if route else (), forecast, recorder, vet)
        result = _run(step, forward, args, kwargs)
        step.outcome = self._learn(step, routes, route, inputs, allowance, (result, (args, kwargs)))
        for plan in step.outcome.plans:
            record(plan)
        has_strayed = forecast is not None and not step.kept_to_route
        self._judge(step.outcome, allowance, groups, device, has_strayed)
        return result

    def _forecast(
        self, routes: Routes, inputs: Inputs, device: torch.device
    ) -> tuple[Route | None, Allowance | None]:
        """The route to follow, with its plans compiled. Solving one can narrow the sizes that it covers."""
        allowance, rounds = self._allowance(device), 0
        while (route := routes.covering(inputs.sizes)) and self._is_stale(route, allowance, rounds):
            route.solve(self.budget, allowance and allowance.aim)
            assert route.allocation is not None
            for plan in route.allocation.plans:
                log.info("%s", plan)
            allowance, rounds = self._allowance(device), rounds + 1
        return route, allowance

    def _is_stale(self, route: Route, allowance: Allowance | None, rounds: int) -> bool:
        found = route.allocation
        if found is None or not all(map(lambda c, v: c.graph.is_current(v), route.recorded, found.variants)):
            return True
        if allowance is None or found.limit is None or rounds >= AUTO_ROUNDS:
            return False
        is_lowest = found.peak > found.limit
        if found.peak > allowance.aim * TOLERATED:
            return not is_lowest
        return found.recomputes and allowance.aim > max(found.limit, found.peak) * WORTH_GROWING

    def _learn(
        self,
        step: Step,
        routes: Routes,
        route: Route | None,
        inputs: Inputs,
        allowance: Allowance | None,
        kept: tuple[Any, Any],
    ) -> Allocation:
        """Updates the routes, and returns what the step ran."""
        if route and not step.kept_to_route:
            routes.drop(route, step.calls)
        if step.recorder:
            attributes = [value for module in self.model.modules() for value in vars(module).values()]
            stashed = [value for value in attributes if isinstance(value, (torch.Tensor, list, tuple))]
            footprint = step.recorder.finish(kept[0], (kept[1], stashed), sharding_of(self.model))
            routes.add(Route(inputs.sizes, step.calls, footprint, routes.varying))
            step.recorder = None
        if step.forecast and step.variants == step.forecast.variants:
            return step.forecast
        if step.forecast:
            return Allocation.of(
                step.variants, _stretched(step.forecast.around, len(step.calls)), step.forecast.limit
            )
        return self._as_run(step.calls, step.variants, footprint.surroundings(), allowance)

    def _as_run(
        self, calls: list[Call], variants: list[Variant], around: Surroundings, allowance: Allowance | None
    ) -> Allocation:
        if self.budget.lowest:
            return Allocation.of(
                variants, around, max(heights([variant.cost for variant in variants], around))
            )
        return Allocation.of(
            variants, around, allowance.limit if allowance else limit_of(self.budget, calls, around)
        )

    def _vet(self, allowance: Allowance | None, call: Call, variant: Variant) -> None:
        self._judge(self._as_run([call], [variant], ALONE, allowance), allowance, [], torch.device("cpu"))

    def _judge(
        self,
        ran: Allocation,
        allowance: Allowance | None,
        groups: list[Any],
        device: torch.device,
        has_strayed: bool = False,
    ) -> None:
        limit = allowance.limit if allowance else ran.limit or 0
        is_over = ran.peak > limit * (TOLERATED if allowance else 1) and not self.budget.lowest
        if is_over and has_strayed:
            warnings.warn(
                f"This step ran other graphs than the one that it was planned from, and may take "
                f"{format_bytes(ran.peak)}, over the budget of {format_bytes(limit)}. The next steps run the "
                "lowest plans until the graphs settle.",
                stacklevel=2,
            )
        failed, floor, rank = is_over and not has_strayed, ran.peak, None
        if groups:
            floor, rank = ranks.highest_floor(groups, device, floor if failed else 0, failed)
        if failed or rank is not None:
            self._miss(_error(ran, limit, floor) if failed else _error_of_rank(rank, floor))

    def _miss(self, error: BudgetError) -> None:
        if self.on_miss == "raise":
            raise error
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{error}\nRunning the lowest plans, as on_miss='warn'.", stacklevel=2)

    def _allowance(self, device: torch.device) -> Allowance | None:
        if not self.budget.auto:
            return None
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        versions = list(map(version, trained))
        self._first_versions = self._first_versions or versions
        return free_memory.allowance(device, trained, optimizer_has_stepped=versions != self._first_versions)

    def _modes(self, device: torch.device) -> Hashable:
        """What changes a step's graphs or its gradients, besides its arguments."""
        trained = sum(parameter.requires_grad for parameter in self.model.parameters())
        autocast = torch.is_autocast_enabled(device.type)
        return self.model.training, autocast, trained, parallel.syncs_gradients(self.model)


def _run(step: Step, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = current.set(step)
    try:
        with step.recorder.watcher if step.recorder else nullcontext():
            return forward(args, kwargs)
    finally:
        current.reset(token)


def _stretched(around: Surroundings, calls: int) -> Surroundings:
    """A guess for a step that was not recorded: the old figures, and their highest for any further calls."""
    during = (*around.during, *[max(around.during, default=0)] * calls)
    return Surroundings(during[:calls], (*around.between, *[max(around.between)] * calls)[: calls + 1])


def _error(ran: Allocation, limit: int, floor: int) -> BudgetError:
    """Names the tensors of the call at the peak, and what was held around it."""
    found = heights([variant.cost for variant in ran.variants], ran.around)
    place = found.index(ran.peak)
    held = sum(variant.cost.held for variant in ran.variants[: place // 2])
    own = ran.variants[place // 2].plan if place % 2 else None
    rest = ran.peak - held - (own.peak if own else 0)
    note = (
        f"at that peak, {place // 2} earlier graph calls hold {format_bytes(held)}, and eager code, gradients "
        f"and returned tensors {format_bytes(rest)}"
    )
    plan = own or Plan(0, None, 0.0, 1.0, (), (), ())
    notes = (*plan.notes, *[note] * bool(held or rest))
    error = budget_error(replace(plan, peak=ran.peak, budget=limit, notes=notes))
    return BudgetError(str(error), floor)


def _error_of_rank(rank: int | None, floor: int) -> BudgetError:
    return BudgetError(
        f"Rank {rank} cannot meet its budget, so every rank stops before the backward. Its own error has the "
        f"details. Use budget={floor} or more there, or a smaller batch.",
        floor,
    )
