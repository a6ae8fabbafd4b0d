"""The plans on offer for one joint graph at one set of sizes, when it shares a budget with others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from ..joint._torch.symbols import Sizes
from ..lift import Tags, lift
from ..planner import Kind
from .frontier import Choice, Chooser
from .holding import as_annotated, holding
from .planning import Request
from .ranges import Shapes, data_notes

# How many steps there are from the plan that holds least to the fastest, and from the lowest peak.
HELD_LEVELS = 8
PEAK_LEVELS = 4
SURVEY_EFFORT = 0.25
NEGLIGIBLE = 0.1
UNLIMITED = 2**56


@dataclass(frozen=True)
class Aim:
    """Limits on a graph's peak, and on what it holds between the passes. Zero asks for the least."""

    peak: int = UNLIMITED
    held: int = UNLIMITED
    tags: Tags = Tags.HINTS
    """Any other value asks for the graph as it is written."""


FASTEST, LOWEST, LEANEST = Aim(), Aim(peak=0), Aim(held=0)
AS_TAGGED, UNBUDGETED = Aim(tags=Tags.BINDING), Aim(tags=Tags.IGNORED)


class Menu:
    def __init__(
        self, joint: fx.GraphModule, num_fwd_outputs: int, caps: Mapping[Any, int], request: Request
    ) -> None:
        self.joint, self.num_fwd_outputs, self.request = joint, num_fwd_outputs, request
        shapes = Shapes.of_call(joint.graph)
        capped = [dim for dim in shapes.dims if dim.symbol in caps]
        ranges = {dim.symbol: (dim.lowest, min(caps[dim.symbol], dim.highest or UNLIMITED)) for dim in capped}
        self.sizes = Sizes(shapes.sizes().ranges | ranges, shapes.dims)
        self.notes = [
            *(f"the peak holds for size {symbol} up to {high}" for symbol, (_, high) in ranges.items()),
            *data_notes(self.sizes, shapes.dims),
        ]
        self._choices: dict[Aim, Choice] = {}

    def choose(self, aim: Aim) -> Choice:
        """It may miss the aim."""
        if aim not in self._choices:
            found = self._search(aim)
            self._choices[aim] = found if aim == UNBUDGETED else as_annotated(found)
        return self._choices[aim]

    def aims(self, is_last: bool) -> list[Aim]:
        """A spread of plans. What the last call holds is in no other call's way."""
        high, low = (self.choose(aim).schedule for aim in (FASTEST, LOWEST))
        aims = [FASTEST, LOWEST, *(Aim(peak=peak) for peak in _between(low.peak, high.peak, PEAK_LEVELS))]
        if is_last:
            return aims
        least = self.choose(LEANEST).schedule.held
        return [*aims, LEANEST, *(Aim(held=held) for held in _between(least, high.held, HELD_LEVELS))]

    @cached_property
    def _chooser(self) -> Chooser:
        return Chooser(self.joint, self.num_fwd_outputs, self.sizes, self.request.target, self.request.tiling)

    def _search(self, aim: Aim) -> Choice:
        if aim.tags is not Tags.HINTS:
            return Choice.as_written(
                lift(self.joint, self.num_fwd_outputs, self.sizes, self.request.target, aim.tags)
            )
        if aim == LOWEST:
            return self._chooser.lowest
        if aim == LEANEST:
            return _leanest(self.choose(LOWEST))
        choice = self._chooser.within(aim.peak) if aim.held == UNLIMITED else self.choose(Aim(aim.peak))
        if choice.schedule.held <= aim.held:
            return choice
        peak = min(aim.peak, choice.schedule.peak + _passing_through(choice))
        effort = SURVEY_EFFORT if aim.peak == UNLIMITED else 1.0
        return choice.on(holding(choice, peak, aim.held, effort).attempt(peak))


def _leanest(lowest: Choice) -> Choice:
    """Holds next to nothing but its outputs. Running the forward again beside them may raise the peak."""
    outputs = sum(buffer.size for buffer in lowest.lifted.problem.buffers if buffer.kind is Kind.OUTPUT)
    best = lowest
    for extra in (0, _passing_through(lowest)):
        if best.schedule.held > outputs * (1 + NEGLIGIBLE):
            peak = lowest.schedule.peak + extra
            found = lowest.on(holding(lowest, peak, outputs, 2 * SURVEY_EFFORT).within(peak))
            if found.schedule.held < best.schedule.held * (1 - NEGLIGIBLE):
                best = found
    return best


def _passing_through(choice: Choice) -> int:
    """The bytes of the outputs and their gradients."""
    problem = choice.lifted.problem
    boundary = problem.ops[problem.boundary]
    return problem.size_of(boundary.reads) + problem.size_of(boundary.writes)


def _between(low: int, high: int, levels: int) -> list[int]:
    return [low + (high - low) * level // levels for level in range(1, levels) if high > low]
