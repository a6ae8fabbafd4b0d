"""What earlier steps ran, as a forecast of the next: their calls, the sizes that they cover, and their plans.

A step's segments are known only once its Python has run, but their options have to be chosen before. So a
step follows the precedents that its calls have matched so far. Several may cover it, as when a branch is
seldom taken, and it then keeps to options that suit them all until they differ. Once none is left, it runs
the lowest.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..budget import fits
from ..rounding import rounded
from . import solver
from .limit import Limit
from .outline import Outline, Segment
from .plan import StepPlan

LOOSEST = 1.5
"""A plan that was made for more than this many times a batch's rounded size recomputes too much for it."""
NEGLIGIBLE_SLOWDOWN = 1.01
"""Below this a plan repeats only what is free, and no tighter one is worth compiling."""
MOST_PRECEDENTS = 32  # Each step looks through them all.
MOST_BRANCHES = 4
"""Beyond these, a precedent is planned only once it has recurred or passed the budget. Planning compiles."""
REMEMBERED, REMEMBERED_UNFIT = 1000, 8
"""Steps. One that cannot fit keeps the calls that it shares on their lowest options, so it goes sooner."""
HEADROOM = 1.25
"""For memory that has changed in a way that the inputs' sizes did not foretell, as when routing shifts."""


class Tracing(enum.Enum):
    """How much of a step Dynamo is given. Each makes other segments of the same program."""

    USUAL = enum.auto()
    """A block is compiled whole, or not at all."""
    PIECES = enum.auto()
    """A block with graph breaks is compiled in pieces."""
    EVERYTHING = enum.auto()
    """So is one that the user checkpoints, and no trace is too long."""
    BLOCKS = enum.auto()
    """Only the blocks. All else is eager code."""
    APART = enum.auto()
    """The blocks, and the code around them in graphs of its own."""
    OFF = enum.auto()


@dataclass(frozen=True)
class Call:
    """One segment of a step as it was called."""

    kind: Any
    """A graph, or what equal uncompiled blocks have in common."""
    sizes: tuple[tuple[Any, int], ...] = ()
    """A graph's symbols with their values."""

    @property
    def is_compiled(self) -> bool:
        return False

    def as_segment(self, around: int, after: int) -> Segment:
        """For a compiled one, whose plans count its own memory."""
        raise NotImplementedError

    def from_menu(self) -> Call:
        """The same call with only the options that need no search at its sizes."""
        return self

    def is_within(self, other: Call) -> bool:
        pairs = zip(self.sizes, other.sizes, strict=False)
        return self.kind == other.kind and all(size <= cap for (_, size), (_, cap) in pairs)


class Memory(Protocol):
    """What is known of the memory around some calls, from a real step or from a graph alone."""

    def outline(self, calls: Sequence[Call], growth: float = 1.0, is_forecast: bool = False) -> Outline:
        """With eager tensors `growth` times as large. A forecast allows for chance too."""

    @property
    def eager_peak(self) -> tuple[int, int]:
        """The number of eager operators, and the most that they took."""


@dataclass(eq=False)
class Precedent:
    """One step, which stands for steps with inputs up to `bounds`."""

    sizes: tuple[int, ...]
    """Every dimension of every input."""
    recorded: list[Call]
    layouts: list[tuple[Any, Any]]
    """Each graph that Dynamo called, and how it was divided into segments."""
    memory: Memory
    varying: frozenset[int]
    """The places in `sizes` that have been seen to change."""
    tracing: Tracing = Tracing.USUAL
    headroom: float = 1.0
    may_refuse: bool = True
    """False if a step came upon it unawares. Its run has been going, so it is warned and not stopped."""
    has_broken_blocks: bool = False
    """They ran uncompiled, and could be compiled in pieces."""
    power: float = 2.0
    """Of one size, by which eager memory grows. Until two sizes have shown it, as attention's masks do."""
    may_reach_largest: bool = False
    """Whether a step that it served was found to fit at the largest batch's sizes."""
    is_wanted: bool = True
    last_needed: int = 0
    is_roomy: bool = True
    """Whether it is planned for somewhat larger inputs than were recorded."""

    def __post_init__(self) -> None:
        self.branch = _branch(self.recorded)
        self.calls = self.recorded
        """At the sizes that it is planned for."""
        self.solved: StepPlan | None = None

    @property
    def plan(self) -> StepPlan:
        assert self.solved is not None
        return self.solved

    @property
    def has_room(self) -> bool:
        return self.solved is None or self.solved.fits

    @property
    def is_slowed(self) -> bool:
        """Whether its plan takes longer than one with all the memory in the world."""
        return bool(self.plan.remaking or self.plan.host) or any(
            segment.offer.slowdown(option) > NEGLIGIBLE_SLOWDOWN
            for segment, option in zip(self.plan.outline.segments, self.plan.options, strict=True)
        )

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(rounded(size) if self._grows(at) else size for at, size in enumerate(self.sizes))

    def solve(self, limit: Limit) -> None:
        """It gives up its margin sooner than search for new plans."""
        self.is_roomy = True
        is_uncompiled = not all(call.is_compiled for call in self.recorded)
        has_margin = self.bounds != self.sizes or self._has_headroom or is_uncompiled
        has_menu = not limit.budget.lowest and any(call.from_menu() is not call for call in self.recorded)
        for is_from_menus in (True, False) if has_menu else (False,):
            for self.is_roomy in (True, False) if has_margin else (True,):
                if self._attempt(limit, is_from_menus):
                    return

    def _attempt(self, limit: Limit, is_from_menus: bool) -> bool:
        self.calls = self._grown_calls()
        offered = [call.from_menu() for call in self.calls] if is_from_menus else self.calls
        growth = max(growth_of(self._ratios(), self.power), self.headroom if self.is_roomy else 1.0)
        outline = limit.with_host(self.memory.outline(offered, growth, is_forecast=self.is_roomy))
        nbytes = limit.to_plan_for(outline)
        if is_from_menus and not solver.is_quick_enough(solver.choose(outline, nbytes)):
            return False
        self.solved = solver.solve(outline, nbytes)
        return self.solved.fits

    def expects(self, place: int, call: Call, held: int) -> bool:
        return place < len(self.calls) and call.is_within(self.calls[place]) and self.plan.allows(place, held)

    def covers(self, sizes: tuple[int, ...]) -> bool:
        if not self.has_room:
            return sizes == self.sizes  # A smaller batch may yet fit.
        pairs = enumerate(zip(sizes, self.bounds, strict=True))
        return all(size <= bound if self._is_dynamic(at) else size == bound for at, (size, bound) in pairs)

    def had_room_for(self, ran: StepPlan) -> bool:
        return fits(ran.peak, max(self.plan.limit or 0, self.plan.peak))

    def suits(self, sizes: tuple[int, ...], calls: Sequence[Call]) -> bool:
        """Otherwise a step like this deserves a plan of its own."""
        if len(calls) != len(self.calls):
            return False
        return not (self.recorded != calls and self.looseness(sizes, calls) > LOOSEST and self.is_slowed)

    def outdates(self, other: Precedent) -> bool:
        """Dynamo tries its newest graph first, so plans for the one that had fixed sizes would never run."""
        were_fixed = other.solved is None and not other.varying and any(c.is_compiled for c in other.recorded)
        return were_fixed and bool(self.varying) and any(call.sizes for call in self.recorded)

    def looseness(self, sizes: tuple[int, ...], calls: Sequence[Call] = ()) -> float:
        pairs = set(zip(sizes, self.bounds, strict=True))
        for call, planned in zip(calls if self._has_headroom else (), self.calls, strict=False):
            pairs |= {(size, cap) for (_, size), (_, cap) in zip(call.sizes, planned.sizes, strict=True)}
        return math.prod(max(bound / max(rounded(size), 1), 1) for size, bound in pairs)

    def _grown_calls(self) -> list[Call]:
        """A size that is not one of the inputs' may grow with all of them at once."""
        bounds, growth = self.bounds, math.prod(self._ratios())
        known = {size: size for size in self.sizes} | {self.sizes[at]: bounds[at] for at in self.varying}

        def cap(size: int) -> int:
            grown = size if growth == 1 else math.ceil(size * growth) + 1
            return known.get(size) or max(grown, rounded(size) if self._has_headroom else 0)

        def grown_call(call: Call) -> Call:
            return replace(call, sizes=tuple((symbol, cap(size)) for symbol, size in call.sizes))

        return list(map(grown_call, self.recorded))

    @property
    def _has_headroom(self) -> bool:
        return self.is_roomy and self.headroom > 1

    def _is_dynamic(self, at: int) -> bool:
        """A graph with fixed sizes is traced again for any others."""
        if at not in self.varying:
            return False
        return any(call.sizes for call in self.recorded) or not any(c.is_compiled for c in self.recorded)

    def _grows(self, at: int) -> bool:
        return self.is_roomy and self._is_dynamic(at)

    def _ratios(self) -> list[float]:
        return [bound / size for size, bound in set(zip(self.sizes, self.bounds, strict=True)) if size]


class History:
    """The precedents of one kind of step."""

    def __init__(self, sizes: tuple[int, ...], tracing: Tracing) -> None:
        self.varying: frozenset[int] = frozenset()
        self.tracing = tracing
        """For a step with no precedent."""
        self.given_up: set[Tracing] = set()
        self.hangs_on_results = False
        """Its steps fit only if the caller drops its results, which shows as the backward begins."""
        self.has_room_for_largest = False
        self.outcomes: dict[tuple[tuple[Precedent, ...], Hashable], Any] = {}
        """What steps came to, by their precedents and by what they allocated and ran. Most steps recur."""
        self._first_sizes = sizes
        self._known: list[Precedent] = []
        self._steps = 0

    def note_step(self, *sizes: tuple[int, ...], fixed: frozenset[int] = frozenset()) -> None:
        """Its own, and any others that are known to come. Its graphs have the `fixed` places fixed."""
        self._steps += 1
        changed = {at for each in sizes for at, size in enumerate(each) if size != self._first_sizes[at]}
        self.varying |= changed - fixed
        self._keep([each for each in self._known if not self._is_forgotten(each)])

    def covering(self, sizes: tuple[int, ...]) -> list[Precedent]:
        """Of each branch, the tightest for these sizes."""
        found = [each for each in self._known if each.is_wanted and each.covers(sizes)]
        if len(found) < 2:
            return found
        looseness = {each: each.looseness(sizes) for each in found}
        tracing = min(reversed(found), key=looseness.__getitem__).tracing
        found = [each for each in found if each.tracing is tracing]
        return [
            each
            for each in found
            if all(looseness[each] <= looseness[other] for other in found if other.branch == each.branch)
        ]

    def has_room_for_larger(self, sizes: tuple[int, ...]) -> bool:
        """Whether an earlier step that is as large in every size is thought to fit."""
        return any(each.has_room and all(map(operator.le, sizes, each.sizes)) for each in self._known)

    def switch(self, given_up: Tracing, wanted: Tracing) -> None:
        self.given_up.add(given_up)
        self.tracing = wanted

    def knows(self, calls: Sequence[Call]) -> bool:
        """Whether an earlier step ran these segments."""
        return _branch(calls) in (each.branch for each in self._known)

    def note_need(self, precedent: Precedent) -> None:
        precedent.last_needed = self._steps

    def forget(self, precedent: Precedent) -> None:
        self._keep([each for each in self._known if each is not precedent])

    def forget_outcomes(self, precedents: Iterable[Precedent]) -> None:
        """Of the steps that followed any of them."""
        if stale := set(precedents):
            self.outcomes = {key: found for key, found in self.outcomes.items() if stale.isdisjoint(key[0])}

    def add(self, new: Precedent, was_over: bool) -> None:
        twins = [old for old in self._known if (old.sizes, old.recorded) == (new.sizes, new.recorded)]
        branches = {old.branch for old in self.covering(new.sizes)}
        new.is_wanted = bool(was_over or twins or new.branch in branches or len(branches) < MOST_BRANCHES)
        powers = (power for old in self._known if (power := _power_between(old, new)))
        new.power = max(powers, default=new.power)
        self.note_need(new)
        # A twin that fits still serves the steps whose eager code takes less.
        kept = [old for old in self._known if old not in twins or (was_over and old.is_wanted)]
        kept = [old for old in kept if not new.outdates(old)]
        self._keep(sorted([*kept, new], key=lambda each: each.last_needed)[-MOST_PRECEDENTS:])

    def _keep(self, precedents: list[Precedent]) -> None:
        self.forget_outcomes(set(self._known) - set(precedents))
        self._known = precedents

    def _is_forgotten(self, precedent: Precedent) -> bool:
        is_unfit = not precedent.has_room and not precedent.may_refuse
        return self._steps - precedent.last_needed > (REMEMBERED_UNFIT if is_unfit else REMEMBERED)


def tightest(precedents: list[Precedent], place: int) -> list[Precedent]:
    """Leaves out those that another of their branch undercuts at this call, whose sizes tell them apart."""
    if len(precedents) < 2:
        return precedents

    def undercuts(other: Precedent, one: Precedent) -> bool:
        smaller, larger = other.calls[place], one.calls[place]
        return other.branch == one.branch and smaller != larger and smaller.is_within(larger)

    return [one for one in precedents if not any(undercuts(other, one) for other in precedents)]


def growth_of(ratios: Sequence[float], power: float = 2.0) -> float:
    """The most that memory grows by as sizes grow by these ratios, if one of them may count to a power."""
    return math.prod(ratios) * max(ratios, default=1.0) ** (power - 1)


def _power_between(one: Precedent, other: Precedent) -> float | None:
    """From two steps that ran the same eager code, and differ in one size."""
    changed = {(a, b) for a, b in zip(one.sizes, other.sizes, strict=True) if a != b and a and b}
    (operators, peak), (other_operators, other_peak) = one.memory.eager_peak, other.memory.eager_peak
    if len(changed) != 1 or operators != other_operators:
        return None
    ((size, other_size),) = changed
    power = math.log(max(peak, 1) / max(other_peak, 1)) / math.log(size / other_size)
    return min(max(power, 1.0), 2.0)


def _branch(calls: Sequence[Call]) -> int:
    return hash(tuple(call.kind for call in calls))
