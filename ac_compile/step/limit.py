"""A budget as one step meets it: the bytes to plan for, and whether a plan is within them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..budget import Budget, fits
from . import solver
from .outline import Host, Outline
from .plan import StepPlan

AMPLE = 8
"""With a budget of this many times a part's peak, that part hardly decides whether a step fits."""
TOLERATED = 1.025
"""How far a plan may eat into "auto"'s margin."""
WORTH_OFFLOADING = 0.95
WORTH_GROWING = 1.2
""""auto" plans again when it could use this much more."""


@dataclass(frozen=True)
class Limit:
    """`ceiling`, `safe` and `aim` are for "auto", whose figures change from step to step."""

    budget: Budget
    ceiling: int = 0
    """The most that the lowest plans may take."""
    safe: int = 0
    """What is safe to spend, in this step and in later ones."""
    aim: Callable[[], int] = lambda: 0
    """What is planned for."""
    host: Host = Host()  # noqa: RUF009

    def with_host(self, outline: Outline) -> Outline:
        return replace(outline, host=self.host)

    def is_gained_by(self, offloaded: StepPlan, floor: int) -> bool:
        """Whether more host memory would take a real part off the lowest peak."""
        return not fits(offloaded.host, self.host.nbytes) and offloaded.peak < WORTH_OFFLOADING * floor

    def has_lost_host_memory(self, plan: StepPlan) -> bool:
        return not fits(plan.host, self.host.nbytes)

    @property
    def known(self) -> int | None:
        """Before there is an outline, which a share and "min" need."""
        return self.safe if self.budget.auto else self.budget.nbytes

    def to_plan_for(self, outline: Outline) -> int:
        return self.aim() if self.budget.auto else self._of(outline)

    def applied_to(self, plan: StepPlan) -> StepPlan:
        """For one that was not made for a limit."""
        if self.budget.lowest:
            return replace(plan, limit=plan.peak)
        return replace(plan, limit=self.ceiling if self.budget.auto else self._of(plan.outline))

    def to_judge(self, plan: StepPlan) -> int:
        return self.ceiling if self.budget.auto else plan.limit or 0

    def admits(self, plan: StepPlan, allowance: float = 1.0) -> bool:
        allowance *= TOLERATED if self.budget.auto else 1.0
        return self.budget.lowest or fits(plan.peak, int(self.to_judge(plan) * allowance))

    def has_room_on_top(self, plan: StepPlan, nbytes: int) -> bool:
        return fits(plan.peak + nbytes, self.to_judge(plan))

    def is_ample_for(self, nbytes: int, times: int = AMPLE) -> bool:
        return fits(times * nbytes, self.known or 0)

    def is_below(self, nbytes: int) -> bool:
        return not fits(nbytes, self.known)

    def has_moved_from(self, plan: StepPlan, is_slowed: bool) -> bool:
        """Whether so much more or less is free that another plan is due."""
        if not self.budget.auto or plan.limit is None:
            return False
        if not fits(plan.peak, int(self.safe * TOLERATED)):
            return plan.fits  # Otherwise it is the lowest already.
        return is_slowed and self.safe > max(plan.limit, plan.peak) * WORTH_GROWING

    def _of(self, outline: Outline) -> int:
        found = self.budget.in_bytes(lambda: solver.usual(outline).peak, lambda: solver.lowest(outline).peak)
        return found or 0
