"""Blocks that Dynamo cuts in pieces: whether a step runs them so, or untraced and repeated whole.

Each piece holds its inputs until its backward, which over many blocks is more than checkpointing holds. But
pieces are fused and tiled, and only a call shows what they hold. So a step starts with them, and leaves the
rest of a row untraced once it sees that they will not fit. Blocks that the user checkpoints start untraced,
as they do under torch.compile. If the step is over its budget all the same, later ones may go the other way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..budget import Budget, fits
from ..graph import Cost
from .assigning import GraphCall
from .sharing import Surroundings, step_peak

NOTABLE = 1.125
"""Times what a block hands on. One that holds less, such as a generator's state, is as good as whole."""


@dataclass(frozen=True)
class TracedBlock:
    """One call of a block, on its lowest plans."""

    number: int
    row: range
    calls: Sequence[GraphCall]
    costs: Sequence[Cost]
    eager: int
    """The bytes that code between its graphs holds."""
    handed_on: int

    @property
    def held(self) -> int:
        return self.eager + sum(cost.held for cost in self.costs)

    @property
    def peak(self) -> int:
        return self._peak(self.costs)

    def untraced_peak(self) -> int:
        """At least. It is dear to find."""
        return self._peak([call.graph.compiled.unbudgeted(call.caps) for call in self.calls])

    def _peak(self, costs: Sequence[Cost]) -> int:
        return self.eager + step_peak(costs, Surroundings.level(len(costs)))


class Breaks:
    """One step's choice. A block is known by its number."""

    def __init__(self, budget: Budget, free: int, untraced: frozenset[int], may_switch: bool) -> None:
        self._budget, self._free = budget, free
        self.untraced, self.may_switch = untraced, may_switch
        self._traced: list[TracedBlock] = []
        self.checkpointed: list[int] = []
        """The bytes that each block saves which is untraced only because the user checkpoints it."""

    def note(self, block: TracedBlock, held_so_far: int) -> None:
        """Takes the rest of its row to be like it."""
        if block.held <= NOTABLE * block.handed_on:
            return
        self._traced.append(block)
        if not (later := range(block.number + 1, block.row.stop)):
            return
        in_pieces = held_so_far + (len(later) - 1) * block.held + block.peak
        limit = self._budget.in_bytes(
            lambda: held_so_far + len(later) * block.untraced_peak(), lambda: 0, self._free
        )
        inputs = held_so_far + (len(later) - 1) * block.handed_on
        if not fits(in_pieces, limit) and inputs + block.untraced_peak() < in_pieces:
            self.untraced = self.untraced.union(later)

    def other_way(self, excess: int) -> frozenset[int] | None:
        """The blocks to leave untraced, if another choice might save this many bytes."""
        if not self.may_switch:
            return None
        if self.checkpointed:
            return frozenset() if max(self.checkpointed) >= excess else None
        saving = sum(block.held - block.handed_on for block in self._traced)
        if saving >= excess and not self.untraced:
            saving -= max(block.untraced_peak() - block.peak for block in self._traced)
        return self.untraced.union(*(block.row for block in self._traced)) if saving >= excess else None
