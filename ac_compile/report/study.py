"""Everything that a report says about one step, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..budget import Budget, fits
from ..cost.hardware import Hardware
from ..graph import Reach
from ..offload import host_for
from ..plan import Plan
from ..segments import sections
from ..segments.forecast import gradients_after
from ..step import StepPlan
from . import remedies, rivals
from .capture import Captured, Example, Progress, capture
from .growth import Growth
from .holdings import Held, Parallel
from .remedies import Remedies
from .rivals import Rival
from .skyline import Skyline, Traffic, skyline, traffic
from .stages import OneGraph, Stages, cost_of
from .tensors import Row, describe

LEAST_SHARED_FOR_MIN = 1000
"""Of Dynamo's nodes, or about sixteen Llama layers."""
MOST_SECONDS = 10**6
"""Of one graph, by the estimate. The planner counts picoseconds in 64 bits."""


@dataclass(frozen=True)
class Question:
    budget: Budget
    hardware: Hardware
    parallel: Parallel
    state_bytes: Callable[[int], int] | None = None
    """The optimizer's for an element of so many bytes. With it, the device's room limits the budget."""
    batch: int | None = None
    seq: int | None = None
    """The step's two sizes, if the largest ones are wanted."""
    positions: int | None = None
    """The most tokens that the model takes."""
    loss_only: bool = False
    offload: int = 0
    """The host memory that may be used."""

    @property
    def fills_device(self) -> bool:
        return self.state_bytes is not None and self.hardware.memory is not None


class Point(NamedTuple):
    """A plan on the curve: `peak` is the budget that it needs."""

    peak: int
    slowdown: float


@dataclass(frozen=True)
class Study:
    question: Question
    held: Held
    asked: int | None
    """The budget as given, in bytes. The plan's may be lower, for lack of room."""
    room: int | None
    """What the device has left for the step."""
    plan: Plan
    rows: tuple[Row, ...]
    curve: tuple[Point, ...]
    """From the fastest plan down to the floor."""
    before: Skyline
    after: Skyline
    rivals: tuple[Rival, ...]
    gradients: int
    """All that the step leaves."""
    gradients_at_peak: int
    gathered: int
    """At the peak, FSDP's whole layers and its buffers."""
    largest_batch: int | None
    longest_in_memory: int | None
    is_one_graph: bool
    traffic: Traffic
    remedies: Remedies
    """If it does not fit."""

    @property
    def hardware(self) -> Hardware:
        return self.question.hardware

    @property
    def longest_seq(self) -> int | None:
        longest = self.longest_in_memory
        return longest and min(longest, self.question.positions or longest)

    @property
    def fits(self) -> bool:
        return all(fits(self.plan.peak, limit) for limit in (self.plan.budget, self.room))

    @property
    def floor(self) -> int:
        return self.curve[-1].peak

    @property
    def total(self) -> int:
        return self.held.total + self.plan.peak

    @property
    def activations(self) -> int:
        return self.plan.peak - self.gradients_at_peak - self.gathered


def study(step: Example, question: Question, progress: Progress = lambda _: None) -> Study:
    def plan(captured: Captured) -> Study:
        try:
            return _Planning(captured, question).run(progress)
        except OverflowError:
            raise ValueError(
                f"This step is too large to plan: it would run for over {MOST_SECONDS // 86400} days on "
                f"{hardware.name}. Use a smaller batch, a shorter sequence or a faster device."
            ) from None

    hardware, cpu = question.hardware, torch.device("cpu")
    try:
        has_budget = bool(question.budget) or question.fills_device
        return capture(step, hardware, has_budget, _least_shared(question), plan, progress)
    except ValueError:
        if hardware.is_present or hardware.traced_on == cpu or step.device() != cpu:
            raise
    # Some of its tensors could not be moved to the GPU that stood in, as when a function closes over them.
    return study(step, replace(question, hardware=replace(hardware, traced_on=cpu)), progress)


def _least_shared(question: Question) -> int:
    """The whole graph goes lower than sections, so for "min" it is planned as long as that is quick."""
    parallel = question.parallel
    is_cut_anyway = question.offload or parallel.shards > 1 or parallel.optimizer_in_backward
    return LEAST_SHARED_FOR_MIN if question.budget.lowest and not is_cut_anyway else sections.LEAST_SHARED


class _Planning:
    def __init__(self, captured: Captured, question: Question) -> None:
        self.captured, self.question, self.hardware = captured, question, question.hardware
        parallel, weights = question.parallel, self._here(captured.weights)
        self.held = parallel.held(weights, self._here(captured.inputs), question.state_bytes)
        memory = self.hardware.memory
        self.room = None if memory is None else memory - self.hardware.reserve - self.held.total
        sharding, host = (
            parallel.sharding(weights, captured.blocks),
            host_for(question.offload, self.hardware.profile),
        )
        self.cut = Stages(stages, parallel, sharding, host) if (stages := captured.cut()) else None
        whole = None if self._prefers_sections() else captured.whole()
        chosen = OneGraph(whole, parallel, sharding) if whole else self.cut
        assert chosen is not None
        self.stages = chosen

    def _prefers_sections(self) -> bool:
        """FSDP's hooks end a graph at each block. Only sections offload, or drop their gradients early."""
        question = self.question
        if self.cut is None:
            return False
        if question.parallel.shards > 1 or question.parallel.optimizer_in_backward:
            return True
        limit = self._within_room(question.budget.nbytes)
        return bool(question.offload) and not question.budget.lowest and fits(self.cut.floor.peak, limit)

    def run(self, progress: Progress) -> Study:
        progress("planning")
        stages, wish = self.stages, self.question.budget
        if any(
            sum(op.seconds for op in p.frontier.contest.lifted.problem.ops) > MOST_SECONDS
            for p in stages.parts
        ):
            raise OverflowError
        asked = wish.in_bytes(self._usual_peak, lambda: stages.lowest.peak)
        budget = self._within_room(asked)
        planned = stages.lowest if wish.lowest else stages.within(budget)
        plan, rows = describe(stages, planned, has_budget=budget is not None)
        progress("looking for the floor, and drawing the curve")
        curve = tuple(
            Point(cost.peak, cost.seconds / stages.fastest_seconds) for cost in stages.curve(planned)
        )
        progress("pricing the rivals, and looking for the largest sizes")
        return Study(
            self.question,
            self.held,
            asked,
            self.room,
            replace(plan, budget=budget, notes=(*self.captured.notes, *plan.notes)),
            rows,
            curve,
            skyline(stages, stages.usual),
            skyline(stages, planned),
            self._rivals(planned, None if wish.lowest else budget),
            self._gradients(),
            *self._at_peak(planned, rows),
            *self._largest(),
            isinstance(stages, OneGraph),
            traffic(stages, planned),
            Remedies()
            if fits(planned.peak, budget) and fits(planned.peak, self.room)
            else self._remedies(asked),
        )

    def _remedies(self, asked: int | None) -> Remedies:
        question, weights = self.question, self._here(self.captured.weights)

        def limit_on(parallel: Parallel) -> int:
            held = parallel.held(weights, self._here(self.captured.inputs), question.state_bytes)
            room = None if self.room is None else self.room + self.held.total - held.total
            return min(each for each in (room, asked) if each is not None)

        def spread(parallel: Parallel) -> Stages:
            assert self.cut is not None
            return Stages(
                self.cut.stages, parallel, parallel.sharding(weights, self.captured.blocks), self.cut.host
            )

        floor = self.stages.floor.peak
        card = (
            remedies.card_for(self.held.total + floor)
            if fits(floor, asked) and self.room is not None
            else None
        )
        if self.cut is None:
            return Remedies(card=card)
        offload = remedies.offload_for(self.cut, limit_on(question.parallel), self.hardware.profile)
        return Remedies(offload, remedies.gpus_for(question.parallel, spread, limit_on), card)

    def _gradients(self) -> int:
        parallel = self.question.parallel
        return (
            0
            if parallel.optimizer_in_backward
            else parallel.bytes_of(self._here(self.captured.differentiated))
        )

    def _usual_peak(self) -> int:
        """Inductor writes code only for a device that is here."""
        if self.hardware.is_present and isinstance(self.stages, OneGraph):
            return self.stages.parts[0].graph.unbudgeted(Reach.CALL).peak + self.stages.sharding.throughout
        return self.stages.usual.peak

    def _within_room(self, asked: int | None) -> int | None:
        if self.room is None or not self.question.fills_device:
            return asked
        return max(self.room if asked is None else min(asked, self.room), 0)

    def _rivals(self, planned: StepPlan, budget: int | None) -> tuple[Rival, ...]:
        others = rivals.checkpointing(self.cut, self.hardware.profile) if self.cut else {}
        costs = {rivals.PLAIN: cost_of(self.stages.usual), **others, rivals.OURS: cost_of(planned)}
        return tuple(
            Rival(
                name,
                cost.peak,
                cost.seconds / self.stages.fastest_seconds,
                fits(cost.peak, budget) and fits(cost.peak, self.room),
            )
            for name, cost in costs.items()
        )

    def _at_peak(self, planned: StepPlan, rows: Iterable[Row]) -> tuple[int, int]:
        """The gradients, and what is gathered."""
        links, sharding = self.stages.links_at(1), self.stages.sharding
        at_the_end, *others = planned.heights
        if at_the_end > max(others):
            return gradients_after(links)[-1], sharding.throughout + sharding.at_ends
        later = slice(planned.peak_place + 1, None)
        pairs = zip(self.stages.stages[later], links[later], strict=True)
        shards = sum(link.left for stage, link in pairs if stage.block) * (self.question.parallel.shards > 1)
        return shards + sum(row.peak_bytes for row in rows if row.fate == "gradient"), sharding.throughout

    def _largest(self) -> tuple[int | None, int | None]:
        batch, seq, budget = self.question.batch, self.question.seq, self.question.budget.nbytes
        if batch is None or (budget is None and self.room is None):
            return None, None
        if self.room is None or (budget is not None and budget < self.room):
            growth = Growth(self.stages, budget or 0, 0)
        else:
            growth = Growth(self.stages, self.room + self.held.inputs, self.held.inputs)
        return growth.largest(batch, batch, False), seq and growth.largest(seq, batch, True)

    def _here(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in tensors if tensor.device.type == self.hardware.traced_on.type]
