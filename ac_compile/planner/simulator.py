"""The Python side of the compiled inner loop in native/: simulating and annealing schedules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import _native
from .parts import counted_twice, split_evenly
from .problem import Problem, Schedule

TICKS_PER_SECOND = 1e12  # Times are integers inside, so that sums do not depend on their order.
EVEN_ROUNDS = 3
"""Searches of the even split for one budget. Each is a full one, and corrects only the last one's error."""


@dataclass(frozen=True)
class Timeline:
    """A schedule with the memory at each of its runs."""

    schedule: Schedule
    heights: np.ndarray
    lives: np.ndarray
    """A row for each result: its buffer, the run that writes it and the run that frees it."""
    boundary: int
    """The run that ends the forward."""

    def at_peak(self) -> list[int]:
        buffers, births, deaths = self.lives.T
        position = self.heights.argmax()
        return buffers[(births <= position) & (position <= deaths)].tolist()

    def held_across(self, position: int) -> list[int]:
        """Buffers written before a run and still needed after it."""
        buffers, births, deaths = self.lives.T
        return buffers[(births < position) & (position < deaths)].tolist()


class Simulator:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._even = Simulator(split_evenly(problem)) if problem.has_parts else None
        self.sizes = np.array([b.size for b in (self._even or self).problem.buffers], dtype=np.int64)
        self._packed = _pack(problem)

    def simulate(self, order: Sequence[int]) -> Timeline:
        flat = np.frombuffer(_native.simulate(self._packed, _bytes(order)), dtype=np.int64)
        heights, lives = flat[1 : 1 + len(order)], flat[1 + len(order) :].reshape(-1, 3)
        if self._even:
            heights = heights - counted_twice(self.problem, lives, len(order))
        boundary = order.index(self.problem.boundary)
        held = self.problem.size_of(lives[(lives[:, 1] < boundary) & (boundary < lives[:, 2]), 0].tolist())
        schedule = Schedule(tuple(order), int(heights.max()), held, int(flat[0]) / TICKS_PER_SECOND)
        return Timeline(schedule, heights, lives, boundary)

    def anneal(
        self, start: Schedule, budget: int, moves: int, *, seed: int = 0, descend: bool = False
    ) -> Schedule:
        """The fastest schedule found within the budget, else the lowest. Never worse than `start`."""
        if self._even:
            return self._anneal_evenly(self._even, start, budget, moves, seed, descend)
        # Compile time grows with the schedule's length, so the repeats are bounded.
        most_runs = max(3 * len(self.problem.ops) + 600, len(start.order))
        goal = _bytes([min(budget, 2**56), moves, seed, most_runs, descend])
        found = _native.anneal(self._packed, _bytes(start.order), goal)
        return self.simulate(np.frombuffer(found, dtype=np.int64).tolist()).schedule

    def _anneal_evenly(
        self, even: Simulator, start: Schedule, budget: int, moves: int, seed: int, descend: bool
    ) -> Schedule:
        """Each round aims lower by as much as the even split understated the last one's peak."""
        found = [start]
        for _ in range(1 if descend else EVEN_ROUNDS):
            last = even.simulate(found[-1].order).schedule
            aim = budget - (found[-1].peak - last.peak)
            better = even.anneal(last, aim, moves, seed=seed, descend=descend)
            found.append(self.simulate(better.order).schedule)
            if found[-1].peak <= budget:
                break
        return min(found, key=lambda schedule: (max(schedule.peak, budget), schedule.seconds))


def _bytes(integers: Sequence[int]) -> bytes:
    return np.array(integers, dtype=np.int64).tobytes()


def _pack(problem: Problem) -> bytes:
    """The layout that native/problem.h reads."""
    flat = [len(problem.ops), len(problem.buffers), problem.boundary]
    for buffer in problem.buffers:
        flat += (
            buffer.size,
            int(buffer.traffic * TICKS_PER_SECOND),
            buffer.kind,
            buffer.savable,
            buffer.foldable,
        )
    for op, twin in zip(problem.ops, _twins(problem), strict=True):
        flat += round(op.seconds * TICKS_PER_SECOND), op.scratch, op.once, op.required, op.loop, twin
        for ids in (op.reads, op.writes, op.after, op.overwrites):
            flat += len(ids), *ids
    return _bytes(flat)


def _twins(problem: Problem) -> list[int]:
    """For each op, the next one that looks the same and is fed alike (round to the first), or -1."""
    looks = [(op.seconds, problem.size_of(op.writes)) for op in problem.ops]
    families: dict[tuple, list[int]] = {}
    for index, op in enumerate(problem.ops):
        feeders = tuple(looks[problem.producers[buffer]] for buffer in op.reads)
        families.setdefault((looks[index], feeders), []).append(index)
    twins = [-1] * len(problem.ops)
    for family in families.values():
        if len(family) > 1:
            for index, twin in zip(family, family[1:] + family[:1], strict=True):
                twins[index] = twin
    return twins
