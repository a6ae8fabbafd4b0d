"""What earlier steps ran, as a forecast of the next: its calls, the sizes covered, and their plans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..budget import Budget, fits
from ..errors import BudgetError, budget_error
from ..graph import Code
from ..graph.ranges import RUNGS
from ..joint import rounded
from ..plan import NOTHING, Plan, format_bytes
from .assigning import GraphCall, fastest_within
from .footprint import Footprint
from .sharing import Surroundings, heights, step_peak

# A plan made for more than this many times a batch's rounded size recomputes too much for it.
LOOSEST = 1.5
# Below this a plan repeats only what is free, and no tighter one is worth compiling.
NEGLIGIBLE_SLOWDOWN = 1.01
MOST_ROUTES = 32  # Each step looks through them all.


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
        for code in dict.fromkeys(codes):
            share = f"runs {codes.count(code)} of the {len(codes)} graph calls in a step"
            note = f"{share} that peaks at {format_bytes(peak)}, eager code included"
            notes = (*code.plan.notes, *[note] * (peak != code.plan.peak))
            plans.append(replace(code.plan, budget=limit, notes=notes))
        return cls(calls, codes, around, peak, limit, plans)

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
    is_roomy: bool = True
    """Whether it is planned for somewhat larger inputs than were recorded."""
    assignment: Assignment | None = None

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
            return (
                known.get(size) or steady.get(size) or (size if growth == 1 else math.ceil(size * growth) + 1)
            )

        return [
            GraphCall(call.graph, tuple((s, cap(size)) for s, size in call.caps)) for call in self.recorded
        ]

    @property
    def around(self) -> Surroundings:
        """Eager tensors are taken to grow with the square of one size, as attention's masks do."""
        return self.footprint.surroundings(math.prod(self._ratios()) * max(self._ratios(), default=1.0))

    def covers(self, sizes: tuple[int, ...]) -> bool:
        if self.assignment and not self.assignment.fits:
            return sizes == self.sizes  # A smaller batch may yet fit.
        pairs = enumerate(zip(sizes, self.bounds, strict=True))
        return all(size <= bound if self._is_dynamic(at) else size == bound for at, (size, bound) in pairs)

    def looseness(self, sizes: tuple[int, ...]) -> float:
        pairs = set(zip(sizes, self.bounds, strict=True))
        return math.prod(max(bound / max(rounded(size, RUNGS), 1), 1) for size, bound in pairs)

    def solve(self, budget: Budget, free: int) -> None:
        """Sets `assignment`: the lowest plans if nothing fits."""
        calls, around = self.calls, self.around
        limit = limit_of(budget, calls, around, free)
        self.assignment = Assignment.of(calls, fastest_within(calls, around, limit), around, limit)
        if not self.assignment.fits and self.bounds != self.sizes:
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
        self._patience = self._waiting = 0

    def covering(self, sizes: tuple[int, ...]) -> Route | None:
        """The tightest route for these sizes."""
        self.varying |= {at for at, size in enumerate(sizes) if size != self._first_sizes[at]}
        found = (route for route in reversed(self._known) if route.covers(sizes) and not self._waiting)
        return min(found, key=lambda route: route.looseness(sizes), default=None)

    def add(self, route: Route) -> None:
        twins = [known for known in self._known if known.sizes == route.sizes]
        is_same = all(_frames(twin.recorded) == _frames(route.recorded) for twin in twins)
        self._waiting = max(self._waiting - 1, 0) if is_same else self._patience
        self._known = [*(known for known in self._known if known not in twins), route][-MOST_ROUTES:]

    def drop(self, route: Route, ran: Sequence[GraphCall]) -> None:
        """A step left its route. If it ran other code, and not just a new graph of it, trust comes slowly."""
        self._known.remove(route)
        if _frames(ran) != _frames(route.recorded):
            self._waiting = self._patience = 4 * self._patience + 4


def limit_of(budget: Budget, calls: Sequence[GraphCall], around: Surroundings, free: int) -> int:
    def usual() -> int:
        return step_peak([call.graph.compiled.unbudgeted(call.caps) for call in calls], around)

    return (
        budget.in_bytes(usual, lambda: step_peak([call.lowest().cost for call in calls], around), free) or 0
    )


def _frames(calls: Sequence[GraphCall]) -> list[object]:
    return [call.graph.kept.code for call in calls]
