"""Which version of a joint graph to run, and on which schedule."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import fx

from .._torch.symbols import Sizes
from ..lift import Lifted, Tags, Target, lift
from ..planner import Planner, Schedule


@dataclass(frozen=True)
class Choice:
    lifted: Lifted
    planner: Planner
    schedule: Schedule
    tiled: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Chooser:
    """Choices for one joint graph at one set of sizes. The same question gets the same answer."""

    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, tiling: bool
    ) -> None:
        self.joint, self.num_fwd_outputs, self.sizes, self.target = joint, num_fwd_outputs, sizes, target
        self.tiling = tiling
        self.lifted = lift(joint, num_fwd_outputs, sizes, target, Tags.HINTS)
        self.planner = Planner(self.lifted.problem)

    @cached_property
    def lowest(self) -> Choice:
        return Choice(self.lifted, self.planner, self.planner.lowest)

    def within(self, budget: int) -> Choice:
        """The fastest choice within the budget, or `lowest` if there is none."""
        return Choice(self.lifted, self.planner, self.planner.within(budget))
