"""What earlier steps ran, as a forecast of the next: its calls, the sizes covered, and their plans.

Several routes may cover a step, as when a branch is seldom taken. The step then keeps to plans that suit them
all until their calls differ. A route is forgotten when no step has needed it for a long time.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from ..budget import Budget, fits
from ..graph import Code
from ..graph.ranges import RUNGS
from ..joint import rounded
from .assigning import Assignment, GraphCall, fastest_within, middling_costs
from .footprint import Footprint, growth_of
from .sharing import Surroundings, step_peak

# A plan made for more than this many times a batch's rounded size recomputes too much for it.
LOOSEST = 1.5
MOST_ROUTES = 32  # Each step looks through them all.
MOST_BRANCHES = 4
"""Beyond these, a route is planned only once it has recurred or passed the budget. Planning compiles."""
REMEMBERED, REMEMBERED_UNFIT = 1000, 8
"""Steps. A route that cannot fit keeps the calls that it shares on their lowest plans, so it goes sooner."""
HEADROOM = 1.25
"""For memory that has changed in a way that the inputs' sizes did not foretell, as when routing shifts."""


@dataclass(eq=False)
class Route:
    """One recorded step, which stands for steps with inputs up to `bounds`."""

    sizes: tuple[int, ...]
    recorded: list[GraphCall]
    footprint: Footprint
    varying: frozenset[int]
    """The places in `sizes` that have been seen to change."""
    headroom: float = 1.0
    may_refuse: bool = True
    """False if a step came upon it unawares. Its run has been going, so it is warned and not stopped."""
    untraced: frozenset[int] = frozenset()
    """The blocks that it keeps from Dynamo."""
    power: float = 2.0
    """Of one size, by which eager memory grows. Until two sizes have shown it, as attention's masks do."""
    is_wanted: bool = True
    last_needed: int = 0
    is_roomy: bool = True
    """Whether it is planned for somewhat larger inputs than were recorded."""
    assignment: Assignment | None = None
    repeated: int = 0
    """How many of its stretches of untraced code are repeated, from the first on."""

    def __post_init__(self) -> None:
        self.branch = _branch(self.recorded)

    @property
    def codes(self) -> list[Code]:
        assert self.assignment is not None
        return self.assignment.codes

    @property
    def has_room(self) -> bool:
        return self.assignment is None or self.assignment.fits

    def expects(self, at: int, call: GraphCall, eager_bytes: int) -> bool:
        planned = self.assignment
        assert planned is not None
        if at >= len(planned.calls) or not call.is_within(planned.calls[at]):
            return False
        return eager_bytes <= planned.around.during[at]

    def starts_with(self, graphs: Collection[object]) -> bool:
        return any(call.graph in graphs for call in self.recorded[:1])

    def repeats(self, stretch: int) -> bool:
        return not self.repeated <= stretch < len(self.footprint.stretches)

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(rounded(size, RUNGS) if self._grows(at) else size for at, size in enumerate(self.sizes))

    @property
    def calls(self) -> list[GraphCall]:
        """A size that is not one of the inputs' may grow with all of them at once."""
        known = {self.sizes[at]: self.bounds[at] for at in self.varying}
        steady = {size: size for size in self.sizes}
        growth = math.prod(self._ratios())

        def cap(size: int) -> int:
            grown = size if growth == 1 else math.ceil(size * growth) + 1
            return (
                known.get(size) or steady.get(size) or max(grown, rounded(size, RUNGS) * self._has_headroom)
            )

        return [
            GraphCall(call.graph, tuple((s, cap(size)) for s, size in call.caps)) for call in self.recorded
        ]

    @property
    def around(self) -> Surroundings:
        growth = growth_of(self._ratios(), self.power)
        return self.footprint.surroundings(max(growth, self.headroom * self.is_roomy), range(self.repeated))

    @property
    def _has_headroom(self) -> bool:
        return self.is_roomy and self.headroom > 1

    def covers(self, sizes: tuple[int, ...]) -> bool:
        if not self.has_room:
            return sizes == self.sizes  # A smaller batch may yet fit.
        pairs = enumerate(zip(sizes, self.bounds, strict=True))
        return all(size <= bound if self._is_dynamic(at) else size == bound for at, (size, bound) in pairs)

    def looseness(self, sizes: tuple[int, ...], calls: Sequence[GraphCall] = ()) -> float:
        pairs = set(zip(sizes, self.bounds, strict=True))
        for call, planned in zip(calls, self.assignment.calls if self.assignment else (), strict=False):
            seen = zip(call.caps, planned.caps, strict=True)
            pairs |= {(size, cap) for (_, size), (_, cap) in seen if self._has_headroom}
        return math.prod(max(bound / max(rounded(size, RUNGS), 1), 1) for size, bound in pairs)

    def solve(self, budget: Budget, free: int) -> None:
        """Sets `assignment`: the lowest plans if nothing fits."""
        calls, count = self.calls, len(self.footprint.stretches)
        self.repeated = count if budget.lowest else 0
        limit = limit_of(budget, calls, self.around, free)
        # Eager code is repeated whole, so that begins only once the graphs have given up a fair part.
        middling = middling_costs(calls) if self.repeated < count else []
        while self.repeated < count and not fits(step_peak(middling, self.around), limit):
            self.repeated += 1
        while True:
            self.assignment = Assignment.of(
                calls, fastest_within(calls, self.around, limit), self.around, limit
            )
            if self.assignment.fits or self.repeated == count:
                break
            self.repeated = count
        if not self.assignment.fits and (self.bounds != self.sizes or self._has_headroom):
            self.is_roomy = False
            self.solve(budget, free)

    def _is_dynamic(self, at: int) -> bool:
        return at in self.varying and any(call.caps for call in self.recorded)

    def _grows(self, at: int) -> bool:
        return self.is_roomy and self._is_dynamic(at)

    def _ratios(self) -> list[float]:
        return [bound / size for size, bound in set(zip(self.sizes, self.bounds, strict=True)) if size]


class Routes:
    """The routes of one kind of step."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._first_sizes = sizes
        self.varying: frozenset[int] = frozenset()
        self._known: list[Route] = []
        self._steps = 0
        self.untraced: frozenset[int] | None = None
        """The blocks that a new route keeps from Dynamo, once the first choice has passed the budget."""
        self.outcomes: dict[Hashable, tuple[Assignment, Route]] = {}
        """What steps have come to, by their survey's digest and their codes, and the route that served."""

    def note_step(self, sizes: tuple[int, ...]) -> None:
        self._steps += 1
        self.varying |= {at for at, size in enumerate(sizes) if size != self._first_sizes[at]}
        self._known = [route for route in self._known if not self._is_forgotten(route)]

    def covering(self, sizes: tuple[int, ...]) -> list[Route]:
        """Of each branch, the tightest routes for these sizes."""
        found = [route for route in self._known if route.is_wanted and route.covers(sizes)]
        if len(found) < 2:
            return found
        looseness = {route: route.looseness(sizes) for route in found}
        untraced = min(reversed(found), key=looseness.__getitem__).untraced
        found = [route for route in found if route.untraced == untraced]
        return [r for r in found if all(looseness[r] <= looseness[o] for o in found if o.branch == r.branch)]

    def start_again(self, untraced: frozenset[int] | None) -> None:
        self.untraced, self._known = untraced, []
        self.outcomes.clear()

    def knows(self, calls: Sequence[GraphCall]) -> bool:
        """Whether an earlier step ran these graphs."""
        return _branch(calls) in (route.branch for route in self._known)

    def note_need(self, route: Route) -> None:
        route.last_needed = self._steps

    def add(self, route: Route, was_over: bool) -> None:
        twins = [old for old in self._known if (old.sizes, old.recorded) == (route.sizes, route.recorded)]
        branches = {old.branch for old in self.covering(route.sizes)}
        route.is_wanted = bool(was_over or twins or route.branch in branches or len(branches) < MOST_BRANCHES)
        powers = (power for old in self._known if (power := _power_between(old, route)))
        route.power = max(powers, default=route.power)
        self.note_need(route)
        # A twin that fits still serves the steps whose eager code takes less.
        kept = [old for old in self._known if old not in twins or (was_over and old.is_wanted)]
        self._known = sorted([*kept, route], key=lambda each: each.last_needed)[-MOST_ROUTES:]
        self.outcomes.clear()

    def _is_forgotten(self, route: Route) -> bool:
        is_unfit = not route.has_room and not route.may_refuse
        return self._steps - route.last_needed > (REMEMBERED_UNFIT if is_unfit else REMEMBERED)


def tightest(routes: list[Route], at: int) -> list[Route]:
    """Leaves out those that another of their branch undercuts at this call, whose sizes tell them apart."""
    if len(routes) < 2:
        return routes
    calls = {route: route.assignment.calls[at] for route in routes if route.assignment}

    def undercuts(other: Route, route: Route) -> bool:
        is_smaller = calls[other] != calls[route] and calls[other].is_within(calls[route])
        return other.branch == route.branch and is_smaller

    return [route for route in routes if not any(undercuts(other, route) for other in routes)]


def limit_of(budget: Budget, calls: Sequence[GraphCall], around: Surroundings, free: int) -> int:
    def usual() -> int:
        return step_peak([call.graph.compiled.unbudgeted(call.caps) for call in calls], around)

    return (
        budget.in_bytes(usual, lambda: step_peak([call.lowest().cost for call in calls], around), free) or 0
    )


def _power_between(one: Route, other: Route) -> float | None:
    """From two steps that ran the same eager code, and differ in one size."""
    changed = {(a, b) for a, b in zip(one.sizes, other.sizes, strict=True) if a != b and a and b}
    if len(changed) != 1 or len(one.footprint.forward) != len(other.footprint.forward):
        return None
    ((a, b),) = changed
    peaks = [max(each.footprint.forward.max(), each.footprint.backward.max(), 1) for each in (one, other)]
    return min(max(math.log(peaks[0] / peaks[1]) / math.log(a / b), 1.0), 2.0)


def _branch(calls: Sequence[GraphCall]) -> int:
    return hash(tuple(call.graph for call in calls))
