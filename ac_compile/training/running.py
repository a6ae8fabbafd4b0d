"""Runs one segment of a step on the option that the step's precedents give it, and notes what it ran."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from ..eager import dispatch, tape_region
from ..eager.policy import Policy
from ..eager.saved import Saved
from ..graph import Code
from ..segments.graphs import PlannedGraph
from ..segments.holding import bytes_to_be_made
from ..segments.offers import GraphCall
from ..step import Call, Uncompiled
from ..watch import Place, Span, TapeLog, watching
from .step import Step

RunCode = Callable[[Code], Sequence[Any]]


def run_graph(
    step: Step,
    call: GraphCall,
    args: Sequence[Any],
    unplanned: Callable[[], Code],
    run: RunCode | None = None,
) -> Sequence[Any]:
    """`unplanned` gives the code for a call that no precedent expects. `run` runs it in some other way."""
    graph, recording = call.kind, step.recording
    planned = [each.plan.options[len(step.segments.calls)].way for each in step.expect(call)]
    # Until the precedents part, whichever plan leaves most room.
    code = min(planned, key=lambda each: (each.cost.held, each.cost.peak), default=None)
    code = graph.ready(args, lambda: code or unplanned())
    if graph.failure:
        step.failures.append(graph.failure)
    state = state_of(step, graph, args)
    if step.has_garbage:
        step.has_garbage = False
        gc.collect()
    step.make_room(code.cost.peak + state)
    on_rerun = partial(step.run.judge.check_rerun, weakref.ref(step), len(step.segments.calls))
    results = run(code) if run else graph.run(code, args, on_rerun)
    trained = [args[place] for place in graph.trained]
    graph.trained_bytes = graph.trained_bytes or list(map(recording.bytes_of, trained))
    parameters = zip(map(id, trained), graph.trained_bytes, strict=True)
    recording.graph([args[place] for place in graph.activations], parameters, results, state)
    recording.notice(trained)
    step.segments.add(call, code, Place(len(recording.events) - 1, len(recording.events)))
    return results


def state_of(step: Step, graph: PlannedGraph, args: Sequence[Any]) -> int:
    """What is held so that the graph can run again."""
    return sum(map(step.recording.bytes_of, graph.kept_for_second_run(args)))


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


@dispatch.runs_uncompiled
def can_repeat(step: Step) -> bool:
    """Whether a block may begin. The user's own saved-tensor hooks must get the real tensors."""
    is_free = step.is_watched and not step.is_in_block
    return is_free and dispatch.can_hook_saved_tensors() and not watching.has_saved_tensor_hooks()


@contextmanager
def uncompiled_block(
    step: Step, kind: Hashable, policy: Policy | None, likeness: Hashable = None
) -> Iterator[None]:
    """It goes on the tape, which repeats operators and not Python, unless all precedents have room."""
    call, recording = Call(kind), step.recording
    ways = {each.plan.options[len(step.segments.calls)].way for each in step.expect(call)}
    is_kept = ways == {Uncompiled.KEPT} and not step.run.repeats_every_block
    start, before = recording.mark(), recording.live
    log = TapeLog(start)
    step.is_in_block = True
    try:
        with nullcontext() if is_kept else _on_tape(step, log, policy):
            yield
    finally:
        step.is_in_block = False
    stop, grown = len(recording.events), max(recording.live - before, 1)
    if is_kept:
        span = Span.at_once(start, stop, step.run.shares[kind], grown)
    else:
        span = log.span(stop, grown)
        step.run.shares[kind] = span.shares
    way = Uncompiled.KEPT if is_kept or step.holding.is_on else Uncompiled.REPEATED
    step.segments.add(call, way, Place(start, stop, span, likeness))


@contextmanager
def always_repeated(step: Step, policy: Policy | None) -> Iterator[None]:
    """For a user's region that is no segment, as it lies inside one or the step has no budget."""
    apart: AbstractContextManager[None] = step.recording.apart() if step.is_watched else nullcontext()
    with apart, watching.allowing_transforms, tape_region(policy):
        yield


@contextmanager
def _on_tape(step: Step, log: TapeLog, policy: Policy | None) -> Iterator[None]:
    recording, holding = step.recording, step.holding

    def on_save(tensor: Tensor, repeat: Saved) -> Saved:
        recording.note_saved(tensor)
        return holding.hold(tensor, repeat)

    if holding.is_on:
        recording.before_operator = partial(_make_room_for_operator, weakref.ref(step))
    recording.tape_log = log
    try:
        with watching.allowing_transforms, tape_region(policy, on_save):
            yield
    finally:
        recording.tape_log = None
    for storage in holding.held_by_nothing_else():
        if allocation := recording.allocations.get(id(storage)):
            log.freed[allocation] = len(recording.events)


def _make_room_for_operator(reference: Callable[[], Step | None], *call: Any) -> None:
    if (step := reference()) and step.holding.holds_any:
        step.make_room(bytes_to_be_made(*call))
