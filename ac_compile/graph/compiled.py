"""One Dynamo graph, compiled on as many plans as it is asked for.

The planner's figures are exact when each op runs its own kernel, but only a model of Inductor. So what was
built is read back, and if that is over the limits the graph is planned again, for as much less.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from ..budget import fits
from ..joint.tags import warn_of_offloading
from ..plan import format_bytes
from ..recording import log
from ._torch.aot import uncached
from .caching import Code
from .frontier import Frontier
from .frontiers import Frontiers
from .limits import LOWEST, UNBUDGETED, UNLIMITED, Cost, Limits
from .lowering import Lowering, Setup, Stop
from .pick import Pick
from .progress import PLANNING, TRACING, progress
from .ranges import Caps, Reach

T = TypeVar("T")
RETRY_MARGINS = (0.005, 0.02, 0.06)
"""Each try asks for less by the last miss and this much more. They grow fast, as each is a compilation."""
WORTH_COMPILING = 0.002
"""Of a graph's time: what another plan has to save over code that exists already."""
_numbers = itertools.count(1)


@dataclass
class Source:
    """A graph as Dynamo hands it to a backend, which compiles it while Dynamo waits."""

    module: fx.GraphModule
    inputs: Sequence[Any]

    def lower(self, work: Callable[[fx.GraphModule, Sequence[Any]], T]) -> T:
        return work(self.module, self.inputs)

    def search(self, work: Callable[[], T]) -> T:
        """Tiling runs ops on the graph's fake tensors, so a search needs the compiler's context too."""
        return work()

    def inspect(self, frontiers: Frontiers) -> None:
        """Sees the joint graph once, before any search."""

    def require(self, conditions: Sequence[Any]) -> None:
        """Makes Dynamo compile again for sizes that fail them."""
        for condition in conditions:
            bool(condition)

    def finish(self, code: Code, pick: Pick) -> Code:
        """Sees what was compiled, unless it came from AOTAutograd's cache."""
        return code


class CompiledGraph:
    """A plan's `cover` is the sizes that it holds for: a reach that Dynamo guards, or the caller's caps."""

    def __init__(self, source: Source, setup: Setup, is_quiet: bool = False) -> None:
        self.source, self.setup = source, setup
        self._name = "" if is_quiet else f"graph {next(_numbers)}"
        self._frontiers: Frontiers | None = None
        self._answers: dict[tuple[Limits, Reach | Caps], Code] = {}
        self._built: dict[Pick, Code] = {}

    def within(self, limits: Limits, cover: Reach | Caps) -> Code:
        """Code whose read-back is within the limits, or else the lowest that there is."""
        lowest = self._answers.get((LOWEST, cover))
        if lowest and limits.peak <= lowest.cost.peak:
            return lowest
        if (limits, cover) not in self._answers:
            self._answers[limits, cover] = self._compile_until_within(limits, cover)
        return self._answers[limits, cover]

    def unbudgeted(self, cover: Reach | Caps) -> Cost:
        """What the graph really takes with no budget and no tags. No kernel is compiled to find out."""
        if (UNBUDGETED, cover) not in self._answers:
            self._answers[UNBUDGETED, cover] = Code()  # It stays, if there is no backward.
            with suppress(Stop):
                self._answers[UNBUDGETED, cover] = self._compile(
                    UNBUDGETED, UNBUDGETED, cover, has_kernels=False
                )
        return self._answers[UNBUDGETED, cover].cost

    def frontiers(self) -> Frontiers | None:
        """Traces as far as the joint graph, if that has not been done. None if there is no backward."""

        def stop(traced: Frontiers) -> Any:
            self._adopt(traced)
            raise Stop

        if self._frontiers is None:
            with self._waiting(TRACING, "a first look"), uncached(), suppress(Stop):
                self.source.lower(Lowering(self.setup, None, stop, has_kernels=False).run)
        return self._frontiers

    def costs(self, caps: Caps, ask: Callable[[Frontier], list[Pick]]) -> list[Cost]:
        """Of the picks that `ask` names: as read back where they have been compiled, and else as planned."""
        frontiers = self.frontiers()
        assert frontiers is not None
        with self._waiting(PLANNING, "its share of the budget"):
            picks = self.source.search(lambda: ask(frontiers.at(frontiers.range_of(caps))))
        return [self._built[pick].cost if pick in self._built else Cost.of(pick.schedule) for pick in picks]

    def _compile_until_within(self, limits: Limits, cover: Reach | Caps) -> Code:
        asked = limits
        code = self._code(limits, asked, cover)
        for margin in (*RETRY_MARGINS, None):
            if code.is_last_resort or limits.admit(code.cost):
                break
            log.debug("planned %s, compiled %s, for %s: planning again", code.planned, code.cost, limits)
            asked = limits.last_resort(code.cost) if margin is None else _less(limits, asked, code, margin)
            code = self._code(limits, asked, cover)
        return code

    def _code(self, limits: Limits, asked: Limits, cover: Reach | Caps) -> Code:
        """What has been built for the same caps will do, if it is the planner's pick or as good."""
        if not isinstance(cover, Reach) and (frontiers := self._frontiers):
            with self._waiting(PLANNING, _aim(limits, asked)):
                pick, span = self.source.search(lambda: frontiers.pick(limits, asked, cover))
            enough = pick.schedule.seconds * (1 + WORTH_COMPILING)
            for earlier in frontiers.at(span).known():
                code = self._built.get(earlier)
                if code and (
                    earlier.is_like(pick) or (limits.admit(code.cost) and code.cost.seconds <= enough)
                ):
                    return code
        return self._compile(limits, asked, cover)

    def _compile(self, limits: Limits, asked: Limits, cover: Reach | Caps, has_kernels: bool = True) -> Code:
        picks = []

        def decide(traced: Frontiers) -> tuple[Pick, Code]:
            pick, code = self._adopt(traced).plan(limits, asked, cover)
            self.source.require(pick.conditions)
            picks.append(pick)
            return pick, code

        with self._waiting(TRACING, _aim(limits, asked)):
            code = self.source.lower(Lowering(self.setup, (limits, asked, cover), decide, has_kernels).run)
        if picks and has_kernels:
            code = self._built[picks[-1]] = self.source.finish(code, picks[-1])
        return code

    def _waiting(self, stage: str, aim: str) -> AbstractContextManager[None]:
        return progress.waiting(self._name and f"{self._name}, {aim}", stage)

    def _adopt(self, traced: Frontiers) -> Frontiers:
        """Keeps the searches made on an earlier trace, if this one is the same."""
        if (earlier := self._frontiers) is None:
            warn_of_offloading(traced.joint.graph.nodes)
            self.source.inspect(traced)
        # Each trace gives a data-dependent size a new symbol.
        elif all(dim.hint is not None for dim in traced.call.dims) and str(earlier.joint.graph) == str(
            traced.joint.graph
        ):
            return earlier
        self._frontiers = traced
        return traced


def _aim(limits: Limits, asked: Limits) -> str:
    least = min(limits.peak, limits.held)
    aim = {0: "its lowest plan", UNLIMITED: "with no budget"}.get(least) or f"within {format_bytes(least)}"
    return aim if asked == limits else f"{aim}, again after a miss"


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
