"""Runs one graph of a step on the option that the step's precedents give it, and notes what it ran."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from ..graph import Code
from ..segments.graphs import PlannedGraph
from ..segments.offers import GraphCall
from ..step import Call
from ..watch import Place
from .derivatives import DifferentiableCall
from .step import Step

RunCode = Callable[[Code, DifferentiableCall], Sequence[Any]]


def run_graph(
    step: Step,
    call: GraphCall,
    args: Sequence[Any],
    unplanned: Callable[[], Code],
    run: RunCode | None = None,
) -> Sequence[Any]:
    """`unplanned` gives the code for a call that no precedent expects. `run` runs it in some other way."""
    graph, recording = call.kind, step.recording
    ways = [each.plan.options[len(step.segments.calls)].way for each in step.expect(call)]
    planned = [way for way in ways if isinstance(way, Code)]  # A section that failed to compile has none.
    # Until the precedents part, whichever plan leaves most room.
    code = min(planned, key=lambda each: (each.cost.held, each.cost.peak), default=None)
    code = graph.ready(args, lambda: code or unplanned())
    step.run.derivatives.require_differentiable(graph, args)
    if graph.failure:
        step.failures.append(graph.failure)
    state = state_of(step, graph, args)
    if step.has_garbage:
        step.has_garbage = False
        gc.collect()
    step.make_room(code.cost.peak + state)
    on_rerun = partial(step.run.judge.check_rerun, weakref.ref(step), len(step.segments.calls))
    with nullcontext() if run else step.saving() as saves:
        differentiable = DifferentiableCall(step, graph, code, args)
        results = run(code, differentiable) if run else graph.run(code, args, on_rerun, differentiable)
    if saves:
        step.offloading.note_graph(saves, args, results)
    trained = [args[place] for place in graph.trained]
    graph.trained_bytes = graph.trained_bytes or list(map(recording.bytes_of, trained))
    parameters = zip(map(id, trained), graph.trained_bytes, strict=True)
    recording.graph([args[place] for place in graph.activations], parameters, results, state)
    recording.notice(trained)
    step.segments.add(call, code, Place(len(recording.events) - 1, len(recording.events)))
    return results


def state_of(step: Step, graph: PlannedGraph, args: Sequence[Any]) -> int:
    """What is held so that the graph can run again."""
    kept = *graph.kept_for_second_run(args), *step.run.derivatives.kept_for(graph, args)
    return sum(map(step.recording.bytes_of, kept))


def run_without_backward(step: Step, graph: PlannedGraph, code: Code, args: Sequence[Any]) -> Any:
    step.make_room(graph.inference.traced_bytes)
    return graph.inference.run(code.run, step.recording, args)


@contextmanager
def plain_segment(step: Step, kind: Hashable) -> Iterator[None]:
    """One with no options. Among a graph's sections it keeps the others' places."""
    step.expect(call := Call(kind))
    start = step.recording.mark()
    yield
    step.segments.add(call, None, Place(start, len(step.recording.events)))
