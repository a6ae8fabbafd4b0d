"""What Dynamo gets back for a graph. It runs the graph whole, as sections, or uncompiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..graph import LEAN, Code, Setup
from ..recording import record
from ..segments import Kept, cutting
from ..segments.blocks import Standing, traced_blocks
from ..segments.failures import CannotCompile
from ..segments.graphs import PlannedGraph, Role
from ..segments.offers import GraphCall
from ..segments.remaking import Stack
from ..segments.sections import Sections
from ..segments.uncompiled import UncompiledGraph
from ..watch import watching
from . import layouts, running
from .batches import FixedBatchMayFit
from .derivatives import DifferentiableCall
from .forward import policy_for
from .layouts import Choice, Layout
from .step import Step, current
from .uncompiled import can_repeat, uncompiled_block


class WithoutDynamo(Exception):
    """Nothing has run, so the call can be made again as plain Python.

    That is better than running the graph uncompiled, since a model often takes a leaner path when it is not
    traced.
    """


class TracedGraph:
    """Runs with equal settings share it, so each call asks its own step which layout to take."""

    def __init__(self, kept: Kept, setup: Setup, has_budget: bool, role: Role, name: str) -> None:
        """Compiles what this step is going to run first, while Dynamo waits and takes its guards."""
        self.kept = kept
        self.whole = PlannedGraph(kept, setup, has_budget, role, name, is_block=role is Role.BLOCK)
        blocks = traced_blocks() if has_budget and role is not Role.BLOCK else {}
        stacked = {key for key, standing in blocks.items() if standing is Standing.STACKED}
        cut = cutting.sections_of(kept.module, stacked) if stacked else []
        self.sections = Sections(kept, cut, setup, name) if cut else None
        if role is Role.BLOCK:
            self.uncompiled = self.whole.uncompiled
        else:
            self.uncompiled = UncompiledGraph(kept, cutting.divided(kept.module, blocks))
        self._last_layout = Layout.WHOLE
        try:
            self._compile_first(current.get())
        finally:
            for graph in (self.whole, *(self.sections.graphs if self.sections else ())):
                graph.kept.real_inputs = None

    def __call__(self, *args: Any) -> Any:
        if watching.is_tracing():
            return self.whole.first.run(*args) if self.whole.first else self.kept.module.forward(*args)
        step = current.get()
        if step is None or not step.is_watched:
            return self._run_unwatched(step, args)
        watcher = step.recording.watcher
        is_all_so_far = self.whole.is_whole_step and len(step.recording.events) == 1
        may_start_over = is_all_so_far and step.forward is not None and step.forward.is_outermost
        choice = watcher.ignoring(self._choice, step, args, may_start_over)
        if choice.layout is Layout.UNCOMPILED and may_start_over:
            raise WithoutDynamo
        step.segments.layouts.append((self, choice.layout))
        self._last_layout = choice.layout
        if choice.layout is Layout.UNCOMPILED:
            if not self.whole.failure:
                step.segments.uncompiled[self.whole.name] = "no compiled plan fits"
            return self.uncompiled.run(args, partial(_enter_block, step))
        failures = len(step.failures)
        run = self._run_whole if choice.layout is Layout.WHOLE else self._run_sections
        results = run(step, choice, args)
        if is_all_so_far and len(step.failures) == failures and step.segments.calls:
            forecast = watcher.ignoring(layouts.forecast_of, self, choice.layout, step, args)
            step.segments.forecast, step.segments.events_of_forecast = forecast, len(step.recording.events)
        return results

    def _compile_first(self, step: Step | None) -> None:
        assert self.kept.real_inputs is not None
        if step and step.is_watched:
            choice = layouts.choose(self, step, self.kept.real_inputs, self.kept.hints())
            self._last_layout = choice.layout
            return
        try:
            self.whole.lowest(self.whole.caps_at(self.kept.hints()))
        except CannotCompile as error:
            if step:
                step.failures.append(error.failure)

    def _choice(self, step: Step, args: Sequence[Any], may_start_over: bool) -> Choice:
        if followed := layouts.follow(self, step):
            return followed
        sizes = self.kept.values(args)
        choice = layouts.choose(self, step, args, sizes)
        is_unfit = choice.plan is not None and not choice.plan.fits
        if is_unfit and may_start_over and step.run.batches.fix_if_symbolic(step.batch_size, sizes.values()):
            raise FixedBatchMayFit
        layouts.commit(self, step, choice)
        return choice

    def _run_whole(self, step: Step, choice: Choice, args: Sequence[Any]) -> Any:
        graph = self.whole
        call = GraphCall(graph, graph.caps_of(args))
        unplanned = partial(layouts.first_code, step, call)
        return _run_one(step, call, args, choice.code_at(0) or unplanned, self.uncompiled)

    def _run_sections(self, step: Step, choice: Choice, args: Sequence[Any]) -> Any:
        sections, first = self.sections, len(step.segments.calls)
        assert sections is not None
        remade = range(0)
        if remaking := choice.remaking:
            remade, stack = remaking.places, Stack(len(remaking.places), remaking.slots)
            step.segments.remaking = remaking._replace(
                places=range(first + remade.start, first + remade.stop)
            )

        def run_section(place: int, inputs: list[Any]) -> Sequence[Any]:
            graph = sections.graphs[place]
            call = layouts.section_call(step, sections, place, graph.caps_of(inputs))
            unplanned = choice.code_at(place) or partial(layouts.first_code, step, call)

            def run_in_stack(code: Code, call: DifferentiableCall) -> Sequence[Any]:
                handed = sections.place_of_earlier_output(place) if place > remade[0] else None
                first, again = (partial(_laid_out, sections, place, each) for each in (call, code.run))
                return [stack.run(first, inputs, handed, graph.is_random, again)]

            # Each is made again from the one before, so the stack ends at one that has run uncompiled.
            if place in remade and not all(
                isinstance(way, Code) for way in step.segments.ways[first + remade[0] :]
            ):
                step.segments.remaking = None
            run = run_in_stack if place in remade and step.segments.remaking else None
            return _run_one(step, call, inputs, unplanned, graph.uncompiled, run, is_section=True)

        return sections.run(args, run_section)

    def _run_unwatched(self, step: Step | None, args: Sequence[Any]) -> Any:
        """An eager checkpoint may be running it again, and it must then save what it saved before."""
        if self._last_layout is Layout.SECTIONS and (sections := self.sections):
            return sections.run(args, lambda place, inputs: _run_alone(step, sections.graphs[place], inputs))
        if self._last_layout is Layout.UNCOMPILED:
            return self.kept.module.forward(*args)
        return _run_alone(step, self.whole, args)


def _run_one(
    step: Step,
    call: GraphCall,
    args: Sequence[Any],
    unplanned: layouts.GetCode,
    uncompiled: UncompiledGraph,
    run: running.RunCode | None = None,
    is_section: bool = False,
) -> Any:
    """A whole graph, or a section. Each section is one segment, whatever becomes of it."""
    graph, ignoring = call.kind, step.recording.watcher.ignoring
    as_segment = running.plain_segment(step, graph) if is_section else nullcontext()
    try:
        if graph.has_backward:
            return ignoring(running.run_graph, step, call, args, unplanned, run)
        code = graph.ready(args, unplanned)
    except CannotCompile as error:
        step.failures.append(error.failure)
        with nullcontext() if uncompiled.has_blocks and can_repeat(step) else as_segment:
            return uncompiled.run(args, partial(_enter_block, step))
    with as_segment:
        return ignoring(running.run_without_backward, step, graph, code, args)


def _run_alone(step: Step | None, graph: PlannedGraph, args: Sequence[Any]) -> Any:
    limits = LEAN if graph.role is Role.SECTION else graph.least
    try:
        code = graph.ready(args, lambda: graph.extreme(limits, graph.caps_of(args)))
        if step:
            step.run.derivatives.require_differentiable(graph, args)
    except CannotCompile as error:
        if step:
            step.failures.append(error.failure)
        return graph.kept.module.forward(*args)
    if not code.has_backward:
        return code.run(*args)
    record(code.plan)
    call = DifferentiableCall(step, graph, code, args) if step else None
    return graph.run(code, args, lambda _: None, call)


def _laid_out(sections: Sections, place: int, run: Callable[..., Any], args: Sequence[Any]) -> Any:
    return sections.laid_out(place, run(*args))[0]


def _enter_block(step: Step, kind: Hashable, is_checkpointed: bool) -> AbstractContextManager[None]:
    if not can_repeat(step):
        return nullcontext()
    return uncompiled_block(step, kind, policy_for(is_checkpointed))
