"""One Dynamo graph, compiled on as many plans as it is asked for.

The planner's figures are exact when each op runs its own kernel, but only a model of Inductor. So what was
built is read back, and if that is over the limits the graph is planned again, for as much less.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any
from uuid import uuid4

from ..budget import fits
from ..joint.tags import Tags, warn_of_offloading
from ..lasting import no_full_collections
from ..plan import format_bytes
from ..recording import log
from ._torch.aot import uncached
from .caching import Code
from .contest import WORTH_TILING
from .frontiers import Frontiers
from .limits import EXTREMES, FASTEST, LEAN, LOWEST, UNBUDGETED, UNLIMITED, Cost, Limits
from .lowering import Lowering, Setup, Stop
from .pick import Pick
from .progress import PLANNING, TRACING, progress
from .ranges import Caps, Reach
from .source import Source
from .store import remembered

RETRY_MARGINS = (0.005, 0.02, 0.06)
"""Each try asks for less by the last miss and this much more. They grow fast, as each is a compilation."""
WORTH_COMPILING = 0.002
"""Of a graph's time: what another plan has to save over code that exists already."""
WORTH_COMPILING_FOR_A_SIZE = 0.05
"""The same, over code that was made for other sizes. A run has many, and each has only some of its steps."""
_numbers = itertools.count(1)


class CompiledGraph:
    """A plan's `cover` is the sizes that it holds for: a reach that Dynamo guards, or the caller's caps."""

    def __init__(self, source: Source, setup: Setup, is_quiet: bool = False) -> None:
        self.source, self.setup = source, setup
        self._name = "" if is_quiet else f"graph {next(_numbers)}"
        self._frontiers: Frontiers | None = None
        self._answers: dict[tuple[Limits, Reach | Caps], Code] = {}
        self._built: dict[Pick, Code] = {}
        self._read_backs: dict[Cost, Cost] = {}
        """By the planner's figures, since code from the cache comes without its pick."""
        self._codes: dict[Code, Caps] = {}
        """All that came from a search, each with what it was made for."""
        self._findings: object = None
        self._trace = ""

    def within(self, limits: Limits, cover: Reach | Caps, negligible: float = 0.0) -> Code:
        """Code whose read-back is within the limits, or else the lowest that there is.

        Nothing is compiled to save `negligible` seconds.
        """
        lowest = self._answers.get((LOWEST, cover))
        if lowest and limits.peak <= lowest.cost.peak:
            return lowest
        if (limits, cover) not in self._answers:
            self._answers[limits, cover] = self._compile_until_within(limits, cover, negligible)
        return self._answers[limits, cover]

    def as_planned(self, asked: Limits, caps: Caps) -> Code:
        """The planner's pick for these limits, whatever it turns out to take."""
        return self._compile(FASTEST, asked, caps, must_run=True)

    def unbudgeted(self, cover: Reach | Caps) -> Cost:
        """What the graph really takes with no budget and no tags. No kernel is compiled to find out."""
        if (UNBUDGETED, cover) not in self._answers:
            first = next((code for (limits, _), code in self._answers.items() if limits == UNBUDGETED), None)
            code = first and not isinstance(cover, Reach) and first.at(cover)
            with suppress(Stop):  # There is no backward.
                code = code or self._compile(UNBUDGETED, UNBUDGETED, cover)
            self._answers[UNBUDGETED, cover] = code or Code()
        return self._answers[UNBUDGETED, cover].cost

    def read_back(self, asked: Limits) -> Cost:
        """What the planner's pick for these limits really takes."""
        # No code is within one byte, so no kernel is compiled.
        return self._compile(Limits(1, 1), asked, Reach.CALL).cost

    def frontiers(self) -> Frontiers | None:
        """Traces as far as the joint graph, if that has not been done. None if there is no backward."""

        def stop(traced: Frontiers) -> Any:
            self._adopt(traced)
            raise Stop

        if self._frontiers is None:
            with self._waiting(TRACING, "before planning"), uncached(), suppress(Stop):
                self.source.lower(Lowering(self.setup, None, stop, has_kernels=False).run)
        return self._frontiers

    def costs(self, caps: Caps, *asked: Limits) -> list[Cost]:
        """Of the picks for these limits: as read back where they have been compiled, and else as planned."""

        def search(frontiers: Frontiers) -> list[Cost]:
            frontier = frontiers.at(frontiers.range_of(caps))
            return [frontier.within(limits).cost for limits in asked]

        planned = self._searched((caps, asked), "its share of the budget", search)
        return [self._read_backs.get(cost, cost) for cost in planned]

    def _searched(self, question: object, aim: str, search: Callable[[Frontiers], list[Cost]]) -> list[Cost]:
        def afresh() -> list[Cost]:
            frontiers = self.frontiers()
            assert frontiers is not None
            with self._waiting(PLANNING, aim):
                return self.source.search(lambda: search(frontiers))

        if not (self.setup.target.fused and self._trace):  # Only Inductor's code outlives the process.
            return afresh()
        return remembered(self._trace, (question, len(self._codes)), afresh)

    def _compile_until_within(self, limits: Limits, cover: Reach | Caps, negligible: float) -> Code:
        asked = limits
        code = self._code(limits, asked, cover, negligible)
        for margin in (*RETRY_MARGINS, None):
            if code.is_last_resort or limits.admit(code.cost):
                break
            log.debug("planned %s, compiled %s, for %s: planning again", code.planned, code.cost, limits)
            asked = limits.last_resort(code.cost) if margin is None else _less(limits, asked, code, margin)
            code = self._code(limits, asked, cover, negligible)
        return code

    def _code(self, limits: Limits, asked: Limits, cover: Reach | Caps, negligible: float) -> Code:
        if isinstance(cover, Reach) or limits.tags is not Tags.HINTS:
            return self._compile(limits, asked, cover)
        return self._as_good(limits, asked, cover, negligible) or self._compile(limits, asked, cover)

    def _as_good(self, limits: Limits, asked: Limits, caps: Caps, negligible: float) -> Code | None:
        """Code that exists already, if what the planner would pick is not worth compiling."""
        if not self._codes:
            return None
        own = [code for code, made_for in self._codes.items() if set(caps) <= set(made_for)]
        moved = [found for code in self._codes if code not in own and (found := code.at(caps))]
        margins = dict.fromkeys(own, WORTH_COMPILING) | dict.fromkeys(moved, WORTH_COMPILING_FOR_A_SIZE)
        fitting = [code for code in margins if limits.admit(code.cost)]
        if fast := next((code for code in fitting if code.plan.slowdown <= 1 + margins[code]), None):
            return fast

        picked, seconds, twin = self._beside_the_pick(limits, asked, caps, fitting, moved)
        if twin:
            return twin
        for code in sorted(fitting, key=seconds.__getitem__):
            if seconds[code] <= (1 + margins[code]) * picked.seconds + negligible or not asked.admit(picked):
                return code
        near = Limits(int(picked.peak * (1 + WORTH_TILING)), int(picked.held * (1 + WORTH_TILING)))
        lowest = (code for code in moved if code.is_last_resort and near.admit(code.cost))
        return next(lowest, None) if limits in EXTREMES else None

    def _beside_the_pick(
        self, limits: Limits, asked: Limits, caps: Caps, rivals: list[Code], moved: list[Code]
    ) -> tuple[Cost, dict[Code, float], Code | None]:
        """What the planner would pick, each rival's time at these sizes, and any code that is that pick."""

        def search(frontiers: Frontiers) -> list[Cost]:
            """One list, since that is what can be stored."""
            pick, span = frontiers.pick(limits, asked, caps)
            seconds_of = frontiers.at(span).contest.seconds_of
            costs = (replace(c.cost, seconds=seconds_of(c.style)) if c in moved else c.cost for c in rivals)
            twins = (code.cost for earlier, code in self._built.items() if earlier.is_like(pick))
            return [Cost.of(pick.schedule), *costs, *twins]

        question = limits, asked, caps, [code.cost for code in rivals]
        picked, *others = self._searched(question, _aim(limits, asked), search)
        seconds = {code: cost.seconds for code, cost in zip(rivals, others, strict=False)}
        return (
            picked,
            seconds,
            next((code for code in self._codes if code.cost in others[len(rivals) :]), None),
        )

    def _compile(self, limits: Limits, asked: Limits, cover: Reach | Caps, must_run: bool = False) -> Code:
        picks: list[tuple[Frontiers, Pick]] = []

        def decide(traced: Frontiers) -> tuple[Pick, Code]:
            frontiers = self._adopt(traced)
            pick, code = frontiers.plan(limits, asked, cover)
            code.plan = replace(code.plan, notes=(*code.plan.notes, *self.source.notes(pick)))
            code.conditions = self.source.require(pick.conditions)
            code.findings, code.trace = self._findings, self._trace
            will_run = must_run or limits in EXTREMES or limits.admit(code.planned)
            code.has_kernels = not self.setup.target.fused or (will_run and limits != UNBUDGETED)
            if limits.tags is Tags.HINTS:
                code.style = pick.style
            picks.append((frontiers, pick))
            return pick, code

        question = limits, asked, cover, must_run, self.source.key()
        lowering = Lowering(self.setup, question, decide, has_kernels=limits != UNBUDGETED)
        with self._waiting(TRACING, _aim(limits, asked)):
            code = self.source.finish(self.source.lower(lowering.run))
        self._trace = self._trace or code.trace
        if not code.has_kernels:
            complete = code.complete = cache(partial(self._compile, limits, asked, cover, must_run=True))
            code.run = lambda *args: complete().run(*args)
        if limits != UNBUDGETED:
            self._read_backs[code.planned] = code.cost
            if picks:
                self._built[picks[-1][1]] = code
        if code.has_backward and not isinstance(cover, Reach):
            code.at = cache(partial(self._resized, code, cover, limits.tags, picks[-1:]))
            if limits.tags is Tags.HINTS:
                self._codes[code] = cover
        return code

    def _resized(
        self, code: Code, made_for: Caps, tags: Tags, picks: list[tuple[Frontiers, Pick]], caps: Caps
    ) -> Code | None:
        """Inductor's code is read back again. Other code is exactly its plan, which is simulated again."""
        if set(caps) <= set(made_for):
            return code
        if not code.serves(caps):
            return None
        if self.setup.target.fused:
            totals = code.gauge.totals(dict(caps)) if code.gauge else None
        else:
            ((frontiers, pick),) = picks
            with no_full_collections:
                totals = self.source.search(partial(frontiers.totals_at, pick, tags, caps))
        return code.resized(made_for, caps, totals) if totals else None

    def _waiting(self, stage: str, aim: str) -> AbstractContextManager[None]:
        return progress.waiting(self._name and f"{self._name}, {aim}", stage)

    def _adopt(self, traced: Frontiers) -> Frontiers:
        """Keeps the searches made on an earlier trace, if this one is the same."""
        if (earlier := self._frontiers) is None:
            warn_of_offloading(traced.joint.graph.nodes)
            self._findings, self._trace = self.source.inspect(traced), self._trace or uuid4().hex
        # Each trace gives a data-dependent size a new symbol.
        elif all(dim.hint is not None for dim in traced.call.dims) and str(earlier.joint.graph) == str(
            traced.joint.graph
        ):
            return earlier
        self._frontiers = traced
        return traced


def _aim(limits: Limits, asked: Limits) -> str:
    least = min(limits.peak, limits.held)
    unlimited = {FASTEST: "its fastest plan", UNBUDGETED: "to find its usual peak"}.get(limits)
    named = {0: "its lowest plan", LEAN.held: "a first plan", UNLIMITED: unlimited or "with no budget"}
    aim = named.get(least) or f"within {format_bytes(least)}"
    if asked == limits:
        return aim
    return "a plan for all sizes" if limits == FASTEST else f"{aim}, again after a miss"


def _less(limits: Limits, asked: Limits, missed: Code, margin: float) -> Limits:
    def below(name: str) -> int:
        limit, before, planned, built = (
            getattr(each, name) for each in (limits, asked, missed.planned, missed.cost)
        )
        return (
            before
            if fits(built, limit)
            else max(int(min(before, limit * planned / built) - limit * margin), 1)
        )

    return Limits(below("peak"), below("held"))
