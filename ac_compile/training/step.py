"""One forward of a compiled model: gives each graph call its plan, as the calls come."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from ..budget import fits
from ..graph import Code, Setup
from ..plan import format_bytes
from ..recording import record
from ._torch import dynamo
from ._torch.kept import Kept
from .assigning import GraphCall
from .footprint import Surveyor
from .graphs import StepGraph
from .routes import Assignment
from .sharing import Surroundings

MODEL_FRAME, BLOCK_FRAME = "ac_compile_model", "ac_compile_block"
current: ContextVar[Step | None] = ContextVar("ac_compile_step", default=None)


class Step:
    """Follows `forecast` for as long as the calls match it, and runs the lowest plans otherwise."""

    def __init__(
        self,
        forecast: Assignment | None,
        surveyor: Surveyor | None,
        vet: Callable[[GraphCall, Code, Surroundings], None] | None,
    ) -> None:
        """`vet` may refuse a graph that is the whole model, before it runs."""
        self.forecast, self.surveyor, self._vet = forecast, surveyor, vet
        self._expected = forecast.calls if forecast else []
        self.calls: list[GraphCall] = []
        self.codes: list[Code] = []
        self._is_on_route = forecast is not None
        self.outcome: Assignment | None = None

    @property
    def kept_to_route(self) -> bool:
        return self._is_on_route and len(self.calls) == len(self._expected)

    def run(self, graph: StepGraph, args: Sequence[Any]) -> Sequence[Any]:
        with self.surveyor.watcher.paused() if self.surveyor else nullcontext():
            call = GraphCall(graph, graph.caps_of(args))
            code = _admitted(graph, self._code(call), args)
            if self.surveyor:
                self.surveyor.keep(graph.state_bytes)
            if graph.is_whole and self._vet and self.surveyor and not self._is_on_route:
                self._vet(call, code, self.surveyor.alone().surroundings())
            results = graph.run(code, args, partial(self._warn_of_rerun, len(self.calls)))
            self.calls.append(call)
            self.codes.append(code)
            if self.surveyor:
                self.surveyor.call(args, results)
        return results

    def _code(self, call: GraphCall) -> Code:
        index = len(self.calls)
        self._is_on_route = (
            self._is_on_route and index < len(self._expected) and _is_within(call, self._expected[index])
        )
        return self.forecast.codes[index] if self.forecast and self._is_on_route else call.lowest()

    def _warn_of_rerun(self, index: int, rerun: Code) -> None:
        if self.outcome is None or self.outcome.limit is None:
            return
        held = sum(code.cost.held for code in self.codes[: index + 1])
        if not fits(peak := held + self.outcome.around.during[index] + rerun.cost.peak, self.outcome.limit):
            warnings.warn(
                "An output other than the loss got its first gradient, so its graph runs a second time. This "
                f"step may take {format_bytes(peak)}, over the budget of {format_bytes(self.outcome.limit)}. "
                "Later steps plan for that gradient.",
                stacklevel=2,
            )


def compile_for_steps(
    module: fx.GraphModule, inputs: Sequence[Any], setup: Setup, has_budget: bool
) -> Callable[..., Any]:
    kept = Kept(module, inputs)
    role = {MODEL_FRAME: "model", BLOCK_FRAME: "block"}.get(kept.code.co_name.rpartition("_")[0], "")
    graph = StepGraph(kept, setup, has_budget, role)
    if graph.first.has_backward:
        return partial(_run_training, graph)
    return partial(_run_inference, module, graph.first.run)


def _run_training(graph: StepGraph, *args: Any) -> Sequence[Any]:
    if dynamo.is_tracing():
        return graph.run(graph.first, args, lambda _: None)
    if (step := current.get()) is not None:
        return step.run(graph, args)
    code = _admitted(graph, graph.lowest(graph.caps_of(args)), args)
    record(code.plan)
    return graph.run(code, args, lambda _: None)


def _run_inference(module: fx.GraphModule, run: Callable[..., Any], *args: Any) -> Any:
    step = current.get()
    if step and step.surveyor and not dynamo.is_tracing():
        return step.surveyor.inference(module.forward, run, args)
    return run(*args)


def _admitted(graph: StepGraph, code: Code, args: Sequence[Any]) -> Code:
    """Only the first code is sure to serve all the sizes that Dynamo sends."""
    if graph.kept.satisfies(args, code.conditions):
        return code
    if _is_within(GraphCall(graph, graph.caps_of(args)), GraphCall(graph, graph.first_caps)):
        return graph.first
    warnings.warn(
        "A plan's code does not serve this call's sizes, so the first plan runs, and its peak at these sizes "
        "is not known. Pass dynamic=False to compile for each size.",
        stacklevel=2,
    )
    return replace(graph.first, cost=code.cost)


def _is_within(call: GraphCall, expected: GraphCall) -> bool:
    pairs = zip(call.caps, expected.caps, strict=False)
    return call.graph is expected.graph and all(size <= cap for (_, size), (_, cap) in pairs)
