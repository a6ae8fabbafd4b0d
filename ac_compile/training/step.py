"""One step as it runs: gives each graph call its plan, as the calls come."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from ..budget import fits
from ..graph import LEAN, Code
from .assigning import Assignment, GraphCall, admitted
from .breaks import Breaks
from .footprint import Footprint
from .graphs import StepGraph
from .pending import Pending
from .routes import Route, tightest
from .sharing import Surroundings
from .stand_ins import scope
from .stretches import Stretch, Trail
from .survey import Survey

AMPLE = 8
"""Times a block's peak. With such a budget, tiling the block would hardly decide whether a step fits."""
current: ContextVar[Step | None] = ContextVar("ac_compile_step", default=None)


class Shares(NamedTuple):
    """A `Stretch`'s bytes, over all that it holds. Only a call that is repeated shows them."""

    saved: float
    copied: float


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
        self.forget_routes: Callable[[], None] = lambda: None
        self.on_rerun: Callable[[int, Code], None] = lambda *_: None
        self.breaks: Breaks | None = None
        self.outcome: Assignment | None = None

    @property
    def eager_bytes(self) -> int:
        """What eager code holds now."""
        return self.survey.live - self._given_up if self.survey else 0

    def start_afresh(self) -> None:
        """Before its first call. The graphs that earlier steps ran will not run again."""
        self.routes, self.is_foreseen = [], False
        self.forget_routes()

    def run(self, graph: StepGraph, args: Sequence[Any]) -> Sequence[Any]:
        return self.survey.watcher.ignoring(self._run, graph, args) if self.survey else self._run(graph, args)

    def run_stretch(
        self,
        plainly: Callable[[], Any],
        repeating: Callable[[Callable[..., None]], Any],
        shares: Shares | None,
    ) -> tuple[Any, Shares]:
        """Untraced code is repeated unless every route has room for what it saves."""
        survey, number = self.survey, len(self.stretches)
        assert survey is not None
        start, before = len(survey.events), survey.live
        if shares is not None and self.routes and not any(route.repeats(number) for route in self.routes):
            result = plainly()
            saved, copied = (round(share * max(survey.live - before, 1)) for share in shares)
            if len(survey.events) > start:
                self.stretches.append(Stretch.at_once(start, len(survey.events), saved, copied))
            return result, shares
        survey.trail = trail = Trail(start)
        try:
            result = repeating(survey.note_saved)
        finally:
            survey.trail = None
        if len(survey.events) == start:
            return result, Shares(0, 0)
        self.stretches.append(stretch := trail.stretch(len(survey.events)))
        self.repeated.append(number)
        self._given_up += stretch.saved
        grown = max(survey.live - before, 1)
        return result, Shares(stretch.saved / grown, trail.copied / grown)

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
