"""One forward of a compiled model: gives each graph call its plan, as the calls come."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import fx

from ..api import Backend
from ..graph.planning import Request
from ..plan import format_bytes
from ..recording import record
from ._torch import dynamo
from .assigning import Call
from .footprint import Recorder
from .graphs import Graph, Variant
from .routes import Allocation
from .sharing import Surroundings

MODEL_FRAME, BLOCK_FRAME = "ac_compile_model", "ac_compile_block"
current: ContextVar[Step | None] = ContextVar("ac_compile_step", default=None)


class Step:
    """Follows `forecast` for as long as the calls match it, and runs the lowest plans otherwise."""

    def __init__(
        self,
        forecast: Allocation | None,
        recorder: Recorder | None,
        vet: Callable[[Call, Variant, Surroundings], None] | None,
    ) -> None:
        """`vet` may refuse a graph that is the whole model, before it runs."""
        self.forecast, self.recorder, self._vet = forecast, recorder, vet
        self._expected = forecast.calls if forecast else []
        self.calls: list[Call] = []
        self.variants: list[Variant] = []
        self._is_on_route = forecast is not None
        self.outcome: Allocation | None = None

    @property
    def kept_to_route(self) -> bool:
        return self._is_on_route and len(self.calls) == len(self._expected)

    def run(self, graph: Graph, args: Sequence[Any]) -> Sequence[Any]:
        with self.recorder.watcher.paused() if self.recorder else nullcontext():
            call = Call(graph, graph.caps_of(args))
            variant = _admitted(graph, self._variant(call), args)
            if graph.is_whole and self._vet and self.recorder and not self._is_on_route:
                self._vet(call, variant, self.recorder.alone().surroundings())
            results = graph.run(variant, args, partial(self._warn_of_rerun, len(self.calls)))
            self.calls.append(call)
            self.variants.append(variant)
            if self.recorder:
                self.recorder.call(args, results)
        return results

    def _variant(self, call: Call) -> Variant:
        index = len(self.calls)
        self._is_on_route = (
            self._is_on_route and index < len(self._expected) and _is_within(call, self._expected[index])
        )
        return (
            self.forecast.variants[index]
            if self.forecast and self._is_on_route
            else call.graph.lowest(call.caps)
        )

    def _warn_of_rerun(self, index: int, rerun: Variant) -> None:
        if self.outcome is None or self.outcome.limit is None:
            return
        held = sum(variant.cost.held for variant in self.variants[: index + 1])
        if (peak := held + self.outcome.around.during[index] + rerun.cost.peak) > self.outcome.limit:
            warnings.warn(
                "An output other than the loss got its first gradient, so its graph runs a second time. This "
                f"step may take {format_bytes(peak)}, over the budget of {format_bytes(self.outcome.limit)}. "
                "Later steps plan for that gradient.",
                stacklevel=2,
            )


@dataclass(frozen=True)
class SharedBackend(Backend):
    """Its graphs belong to no model and no budget, so models with equal settings share them."""

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], request: Request, settings: dict[str, Any]
    ) -> Callable[..., Any]:
        source = dynamo.Source(module, inputs)
        role = {MODEL_FRAME: "model", BLOCK_FRAME: "block"}.get(source.code.co_name.rpartition("_")[0], "")
        graph = Graph(source, request, settings, role)
        run = graph.compile_first(inputs)
        return partial(_run_inference, module, run) if graph.first is None else partial(_run_training, graph)


def _run_training(graph: Graph, *args: Any) -> Sequence[Any]:
    assert graph.first is not None
    if dynamo.is_tracing():
        return graph.run(graph.first, args, lambda _: None)
    if (step := current.get()) is not None:
        return step.run(graph, args)
    variant = _admitted(graph, graph.lowest(graph.caps_of(args)), args)
    record(variant.plan)
    return graph.run(variant, args, lambda _: None)


def _run_inference(module: fx.GraphModule, run: Callable[..., Any], *args: Any) -> Any:
    step = current.get()
    if step and step.recorder and not dynamo.is_tracing():
        return step.recorder.inference(module.forward, run, args)
    return run(*args)


def _admitted(graph: Graph, variant: Variant, args: Sequence[Any]) -> Variant:
    """Only the first variant is sure to serve all the sizes that Dynamo sends."""
    assert graph.first is not None
    if graph.admits(variant, args):
        return variant
    if _is_within(Call(graph, graph.caps_of(args)), Call(graph, graph.first.caps)):
        return graph.first
    warnings.warn(
        "A plan's code does not serve this call's sizes, so the first plan runs, and its peak at these sizes "
        "is not known. Pass dynamic=False to compile for each size.",
        stacklevel=2,
    )
    return replace(graph.first, cost=variant.cost)


def _is_within(call: Call, expected: Call) -> bool:
    pairs = zip(call.caps, expected.caps, strict=False)
    return call.graph is expected.graph and all(size <= cap for (_, size), (_, cap) in pairs)
