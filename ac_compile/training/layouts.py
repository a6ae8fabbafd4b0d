"""Decides how a traced graph is divided into segments, for a step that has no precedent to go by.

Each layout gives an outline from the graph alone, and the first whose plan fits is taken. They are tried in
the order of their wait. Uncompiled comes last, since only running it shows what it takes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..eager.invocation import find
from ..graph import FASTEST, LEAN, LEANEST, LOWEST, Caps, Code, CompiledGraph
from ..segments.failures import CannotCompile
from ..segments.forecast import Forecast
from ..segments.graphs import PlannedGraph, Role
from ..segments.offers import GraphCall, built
from ..segments.sections import Sections
from ..step import Call, Option, Outline, Precedent, Remaking, Segment, StepPlan, Tracing, solver
from ..step.limit import AMPLE
from ..watch import parallel, watching
from .running import state_of
from .step import Step

if TYPE_CHECKING:
    from .traced import TracedGraph

GetCode = Callable[[], Code]
PLENTIFUL = 3
"""Times what some sections save when they run uncompiled."""
AS_PLANNED = 0.75
"""Of what a graph takes uncompiled. With no tiles, a plan is seldom lower."""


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
    """The step is not bound to it yet, as Dynamo may trace again."""
    proposals = _Proposals(graph, step, args, sizes)
    if choice := proposals.first_that_fits():
        return choice
    if not (unfit := proposals.unfit):
        return Choice(Layout.UNCOMPILED)
    lowest = min(unfit, key=lambda choice: choice.plan.peak if choice.plan else 0)
    assert lowest.plan is not None
    step.segments.as_sections = next((each.plan for each in unfit if each.layout is Layout.SECTIONS), None)
    at_best = graph.uncompiled.at_best(sizes, are_freed=bool(step.freed))
    is_hopeful = _alone(step, GraphCall(graph.whole), at_best, limit=lowest.plan.limit).fits
    return Choice(Layout.UNCOMPILED, lowest.plan) if is_hopeful and graph.uncompiled.has_blocks else lowest


def commit(graph: TracedGraph, step: Step, choice: Choice) -> None:
    """A graph that is the whole step may be refused before it runs."""
    is_all = graph.whole.is_whole_step and not step.segments.calls
    step.precedents = [choice.precedent] if choice.precedent else []
    if choice.precedent:
        choice.precedent.may_refuse = not step.is_under_way
        step.run.add_precedent(step, choice.precedent)
        step.is_foreseen |= choice.precedent.has_room
    if choice.layout is Layout.UNCOMPILED:
        step.segments.compiled_floor = choice.plan if is_all else None
    elif choice.plan and is_all and step.may_refuse and not step.is_under_way:
        step.run.judge.vet(step, choice.plan)


def first_code(step: Step, call: GraphCall, is_all_kept: bool = False) -> Code:
    """For a call whose surroundings are not known: its lowest plan, or one that is far quicker to compile."""
    graph = call.kind
    if is_all_kept or _has_room_to_keep_every_block(step, call):
        return graph.extreme(FASTEST, call.sizes)
    if graph.role is Role.SECTION:
        return graph.extreme(LEAN, call.sizes)
    if code := _without_tiles(step, call):
        return code
    return graph.extreme(LEANEST, call.sizes) if step.may_overlap else graph.lowest(call.sizes)


def section_call(step: Step, sections: Sections, place: int, sizes: Caps) -> GraphCall:
    """Making an output again takes saved-tensor hooks of our own, which would hide the user's."""
    can_be_remade = sections.can_be_remade(place) and not watching.has_saved_tensor_hooks()
    are_inputs_kept = step.run.derivatives.are_expected
    return GraphCall(sections.graphs[place], sizes, can_be_remade and not are_inputs_kept)


def forecast_of(graph: TracedGraph, layout: Layout, step: Step, args: Sequence[Any]) -> Forecast:
    if layout is Layout.SECTIONS and graph.sections:
        return graph.sections.forecast(
            args, graph.kept.values(args), step.freed, step.recording.is_under_a_mode
        )
    return Forecast.of_whole(state_of(step, graph.whole, args))


def _has_room_to_keep_every_block(step: Step, call: GraphCall) -> bool:
    """The first call has to leave room to spare, or the last ones would need another plan."""
    graph = call.kind
    if not _is_estimated(step, graph) or step.may_overlap:
        return False
    block = graph.uncompiled.at_best(dict(call.sizes), are_freed=False).peak
    margin = 1 if FASTEST in graph.menu.answers else 2
    return step.has_room_for(step.run.outside.bytes_if_all_kept(step.tokens, 2 * margin * block))


def _is_estimated(step: Step, graph: PlannedGraph) -> bool:
    """Whether it is a block, and the memory around the blocks has been estimated."""
    return graph.role is Role.BLOCK and step.tracing in (Tracing.BLOCKS, Tracing.APART)


def _without_tiles(step: Step, call: GraphCall) -> Code | None:
    """If there is room for its peak. What it takes uncompiled shows whether that is worth a try."""
    graph = call.kind
    uncompiled = graph.uncompiled.at_best(dict(call.sizes), are_freed=False)
    if not _has_room(step, graph, int(AS_PLANNED * uncompiled.peak)):
        return None
    is_last = graph.least == LOWEST and not step.may_overlap
    code = graph.extreme(FASTEST if is_last else LEAN, call.sizes)
    return code if _has_room(step, graph, code.cost.peak) else None


def _has_room(step: Step, graph: PlannedGraph, peak: int) -> bool:
    """With no estimate of the rest of the step, the room has to be ample."""
    if _is_estimated(step, graph):
        return step.has_room_for(peak)
    if share := step.limit.budget.share:
        return bool(graph.role is Role.BLOCK and step.forward and share * step.forward.blocks.equal >= AMPLE)
    return step.limit.is_ample_for(peak) and step.has_room_for(2 * peak) and not step.is_foreseen


def _alone(step: Step, call: GraphCall, option: Option, state: int = 0, limit: int | None = None) -> StepPlan:
    return StepPlan(Outline((Segment(call, step.held + state),)), (option,), limit=limit)


class _Proposals:
    """Each gives a choice, whose plan may not fit, or nothing if another is sure to do better."""

    def __init__(self, graph: TracedGraph, step: Step, args: Sequence[Any], sizes: dict[Any, int]) -> None:
        self.graph, self.step, self.args, self.sizes = graph, step, args, sizes
        self.is_all = graph.whole.is_whole_step and not step.segments.calls
        trained = (args[place] for place in graph.whole.trained)
        self.freed_bytes = sum(x.nbytes for x in trained if id(x) in step.freed) if graph.sections else 0
        self.unfit: list[Choice] = []

    def first_that_fits(self) -> Choice | None:
        for propose in self._in_order():
            try:
                choice = propose()
            except CannotCompile as error:
                self.step.failures.append(error.failure)
                continue
            if choice and (choice.plan is None or choice.plan.fits):
                return choice
            self.unfit += filter(None, [choice])
        return None

    def _in_order(self) -> Iterator[Callable[[], Choice | None]]:
        sections, whole = self.graph.sections, self.graph.whole
        if self.step.run.has_no_compiler(self.step):
            return
        if not sections or not self._prefers(sections):
            yield self._whole
            may_be_lower = sections and (self.freed_bytes or whole.failure)
            if may_be_lower and not self.step.run.has_no_compiler(self.step):
                yield from (self._sections, self._tight_sections)
            if sections:
                yield self._sections_under_hooks
            return
        yield from (self._foretold_sections, self._sections, self._sections_under_hooks)
        if self.freed_bytes and self.step.limit.is_below(sections.gradient_bytes(self.sizes)):
            yield self._tight_sections
        elif not self._may_loop(sections) and self._may_fit_tightly():
            yield from (self._tight_sections, self._whole)
        else:
            yield from (self._whole, self._tight_sections)

    @cached_property
    def _is_all_kept(self) -> bool:
        """Whether its sections are the whole step, and memory is so plentiful that none will repeat."""
        sections, step = self.graph.sections, self.step
        if not (sections and self.is_all and self.graph.whole.has_loss) or step.may_overlap:
            return False
        peaks = {
            graph: graph.uncompiled.at_best(self.sizes, are_freed=False).peak
            for graph in set(sections.graphs)
        }
        return step.has_room_for(PLENTIFUL * sum(peaks[graph] for graph in sections.graphs))

    def _prefers(self, sections: Sections) -> bool:
        """A whole graph holds all of its gradients until its backward ends, and can offload nothing."""
        limit, freed = self.step.limit, self.freed_bytes
        if limit.host.nbytes and (sections.is_deep or not limit.budget.lowest):
            return True
        if freed and limit.known is not None and not limit.is_ample_for(freed):
            return True
        if freed and limit.known is None and freed > sections.output_bytes(self.sizes):
            return True
        return not limit.budget.lowest and (sections.is_deep or parallel.is_inside_ddp())

    def _may_fit_tightly(self) -> bool:
        """Going by plans that are not built yet."""
        if not (lean := self._sections()):
            return False
        assert lean.plan is not None and lean.plan.limit is not None
        try:
            return solver.choose(lean.plan.outline, lean.plan.limit) is not None
        except CannotCompile as error:
            self.step.failures.append(error.failure)
            return False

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

    def _may_foretell(self) -> bool:
        """A step's only graph has no surroundings to learn, so it can start on its final plan."""
        graph, step = self.graph.whole, self.step
        if not (self.is_all and graph.has_loss) or step.may_overlap:
            return False
        # The graph may have shown parameters that had not been found, and on another device.
        step.recording.notice([self.args[place] for place in graph.trained])
        if step.run.models.refreshed().device != step.recording.device:
            return False
        step.limit = replace(step.run.limit(), host=step.limit.host)
        return True

    def _precedent(self, layout: Layout, calls: list[Call], forecast: Forecast) -> Precedent:
        step = self.step
        return Precedent(
            step.sizes, calls, [(self.graph, layout)], forecast, step.history.varying, step.tracing
        )

    def _foretold(self) -> Precedent | None:
        graph = self.graph.whole
        if not (graph.is_predictable and self._may_foretell()):
            return None
        # Only the joint graph shows all of its state, and a plan with no margin could not take more.
        if graph.detached and not graph.setup.target.fused:
            graph.ask(CompiledGraph.frontiers)
        while True:
            state, call = self._state(), GraphCall(graph, graph.caps_at(self.sizes))
            precedent = self._precedent(Layout.WHOLE, [call], Forecast.of_whole(state))
            precedent.solve(self.step.limit)
            if self._state() == state:
                return precedent

    def _foretold_sections(self) -> Choice | None:
        """At dynamic sizes, so that a new length costs a solve and not a step on the lowest plans."""
        step, sections = self.step, self.graph.sections
        assert sections is not None
        if not self.graph.kept.has_dynamic_shapes or step.limit.budget.lowest or watching.offloading_hooks():
            return None
        if not self._may_foretell():
            return None
        if not (calls := self._calls_of_sections(but_for_the_loss=True)):
            return None
        forecast = self._forecast_of_sections()
        outline = step.limit.with_host(forecast.outline([call.from_menu() for call in calls]))
        chosen = solver.choose(outline, step.limit.to_plan_for(outline))
        if not solver.is_quick_enough(chosen):
            return None
        precedent = self._precedent(Layout.SECTIONS, calls, forecast)
        precedent.solve(step.limit)
        return Choice(Layout.SECTIONS, precedent.plan, precedent.plan.remaking, precedent)

    def _sections(self) -> Choice | None:
        """Each on the plan that is quickest to compile."""
        outline = self._outline_of_sections()
        if outline is None:
            return None

        def first(offer: Any) -> Option:
            return (
                built(first_code(self.step, offer, self._is_all_kept))
                if offer.needs_building
                else offer.lowest()
            )

        if self.step.limit.budget.lowest:
            plan = solver.lowest(outline)
        else:
            plan = solver.with_most_offloaded(solver.each_on(outline, first))
        return Choice(Layout.SECTIONS, self._limited(plan), plan.remaking)

    def _sections_under_hooks(self) -> Choice | None:
        """Only running shows what the user's hooks take off the device, so it comes with no plan."""
        if not watching.offloading_hooks() or not (lean := self._sections()):
            return None
        assert lean.plan is not None
        taken = tuple(replace(segment, is_taken=True) for segment in lean.plan.outline.segments)
        at_best = replace(lean.plan, outline=replace(lean.plan.outline, segments=taken), remaking=None)
        return Choice(Layout.SECTIONS) if at_best.offloading({}).fits else None

    def _tight_sections(self) -> Choice | None:
        """With tiles, or with outputs that are made again. It compiles only what may fit or be the floor."""
        if not (lean := self._sections()):
            return None
        assert lean.plan is not None and lean.plan.limit is not None
        outline, limit = lean.plan.outline, lean.plan.limit
        wholes = [each.plan.peak for each in self.unfit if each.plan and each.layout is Layout.WHOLE]
        is_whole_lower = wholes and min(wholes) <= solver.planned_lowest(outline).peak
        if is_whole_lower and not solver.choose(outline, limit):
            return None
        is_known = self.is_all and not self.step.may_overlap
        plan = solver.solve(outline, limit) if is_known else solver.lowest(outline, limit)
        return Choice(Layout.SECTIONS, plan, plan.remaking)

    def _outline_of_sections(self) -> Outline | None:
        calls = self._calls_of_sections()
        return self.step.limit.with_host(self._forecast_of_sections().outline(calls)) if calls else None

    def _calls_of_sections(self, but_for_the_loss: bool = False) -> list[Call]:
        """A first plan shows whether each has a backward, and compiles. Empty if there is no compiler."""
        sections, step = self.graph.sections, self.step
        assert sections is not None
        calls = []
        for place, graph in enumerate(sections.graphs):
            try:
                if not (but_for_the_loss and graph.has_loss):
                    first_code(step, GraphCall(graph, graph.caps_at(self.sizes)), self._is_all_kept)
            except CannotCompile as error:
                step.failures.append(error.failure)
                if step.run.has_no_compiler(step):
                    return []
            call = section_call(step, sections, place, graph.caps_at(self.sizes))
            calls.append(call if graph.has_backward and not graph.failure else Call(graph))
        return calls

    def _forecast_of_sections(self) -> Forecast:
        assert self.graph.sections is not None
        forecast = self.graph.sections.forecast(
            self.args, self.sizes, self.step.freed, self.step.recording.is_under_a_mode
        )
        return replace(forecast, throughout=forecast.throughout + self.step.held)

    def _limited(self, plan: StepPlan) -> StepPlan:
        """A share is of the whole step, so it says nothing of one part."""
        limit = self.step.limit
        return limit.applied_to(plan) if self.is_all or limit.known is not None else plan

    def _state(self) -> int:
        """The user's hooks may give the backward a copy of each input, all at once for a whole graph."""
        copied = find(Tensor, self.args) if watching.offloading_hooks() else []
        return state_of(self.step, self.graph.whole, self.args) + sum(
            map(self.step.recording.bytes_of, copied)
        )
