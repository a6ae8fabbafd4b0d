"""One step's record: the segments that it has run, their options, and the precedents that it follows.

It is the only context variable. Dynamo's backend, the graphs that it returned and the blocks' stand-ins are
all shared between runs, and find out from here whose step they are in.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..graph import Code
from ..offload import HostPool
from ..plan import Plan
from ..segments.failures import Failure
from ..segments.forecast import Forecast
from ..segments.holding import Holding
from ..step import Call, History, Limit, Memory, Precedent, Remaking, StepPlan, Tracing, Uncompiled, tightest
from ..watch import Original, Pending, Place, Recording
from .inputs import Tokens
from .largest import Growth
from .offloading import Offloading, Saves

if TYPE_CHECKING:
    from .forward import Forward
    from .run import Run

current: ContextVar[Step | None] = ContextVar("ac_compile_step", default=None)


@dataclass
class Outcome:
    """What a step came to, once it has been judged."""

    ran: StepPlan
    plans: list[Plan]
    """As `record_plans` shows them."""
    memory: Memory
    served_by: Precedent | None
    """Unless it has something to teach."""


@dataclass
class Judgement:
    """What the judge has made of a step so far."""

    outcome: Outcome | None = None
    is_current: bool = False
    """For the step as it stands, with all its forwards."""
    measures_functions: bool = False
    """The backward of its custom Functions is being measured."""
    has_warned: bool = False
    is_in_doubt: bool = False
    """Its estimate is over the budget, but it may well fit."""
    is_superseded: bool = False
    """Later steps are traced in another way, so it foretells nothing."""


@dataclass
class Segments:
    """What a step has run. Each segment has an entry in the first three lists."""

    calls: list[Call] = field(default_factory=list)
    ways: list[Code | Uncompiled | None] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    layouts: list[tuple[Any, Any]] = field(default_factory=list)
    """Each traced graph, with its layout."""
    remaking: Remaking | None = None
    offloaded: dict[int, bool] = field(default_factory=dict)
    """By their places, those whose saved tensors are on the host, and whether the step waited for that."""
    held_by_graphs: int = 0
    dropped_by_blocks: int = 0
    """The recording counts what a repeated block would have saved."""

    # Of a graph that was all of the step when it ran.
    forecast: Forecast | None = None
    events_of_forecast: int = 0
    compiled_floor: StepPlan | None = None
    """If it ran uncompiled because no plan fits."""
    as_sections: StepPlan | None = None
    """If they were tried, and did not fit."""

    # Of the blocks that Python called.
    block_calls: Counter[Any] = field(default_factory=Counter)
    originals: dict[Hashable, Original] = field(default_factory=dict)
    """The first uncompiled call of each likeness."""
    held_by_pieces: int = 0
    """More than their outputs."""
    broken: list[int] = field(default_factory=list)
    """The places of those that ran uncompiled though Dynamo could be made to compile them."""
    could_run_in_pieces: bool = False
    uncompiled: dict[str, str] = field(default_factory=dict)
    """For the user: what ran so, and why."""
    has_regions: bool = False
    has_put_off: bool = False
    """Some ran uncompiled only for now, so the step foretells nothing."""

    def add(self, call: Call, way: Code | Uncompiled | None, place: Place) -> None:
        self.calls.append(call)
        self.ways.append(way)
        self.places.append(place)
        if isinstance(way, Code):
            self.held_by_graphs += way.cost.held
        elif way is Uncompiled.REPEATED:
            self.dropped_by_blocks += place.saved

    def repeat_all_blocks(self) -> None:
        self.ways = [Uncompiled.REPEATED if way is Uncompiled.KEPT else way for way in self.ways]
        self.dropped_by_blocks = sum(place.saved for place in self.places)


@dataclass(eq=False)
class Step:
    """The forwards that await one backward, and that backward."""

    run: Run
    history: History
    sizes: tuple[int, ...]
    limit: Limit
    tracing: Tracing
    recording: Recording
    is_watched: bool = True
    """Otherwise nothing is recorded or judged, as when there is no budget."""
    precedents: list[Precedent] = field(default_factory=list)
    """Those that its calls have matched so far."""
    is_foreseen: bool = False
    may_refuse: bool = True
    """Before its forward has ended."""
    is_trial: bool = False
    """It tries a faster way, in a run that fits without it."""
    batch_size: int = 0
    is_smaller: bool = False
    """It has fewer rows than a step that has fitted, and no more of anything."""
    may_overlap: bool = False
    """Another forward may follow, so even a graph that ends this one should hold little."""
    freed: frozenset[int] = frozenset()
    """The ids of the parameters whose gradients do not stay."""
    hooked: Sequence[Tensor] = ()
    tokens: Tokens = field(default_factory=Tokens)
    growth: Growth | None = None
    """To the largest batch, until that has been found to fit."""
    may_cut_blocks_out: bool = False
    """If its model turns out not to be one graph."""
    reserved: int = 0
    """For what may lie beside any segment's backward, if no precedent shows it: gradients and results."""
    holding: Holding = field(default_factory=lambda: Holding(False))
    pool: HostPool | None = None
    thread: int = field(default_factory=threading.get_ident)
    next_node: int = 0
    """That thread's number for its next autograd node, as a forward last ended."""

    segments: Segments = field(default_factory=Segments)
    judgement: Judgement = field(default_factory=Judgement)
    failures: list[Failure] = field(default_factory=list)

    # Where it has got to.
    forward: Forward | None = None
    """The innermost compiled call that is running."""
    forwards: list[Pending] = field(default_factory=list)
    is_running: bool = True
    is_in_block: bool = False
    """In one that runs uncompiled."""
    has_garbage: bool = False
    """Tracing leaves cycles, which hold tensors and the callers' frames until a full collection."""
    backward: int | None = None
    """The id of the one that has begun, until it ends."""

    @cached_property
    def offloading(self) -> Offloading:
        return Offloading(self.recording, self.segments, self.pool)

    @property
    def is_under_way(self) -> bool:
        """Whether its run had reason to expect it to fit. It is then warned, and not stopped."""
        return self.is_foreseen or self.is_trial or self.is_smaller

    @property
    def held(self) -> int:
        """For the backward, so far."""
        by_eager_code = self.recording.live - self.segments.dropped_by_blocks
        return by_eager_code + self.segments.held_by_graphs - self.recording.released

    def has_room_for(self, nbytes: int) -> bool:
        """For the backward of a segment that begins now. Later segments have let go of everything by then."""
        return self.limit.known is not None and not self.limit.is_below(self.held + self.reserved + nbytes)

    def expect(self, call: Call) -> list[Precedent]:
        """Before each segment. Returns the precedents that still hold."""
        if not self.offloading.before_segment():
            self.precedents = []  # They count on the host.
        place, held = len(self.segments.calls), self.held
        matching = [each for each in self.precedents if each.expects(place, call, held)]
        self.precedents = tightest(matching, place)
        return self.precedents

    def saving(self) -> AbstractContextManager[Saves | None]:
        """Around a segment that `expect` has been told of. With no precedent it takes the least memory."""
        options = [each.plan.options[len(self.segments.calls)] for each in self.precedents]
        is_wanted = not options or any(option.host for option in options)
        return self.offloading.segment(
            is_wanted, waits=not options or any(option.waits for option in options)
        )

    def end_holding(self) -> None:
        """From now on the blocks that it was holding for are repeated."""
        self.holding.end()
        self.recording.before_operator = None
        self.segments.repeat_all_blocks()

    def make_room(self, nbytes: int) -> None:
        """For something that is about to run."""
        if self.holding.holds_any and not self.limit.is_ample_for(self.held + nbytes):
            self.end_holding()
