"""One step as it runs: gives each graph call its plan, as the calls come."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from ..budget import fits
from ..eager import tape_region
from ..eager.policy import Policy
from ..eager.saved import Saved
from ..graph import LEAN, Code
from ._torch import watching
from .assigning import Assignment, GraphCall, admitted
from .breaks import Breaks
from .footprint import Footprint
from .graphs import StepGraph
from .pending import Pending
from .reprieve import Reprieve, bytes_to_be_made
from .routes import Route, tightest
from .sharing import Surroundings
from .stand_ins import scope
from .stretches import Stretch, Trail
from .survey import Survey

AMPLE = 8
"""With a budget of this many times a part's peak, that part hardly decides whether a step fits."""
current: ContextVar[Step | None] = ContextVar("ac_compile_step", default=None)


class Step:
    """Follows the routes that its calls have matched so far, and runs the lowest plans once none does."""

    def __init__(self, routes: Sequence[Route] = (), survey: Survey | None = None) -> None:
        self.routes, self.survey = list(routes), survey
        self.is_foreseen = bool(routes)
        self.calls: list[GraphCall] = []
        self.codes: list[Code] = []
        self.stretches: list[Stretch] = []
        self.repeated: list[int] = []
        """The numbers of the stretches that were repeated."""
        self.reprieve = Reprieve(0)
        self._given_up = 0
        self.is_in_stretch = False
        self.forwards: list[Pending] = []
        self.may_overlap = False
        """Another forward may follow, so even a graph that ends this one should hold little."""
        self.has_garbage = False
        """Tracing leaves cycles, which hold tensors and the callers' frames until a full collection."""
        self.thread = threading.get_ident()
        self.vet: Callable[[GraphCall, Code, Footprint], None] | None = None
        """May refuse a graph that is the whole step, before it runs."""
        self.foretell: Callable[[GraphCall, Footprint], Route | None] | None = None
        """Plans for a graph that is the whole step, with no need to run it first."""
        self.limit_of: Callable[[Sequence[GraphCall], Surroundings], int] | None = None
        self.on_rerun: Callable[[int, Code], None] = lambda *_: None
        self.breaks: Breaks | None = None
        self.outcome: Assignment | None = None

    @property
    def eager_bytes(self) -> int:
        """What eager code holds now."""
        return self.survey.live - self._given_up if self.survey else 0

    def follow_only(self, routes: list[Route]) -> None:
        """Before its first call."""
        self.routes, self.is_foreseen = routes, bool(routes)

    def run(self, graph: StepGraph, args: Sequence[Any]) -> Sequence[Any]:
        return self.survey.watcher.ignoring(self._run, graph, args) if self.survey else self._run(graph, args)

    @contextmanager
    def stretch(self, policy: Policy | None) -> Iterator[None]:
        """For untraced code. It goes on the tape, unless every route has room for what it saves."""
        number = len(self.stretches)
        is_plain = self.routes and not any(route.repeats(number) for route in self.routes)
        self.is_in_stretch = True
        try:
            with self._plainly(number) if is_plain else self._on_tape(number, policy):
                yield
        finally:
            self.is_in_stretch = False

    def make_room(self, nbytes: int) -> None:
        """For something that is about to run."""
        if self.reprieve.holds_any:
            held = self.eager_bytes + sum(code.cost.held for code in self.codes)
            if not fits(held + nbytes, self.reprieve.room):
                self.end_reprieve()

    def end_reprieve(self) -> None:
        assert self.survey is not None
        self.reprieve.end()
        self.survey.before_operator = None
        self.repeated = list(range(len(self.stretches)))
        self._given_up = sum(stretch.saved for stretch in self.stretches)

    @contextmanager
    def _plainly(self, number: int) -> Iterator[None]:
        survey, shares = self.survey, self.routes[0].footprint.stretches[number].shares
        assert survey is not None
        start, before = len(survey.events), survey.live
        yield
        if len(survey.events) > start:
            grown = max(survey.live - before, 1)
            self.stretches.append(Stretch.at_once(start, len(survey.events), shares, grown))

    @contextmanager
    def _on_tape(self, number: int, policy: Policy | None) -> Iterator[None]:
        survey, reprieve = self.survey, self.reprieve
        assert survey is not None
        start, before = len(survey.events), survey.live

        def on_save(tensor: Tensor, repeat: Saved) -> Saved:
            survey.note_saved(tensor)
            return reprieve.hold(tensor, repeat)

        if reprieve.room:
            survey.before_operator = partial(_make_room_for_operator, weakref.ref(self))
        survey.trail = trail = Trail(start)
        try:
            with watching.allowing_transforms, tape_region(policy, on_save):
                yield
        finally:
            survey.trail = None
        if len(survey.events) == start:
            return
        for storage in reprieve.held_by_nothing_else():
            if block := survey.blocks.get(id(storage)):
                trail.freed[block] = len(survey.events)
        self.stretches.append(stretch := trail.stretch(len(survey.events), max(survey.live - before, 1)))
        if not reprieve.room:
            self.repeated.append(number)
            self._given_up += stretch.saved

    def _run(self, graph: StepGraph, args: Sequence[Any]) -> Sequence[Any]:
        call, survey = GraphCall(graph, graph.caps_of(args)), self.survey
        self._narrow(call)
        self.foretold(call, args)
        code = admitted(graph, graph.repeatable(call.caps, partial(self._code, call)), args)
        state = self._state(graph, args)
        if graph.is_whole and self.vet and not self.is_foreseen and not self.calls:
            self.vet(call, code, Footprint.alone(state))
        if self.has_garbage:
            self.has_garbage = False
            gc.collect()
        self.make_room(code.cost.peak + state)
        results = graph.run(code, args, partial(self.on_rerun, len(self.calls)))
        self.calls.append(call)
        self.codes.append(code)
        if survey:
            trained = [args[place] for place in graph.trained]
            graph.trained_bytes = graph.trained_bytes or list(map(survey.bytes_of, trained))
            sizes = zip(map(id, trained), graph.trained_bytes, strict=True)
            survey.graph([args[place] for place in graph.activations], sizes, results, state)
            survey.notice(trained)
        return results

    def foretold(self, call: GraphCall, args: Sequence[Any]) -> Code | None:
        """The final code for a step's only graph, which has no surroundings to learn."""
        is_alone = call.graph.is_predictable and not (self.calls or self.may_overlap)
        if not (self.foretell and self.survey and is_alone) or self.is_foreseen or self.routes:
            return None
        self.survey.notice([args[place] for place in call.graph.trained])
        if call.graph.spared and not call.graph.compiled.setup.target.fused:
            call.graph.compiled.frontiers()  # A plan with no margin could not take the state below as well.
        state = self._state(call.graph, args)
        route = self.foretell(call, Footprint.alone(state))
        if route and state != (learned := self._state(call.graph, args)):  # Only the joint graph shows it.
            route = self.foretell(call, Footprint.alone(learned))
        if not route:
            return None
        self.routes, self.is_foreseen = [route], route.has_room
        return route.codes[0]

    def quick_start(self, call: GraphCall) -> Code | None:
        """For one of many equal blocks, a plan with no tiles, if its peak is a small part of the budget."""
        count = calling.equal_blocks if (calling := scope.get()) else 0
        if not (self.limit_of and call.graph.is_block) or count < AMPLE or self.is_foreseen:
            return None
        code = call.graph.compiled.within(LEAN, call.caps)
        limit = self.limit_of([call] * count, Surroundings.level(count))
        return code if fits(max(AMPLE * code.cost.peak, 2 * count * code.cost.held), limit) else None

    def _state(self, graph: StepGraph, args: Sequence[Any]) -> int:
        return sum(map(self.survey.bytes_of, graph.kept_for_sparing(args))) if self.survey else 0

    def _narrow(self, call: GraphCall) -> None:
        at, live = len(self.calls), self.eager_bytes
        self.routes = tightest([route for route in self.routes if route.expects(at, call, live)], at)

    def _code(self, call: GraphCall) -> Code:
        """Until the routes part, whichever plan leaves most room."""
        codes = (route.codes[len(self.calls)] for route in self.routes)
        found = min(codes, key=lambda code: (code.cost.held, code.cost.peak), default=None)
        return found or self.quick_start(call) or call.graph.lowest(call.caps, holds_least=self.may_overlap)


def _make_room_for_operator(reference: Callable[[], Step | None], *call: Any) -> None:
    if (step := reference()) and step.reprieve.holds_any:
        step.make_room(bytes_to_be_made(*call))
