"""Decides how a traced graph is divided into segments, for a step that has no precedent to go by.

Each layout gives an outline from the graph alone, and the first whose plan fits is taken. They are tried in
the order of their wait. Uncompiled comes last, since only running it shows what it takes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..graph import LEAN, LEANEST, Caps, Code
from ..segments.failures import CannotCompile
from ..segments.forecast import Forecast
from ..segments.graphs import Role
from ..segments.offers import GraphCall, built
from ..segments.sections import Sections
from ..step import Call, Option, Outline, Precedent, Remaking, Segment, StepPlan, solver
from ..step.limit import AMPLE
from ..watch import parallel, watching
from .running import state_of
from .step import Step

if TYPE_CHECKING:
    from .traced import TracedGraph

GetCode = Callable[[], Code]


class Layout(enum.Enum):
    WHOLE = enum.auto()
    SECTIONS = enum.auto()
    UNCOMPILED = enum.auto()


@dataclass(frozen=True)
class Choice:
    layout: Layout
    plan: StepPlan | None = None
    """For this graph alone, on top of what the step holds. If it is uncompiled, the lowest that was found."""
    remaking: Remaking | None = None
    precedent: Precedent | None = None
    """If the graph is sure to be the whole step, which then has its final plan."""

    def code_at(self, place: int) -> GetCode | None:
        way = self.plan.options[place].way if self.plan else None
        return (lambda: way) if isinstance(way, Code) else None


def follow(graph: TracedGraph, step: Step) -> Choice | None:
    """Keeps the precedents that go one way here, and those with room if any has."""
    number, first = len(step.segments.layouts), len(step.segments.calls)
    count = len(graph.sections.graphs) if graph.sections else 0

    def choice_of(precedent: Precedent) -> Choice:
        layout, remaking = precedent.layouts[number][1], precedent.plan.remaking
        if layout is not Layout.SECTIONS or not remaking or not first <= remaking.places[0] < first + count:
            return Choice(layout)
        places = range(remaking.places.start - first, remaking.places.stop - first)
        return Choice(layout, remaking=remaking._replace(places=places))

    here = [each for each in step.precedents if each.layouts[number:] and each.layouts[number][0] is graph]
    if not here:
        return None
    choice = choice_of(max(here, key=lambda each: (each.has_room, each.plan.remaking is not None)))
    step.precedents = [each for each in here if choice_of(each) == choice]
    return choice


def choose(graph: TracedGraph, step: Step, args: Sequence[Any], sizes: dict[Any, int]) -> Choice:
    """It changes nothing in the step, as Dynamo may yet trace again."""
    unfit: list[Choice] = []
    for propose in _Proposals(graph, step, args, sizes).in_order():
        try:
            choice = propose()
        except CannotCompile as error:
            step.failures.append(error.failure)
            continue
        if choice and (choice.plan is None or choice.plan.fits):
            return choice
        unfit += filter(None, [choice])
    if not unfit:
        return Choice(Layout.UNCOMPILED)
    lowest = min(unfit, key=lambda choice: choice.plan.peak if choice.plan else 0)
    assert lowest.plan is not None
    at_best = graph.uncompiled.at_best(sizes, are_freed=bool(step.freed))
    is_hopeful = _alone(step, GraphCall(graph.whole), at_best, limit=lowest.plan.limit).fits
    return Choice(Layout.UNCOMPILED, lowest.plan) if is_hopeful and graph.uncompiled.has_blocks else lowest


def commit(graph: TracedGraph, step: Step, choice: Choice) -> None:
    """A graph that is the whole step may be refused before it runs."""
    is_all = graph.whole.is_whole_step and not step.segments.calls
    step.precedents = [choice.precedent] if choice.precedent else []
    if choice.precedent:
        step.run.add_precedent(step, choice.precedent)
        step.is_foreseen = choice.precedent.has_room
    if choice.layout is Layout.UNCOMPILED:
        step.segments.compiled_floor = choice.plan if is_all else None
    elif choice.plan and is_all and step.may_refuse and not step.is_foreseen:
        step.run.judge.vet(step, choice.plan)


def first_code(step: Step, call: GraphCall) -> Code:
    """For a call whose surroundings are not known: its lowest plan, or one that is far quicker to compile."""
    graph = call.kind
    if graph.role is Role.SECTION:
        return graph.extreme(LEAN, call.sizes)
    if code := _without_tiles(step, call):
        return code
    return graph.extreme(LEANEST, call.sizes) if step.may_overlap else graph.lowest(call.sizes)


def section_call(sections: Sections, place: int, sizes: Caps) -> GraphCall:
    """Making an output again takes saved-tensor hooks of our own, which would hide the user's."""
    can_be_remade = sections.can_be_remade(place) and not watching.has_saved_tensor_hooks()
    return GraphCall(sections.graphs[place], sizes, can_be_remade)


def forecast_of(graph: TracedGraph, layout: Layout, step: Step, args: Sequence[Any]) -> Forecast:
    if layout is Layout.SECTIONS and graph.sections:
        return graph.sections.forecast(args, graph.kept.values(args), step.freed)
    return Forecast.of_whole(state_of(step, graph.whole, args))


def _without_tiles(step: Step, call: GraphCall) -> Code | None:
    """For one of many equal blocks, if its peak is a small part of the budget."""
    count = step.forward.equal_blocks if step.forward else 0
    if call.kind.role is not Role.BLOCK or count < AMPLE or step.is_foreseen or step.limit.budget.lowest:
        return None
    code = call.kind.extreme(LEAN, call.sizes)
    if not code.has_backward:
        return code
    limit = step.limit.to_plan_for(Outline((Segment(call),) * count))
    needed = Option(max(AMPLE * code.cost.peak, 2 * count * code.cost.held), 0)
    return code if StepPlan(Outline((Segment(call),)), (needed,), limit=limit).fits else None


def _alone(step: Step, call: GraphCall, option: Option, state: int = 0, limit: int | None = None) -> StepPlan:
    return StepPlan(Outline((Segment(call, step.held + state),)), (option,), limit=limit)


class _Proposals:
    """Each gives a choice, whose plan may not fit, or nothing if another is sure to do better."""

    def __init__(self, graph: TracedGraph, step: Step, args: Sequence[Any], sizes: dict[Any, int]) -> None:
        self.graph, self.step, self.args, self.sizes = graph, step, args, sizes
        self.is_all = graph.whole.is_whole_step and not step.segments.calls
        trained = (args[place] for place in graph.whole.trained)
        self.freed_bytes = sum(x.nbytes for x in trained if id(x) in step.freed) if graph.sections else 0

    def in_order(self) -> Iterator[Callable[[], Choice | None]]:
        sections, whole = self.graph.sections, self.graph.whole
        if self.step.run.has_no_compiler(self.step):
            return
        if not sections or not self._prefers(sections):
            yield self._whole
            if (
                sections
                and (self.freed_bytes or whole.failure)
                and not self.step.run.has_no_compiler(self.step)
            ):
                yield from (self._sections, self._tight_sections)
            return
        yield self._sections
        if self._may_loop(sections):
            yield from (self._whole, self._tight_sections)
        else:
            yield self._tight_sections
            if not self.step.limit.is_below(sections.gradient_bytes(self.sizes)) or not self.freed_bytes:
                yield self._whole

    def _prefers(self, sections: Sections) -> bool:
        """A whole graph holds all of its gradients until its backward ends."""
        limit, freed = self.step.limit, self.freed_bytes
        if freed and limit.known is not None and not limit.is_ample_for(freed):
            return True
        if freed and limit.known is None and freed > sections.output_bytes(self.sizes):
            return True
        return not limit.budget.lowest and (sections.is_deep or parallel.is_inside_ddp())

    def _may_loop(self, sections: Sections) -> bool:
        """A loop over the batch repeats far less than making outputs again does."""
        whole, rows = self.graph.whole, self.graph.kept.fixed_batch_size()
        if rows < 2 or not (whole.has_loss and whole.setup.may_tile) or not (lean := self._sections()):
            return False
        assert lean.plan is not None
        gradients = sections.gradient_bytes(self.sizes)
        looped = Option(gradients + (lean.plan.peak - gradients) // rows, 0)
        return StepPlan(Outline((Segment(GraphCall(whole)),)), (looped,), limit=lean.plan.limit).fits

    def _whole(self) -> Choice:
        graph, step = self.graph.whole, self.step
        if precedent := self._foretold():
            return Choice(Layout.WHOLE, precedent.plan, precedent=precedent)
        code = first_code(step, GraphCall(graph, graph.caps_at(self.sizes)))
        if not code.has_backward:
            return Choice(Layout.WHOLE)
        call = GraphCall(graph, graph.caps_at(self.sizes))
        return Choice(Layout.WHOLE, self._limited(_alone(step, call, built(code), self._state())))

    def _foretold(self) -> Precedent | None:
        """A step's only graph has no surroundings to learn, so it starts on its final plan."""
        graph, step = self.graph.whole, self.step
        if not (self.is_all and graph.is_predictable) or step.may_overlap or step.is_foreseen:
            return None
        # The graph may have shown parameters that had not been found, and on another device.
        step.recording.notice([self.args[place] for place in graph.trained])
        if step.run.models.refreshed().device != step.recording.device:
            return None
        step.limit = step.run.limit()
        if graph.detached and not graph.setup.target.fused:
            graph.ask(
                lambda compiled: compiled.frontiers()
            )  # A plan with no margin could not take more state.
        state = None
        while state != (state := self._state()):  # Only the joint graph shows all of it.
            calls: list[Call] = [GraphCall(graph, graph.caps_at(self.sizes))]
            layouts = [(self.graph, Layout.WHOLE)]
            precedent = Precedent(step.sizes, calls, layouts, Forecast.of_whole(state), step.history.varying)
            precedent.tracing = step.tracing
            precedent.solve(step.limit)
        return precedent

    def _sections(self) -> Choice | None:
        """Each on the plan that is quickest to compile."""
        outline = self._outline_of_sections()
        if outline is None:
            return None

        def first(offer: Any) -> Option:
            return built(first_code(self.step, offer)) if offer.needs_building else offer.lowest()

        plan = solver.lowest(outline) if self.step.limit.budget.lowest else solver.each_on(outline, first)
        return Choice(Layout.SECTIONS, self._limited(plan), plan.remaking)

    def _tight_sections(self) -> Choice | None:
        """With tiles, or with outputs that are made again. It compiles only what may fit."""
        if not (lean := self._sections()):
            return None
        assert lean.plan is not None and lean.plan.limit is not None
        outline, limit = lean.plan.outline, lean.plan.limit
        if not solver.choose(outline, limit) and not self.freed_bytes:
            return None
        is_known = self.is_all and not self.step.may_overlap
        plan = solver.solve(outline, limit) if is_known else solver.lowest(outline, limit)
        return Choice(Layout.SECTIONS, plan, plan.remaking)

    def _outline_of_sections(self) -> Outline | None:
        sections, step = self.graph.sections, self.step
        assert sections is not None
        calls = []
        for place, graph in enumerate(sections.graphs):
            try:
                first_code(step, GraphCall(graph, graph.caps_at(self.sizes)))
            except CannotCompile as error:
                step.failures.append(error.failure)
                if step.run.has_no_compiler(step):
                    return None
            is_compiled = graph.has_backward and not graph.failure
            calls.append(
                section_call(sections, place, graph.caps_at(self.sizes)) if is_compiled else Call(graph)
            )
        forecast = sections.forecast(self.args, self.sizes, step.freed)
        return replace(forecast, throughout=forecast.throughout + step.held).outline(calls)

    def _limited(self, plan: StepPlan) -> StepPlan:
        """A share is of the whole step, so it says nothing of one part."""
        limit = self.step.limit
        return limit.applied_to(plan) if self.is_all or limit.known is not None else plan

    def _state(self) -> int:
        return state_of(self.step, self.graph.whole, self.args)
