"""What earlier steps ran, as a forecast of the next: its calls, the sizes covered, and their plans.

Several routes may cover a step, as when a branch is seldom taken. The step then keeps to plans that suit them
all until their calls differ. A route is forgotten when no step has needed it for a long time.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ..budget import Budget, fits
from ..errors import BudgetError, budget_error
from ..graph import Code
from ..graph.ranges import RUNGS
from ..joint import rounded
from ..plan import NOTHING, Plan, format_bytes
from .assigning import GraphCall, fastest_within, middling_costs
from .footprint import Footprint
from .sharing import Surroundings, heights, step_peak

# A plan made for more than this many times a batch's rounded size recomputes too much for it.
LOOSEST = 1.5
# Below this a plan repeats only what is free, and no tighter one is worth compiling.
NEGLIGIBLE_SLOWDOWN = 1.01
MOST_ROUTES = 32  # Each step looks through them all.
MOST_BRANCHES = 4
"""Beyond these, a route is planned only once it has recurred or passed the budget. Planning compiles."""
REMEMBERED, REMEMBERED_UNFIT = 1000, 8
"""Steps. A route that cannot fit keeps the calls that it shares on their lowest plans, so it goes sooner."""
HEADROOM = 1.25
"""For memory that has changed in a way that the inputs' sizes did not foretell, as when routing shifts."""


@dataclass(frozen=True)
class Assignment:
    """A code for each call of a step."""

    calls: list[GraphCall]
    codes: list[Code]
    around: Surroundings
    peak: int
    limit: int | None
    plans: list[Plan]
    """One for each code, as `record_plans` shows it."""

    @classmethod
    def of(
        cls, calls: list[GraphCall], codes: list[Code], around: Surroundings, limit: int | None
    ) -> Assignment:
        peak = step_peak([code.cost for code in codes], around)
        plans = []
        for code, count in Counter(codes).items():
            share = f"runs {count} of the {len(codes)} graph calls in a step"
            note = f"{share} that peaks at {format_bytes(peak)}, eager code included"
            notes = (*code.plan.notes, *[note] * (peak != code.plan.peak))
            plans.append(replace(code.plan, budget=limit, notes=notes))
        return cls(calls, codes, around, peak, limit, plans)

    def within(self, limit: int | None) -> Assignment:
        return replace(self, limit=limit, plans=[replace(plan, budget=limit) for plan in self.plans])

    def surrounds(self, other: Assignment) -> bool:
        """Whether it allows for as much eager memory."""
        ours, theirs = (each.around for each in (self, other))
        pairs = (
            *zip(theirs.during, ours.during, strict=False),
            *zip(theirs.between, ours.between, strict=False),
        )
        return all(fits(taken, allowed) for taken, allowed in pairs)

    @property
    def fits(self) -> bool:
        return fits(self.peak, self.limit)

    @property
    def is_current(self) -> bool:
        """False once an output that it spares has been differentiated."""
        return all(call.graph.is_current(code) for call, code in zip(self.calls, self.codes, strict=True))

    def refusal(self, limit: int) -> BudgetError:
        """Names the tensors of the call at the peak, and what was held around it."""
        place = heights([code.cost for code in self.codes], self.around).index(self.peak)
        earlier = self.codes[: place // 2]
        own = self.codes[place // 2].plan if place % 2 else NOTHING
        held = sum(code.cost.held for code in earlier)
        note = (
            f"at that peak, {len(earlier)} earlier graph calls hold {format_bytes(held)}, and eager code, "
            f"gradients and returned tensors {format_bytes(self.peak - held - own.peak)}"
        )
        notes = (*own.notes, *[note] * (own.peak != self.peak))
        return budget_error(replace(own, peak=self.peak, budget=limit, notes=notes))

    @property
    def recomputes(self) -> bool:
        return any(plan.slowdown > NEGLIGIBLE_SLOWDOWN for plan in self.plans)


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
        """Eager tensors are taken to grow with the square of one size, as attention's masks do."""
        growth = math.prod(self._ratios()) * max(self._ratios(), default=1.0)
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
        self.outcomes: dict[Hashable, tuple[Assignment, Route | None]] = {}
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
        return [r for r in found if all(looseness[r] <= looseness[o] for o in found if o.branch == r.branch)]

    def knows(self, calls: Sequence[GraphCall]) -> bool:
        """Whether an earlier step ran these graphs."""
        return _branch(calls) in (route.branch for route in self._known)

    def note_need(self, route: Route) -> None:
        route.last_needed = self._steps

    def add(self, route: Route, was_over: bool) -> None:
        twins = [old for old in self._known if (old.sizes, old.recorded) == (route.sizes, route.recorded)]
        branches = {old.branch for old in self.covering(route.sizes)}
        route.is_wanted = bool(was_over or twins or route.branch in branches or len(branches) < MOST_BRANCHES)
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


def _branch(calls: Sequence[GraphCall]) -> int:
    return hash(tuple(call.graph for call in calls))
