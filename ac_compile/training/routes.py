"""What earlier steps ran, as a forecast of the next: its calls, the sizes covered, and their plans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..budget import Budget
from ..errors import BudgetError
from ..graph.describe import budget_error
from ..graph.menu import UNBUDGETED
from ..plan import Plan, format_bytes
from .assigning import Call, fastest_within
from .footprint import Footprint
from .graphs import Variant
from .inputs import round_up
from .sharing import Surroundings, heights, step_peak

# A plan made for more than this many times a batch's rounded size recomputes too much for it.
LOOSEST = 1.5
NEGLIGIBLE_SLOWDOWN = 1.01
MOST_ROUTES = 32


@dataclass(frozen=True)
class Allocation:
    """A variant for each call of a step."""

    calls: list[Call]
    variants: list[Variant]
    around: Surroundings
    peak: int
    limit: int | None
    plans: list[Plan]
    """One for each variant, as `record_plans` shows it."""

    @classmethod
    def of(
        cls, calls: list[Call], variants: list[Variant], around: Surroundings, limit: int | None
    ) -> Allocation:
        peak = step_peak([variant.cost for variant in variants], around)
        plans = []
        for variant in dict.fromkeys(variants):
            share = f"runs {variants.count(variant)} of the {len(variants)} graph calls in a step"
            note = f"{share} that peaks at {format_bytes(peak)}, eager code included"
            notes = (*variant.plan.notes, *[note] * (peak != variant.plan.peak))
            plans.append(replace(variant.plan, budget=limit, notes=notes))
        return cls(calls, variants, around, peak, limit, plans)

    @property
    def fits(self) -> bool:
        return self.limit is None or self.peak <= self.limit

    @property
    def is_current(self) -> bool:
        """False once an output that it spares has been differentiated."""
        return all(
            call.graph.is_current(variant) for call, variant in zip(self.calls, self.variants, strict=True)
        )

    def refusal(self, limit: int) -> BudgetError:
        """Names the tensors of the call at the peak, and what was held around it."""
        place = heights([variant.cost for variant in self.variants], self.around).index(self.peak)
        earlier = self.variants[: place // 2]
        own = self.variants[place // 2].plan if place % 2 else Plan(0, None, 0.0, 1.0, (), (), ())
        held = sum(variant.cost.held for variant in earlier)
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
    recorded: list[Call]
    footprint: Footprint
    varying: frozenset[int]
    """The places in `sizes` that have been seen to change."""
    is_roomy: bool = True
    """Whether it is planned for somewhat larger inputs than were recorded."""
    allocation: Allocation | None = None

    @property
    def bounds(self) -> tuple[int, ...]:
        return tuple(round_up(size) if self._grows(at) else size for at, size in enumerate(self.sizes))

    @property
    def calls(self) -> list[Call]:
        """A size that is not one of the inputs' may grow with all of them at once."""
        known = {self.sizes[at]: self.bounds[at] for at in self.varying}
        steady = {size: size for size in self.sizes}
        growth = math.prod(self._ratios())

        def cap(size: int) -> int:
            return (
                known.get(size) or steady.get(size) or (size if growth == 1 else math.ceil(size * growth) + 1)
            )

        return [Call(call.graph, tuple((s, cap(size)) for s, size in call.caps)) for call in self.recorded]

    @property
    def around(self) -> Surroundings:
        """Eager tensors are taken to grow with the square of one size, as attention's masks do."""
        return self.footprint.surroundings(math.prod(self._ratios()) * max(self._ratios(), default=1.0))

    def covers(self, sizes: tuple[int, ...]) -> bool:
        if self.allocation and not self.allocation.fits:
            return sizes == self.sizes  # A smaller batch may yet fit.
        pairs = enumerate(zip(sizes, self.bounds, strict=True))
        return all(size <= bound if self._is_dynamic(at) else size == bound for at, (size, bound) in pairs)

    def looseness(self, sizes: tuple[int, ...]) -> float:
        pairs = set(zip(sizes, self.bounds, strict=True))
        return math.prod(max(bound / max(round_up(size), 1), 1) for size, bound in pairs)

    def solve(self, budget: Budget, aim: int | None) -> None:
        """Sets `allocation`: the lowest plans if nothing fits. `aim` stands in for "auto"."""
        variants, limit = self._within(budget, aim)
        if variants is None and self.bounds != self.sizes:
            self.is_roomy = False
            variants, limit = self._within(budget, aim)
        variants = variants or [call.graph.lowest(call.caps) for call in self.calls]
        self.allocation = Allocation.of(self.calls, variants, self.around, limit)

    def _within(self, budget: Budget, aim: int | None) -> tuple[list[Variant] | None, int]:
        calls, around = self.calls, self.around
        if budget.lowest:
            variants = [call.graph.lowest(call.caps) for call in calls]
            return variants, step_peak([variant.cost for variant in variants], around)
        limit = aim or limit_of(budget, calls, around)
        return fastest_within(calls, around, limit), limit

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

    def drop(self, route: Route, ran: Sequence[Call]) -> None:
        """A step left its route. If it ran other code, and not just a new graph of it, trust comes slowly."""
        self._known.remove(route)
        if _frames(ran) != _frames(route.recorded):
            self._waiting = self._patience = 4 * self._patience + 4


def limit_of(budget: Budget, calls: Sequence[Call], around: Surroundings) -> int:
    """For a budget in bytes or a share."""
    if budget.share is None:
        return budget.nbytes or 0
    usual = {call: call.graph.estimate(call.caps, UNBUDGETED)[0] for call in dict.fromkeys(calls)}
    return int(step_peak([usual[call] for call in calls], around) * budget.share)


def _frames(calls: Sequence[Call]) -> list[object]:
    return [call.graph.source.code for call in calls]
