"""How much a step can grow and still fit, estimated from its graphs at one size.

Tracing again would take as long as the whole report, so the planner's problems are scaled instead:
in proportion, but for what comes from weights alone or is their gradient, and for attention's squares.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import fx

from ..budget import fits
from ..graph import Pick
from ..inductor.fusion import is_elementwise
from ..joint import ops
from ..lift import Lifted
from ..planner import Kind, Problem
from ..planner.simulator import Simulator
from ..rounding import rounded
from ..step import Option, StepPlan, solver
from .stages import Part, Stages

# Each search is at a size a quarter larger than the best so far. They are brief, as this is an estimate.
SEARCHES, MOVES = 3, 150_000
MOST = 2**40
ROUGHLY = 64
"""Lengths in each doubling. A figure to the token would promise more than is known."""
# These add a sum over the batch to their first argument.
_ACCUMULATING = ("addmm", "index_put", "index_add", "scatter_add")


class _Growing:
    """In one order of ops, the memory at each is a parabola in the size."""

    def __init__(self, pick: Pick, powers: Sequence[int], built: Option) -> None:
        self._problem, self._powers = pick.lifted.problem, powers
        self._overshoot, self._past_forward = max(built.peak - pick.schedule.peak, 0), built.past_forward
        self._simulators = [Simulator(_scaled(self._problem, powers, scale)) for scale in range(3)]
        self._follow(pick.schedule.order)

    def at(self, scale: float) -> Option:
        *heights, held = self._terms @ np.array([1, scale, scale**2])
        peak = round(max(heights) + scale * self._overshoot)
        return Option(peak, round(held), 0.0, round(scale * self._past_forward))

    def search_at(self, scale: float) -> None:
        """The lowest schedule for one size holds on to what is small there, and large at another."""
        simulator = Simulator(_scaled(self._problem, self._powers, scale))
        self._follow(simulator.anneal(simulator.simulate(self._order).schedule, 0, MOVES, descend=True).order)

    def _follow(self, order: Sequence[int]) -> None:
        timelines = (simulator.simulate(order) for simulator in self._simulators)
        none, once, twice = (np.append(each.heights, each.schedule.held) for each in timelines)
        square = (twice - 2 * once + none) / 2
        self._order, self._terms = order, np.stack([none, once - none - square, square], axis=1)


class Growth:
    """Of the batch, and of a sequence of `seq` tokens. `inputs` grow too, and come out of `limit`."""

    def __init__(self, stages: Stages, limit: int, inputs: int) -> None:
        self._stages, self._limit, self._inputs = stages, limit, inputs
        leanest = stages.leanest
        self._picks = stages.picks(leanest)
        self._built = dict(zip(self._picks, leanest.options, strict=True))
        self._parts = {
            pick: s.part for s, pick in zip(stages.stages, self._picks, strict=True) if pick and s.part
        }
        self._searched: dict[tuple[Pick, tuple[int, ...]], _Growing] = {}

    def largest(self, size: int, batch: int, is_sequence: bool) -> int:
        """0 if none fits."""
        growing, is_new = {}, False
        for pick, part in self._parts.items():
            key = pick, _powers(pick.lifted, part, batch, size if is_sequence else None)
            if is_new := key not in self._searched:
                self._searched[key] = _Growing(*key, self._built[pick])
            growing[pick] = self._searched[key]
        largest, last = self._reach(growing, size), growing[next(reversed(growing))]
        for _ in range(SEARCHES * is_new):
            last.search_at((largest + 1 + largest // 4) / size)
            if (further := self._reach(growing, size)) <= largest:
                break
            largest = further
        if is_sequence:
            largest = rounded(largest, ROUGHLY, up=False)
        # At the size that was traced, the real plan knows better.
        is_within = fits(self._stages.floor.peak + self._inputs, self._limit)
        return max(largest, size) if is_within else min(largest, size - 1)

    def _reach(self, growing: dict[Pick, _Growing], size: int) -> int:
        def is_over(wanted: int) -> bool:
            scale = wanted / size
            own = {pick: each.at(scale) for pick, each in growing.items()}
            costs = [
                own[pick]
                if pick
                else Option(round(stage.plainly.peak * scale), round(stage.plainly.held * scale))
                for stage, pick in zip(self._stages.stages, self._picks, strict=True)
            ]
            lowest = solver.with_least_peak(StepPlan(self._stages.outline_at(scale), tuple(costs)))
            return not fits(lowest.peak + round(self._inputs * scale), self._limit)

        most = size
        while most < MOST and not is_over(most):
            most *= 2
        return bisect_left(range(1, most + 1), True, key=is_over)


def _scaled(problem: Problem, powers: Sequence[int], scale: float) -> Problem:
    buffers = tuple(
        replace(buffer, size=int(buffer.size * scale**power)) if power else buffer
        for buffer, power in zip(problem.buffers, powers, strict=True)
    )
    *steps, handover = problem.ops
    steps = [
        replace(
            op,
            scratch=int(op.scratch * scale ** max((powers[b] for b in (*op.reads, *op.writes)), default=0)),
        )
        if op.scratch
        else op
        for op in steps
    ]
    return replace(problem, ops=(*steps, handover), buffers=buffers)


def _powers(lifted: Lifted, part: Part, batch: int, seq: int | None) -> tuple[int, ...]:
    """Where the graph has scores or a mask, any tile that ends in the sequence may be a part of one."""

    def is_like_scores(node: fx.Node, ends: tuple[int | None, ...]) -> bool:
        shapes = (tensor.shape for tensor in ops.tensors_of(node))
        return any(
            shape[-len(ends) :] == ends and (len(shape) > 3 or (len(shape) == 3 and shape[0] != batch))
            for shape in shapes
        )

    has_squares = any(is_like_scores(node, (seq, seq)) for node in part.frontiers.joint.graph.nodes)
    pairs = zip(lifted.buffer_nodes, _growing_buffers(lifted, part.is_weight), strict=True)
    return tuple(grows * (1 + (has_squares and is_like_scores(node, (seq,)))) for node, grows in pairs)


def _growing_buffers(lifted: Lifted, is_weight: Sequence[bool]) -> list[bool]:
    weights = set(compress(lifted.joint.graph.find_nodes(op="placeholder"), is_weight))
    gradients = [gradient for node, gradient in lifted.facts.differentiated.items() if node in weights]
    fixed = _made_from(weights, lifted.facts.nodes) | _summed_over_batch(gradients)
    return [
        node not in fixed and buffer.kind is not Kind.REPLAY_STATE
        for node, buffer in zip(lifted.buffer_nodes, lifted.problem.buffers, strict=True)
    ]


def _made_from(weights: set[fx.Node], nodes: list[fx.Node]) -> set[fx.Node]:
    """Casts, transposes and the like. A weight that is expanded over the batch grows with it."""
    found = set(weights)
    for node in nodes:
        sources = node.all_input_nodes
        if sources and found.issuperset(sources) and _numel(node) <= sum(map(_unpacked, sources)):
            found.add(node)
    return found


def _summed_over_batch(gradients: list[fx.Node]) -> set[fx.Node]:
    """The gradients, and back from each, all that follows the op that sums over the batch."""
    found, waiting = set(), list(gradients)
    while waiting:
        if (node := waiting.pop()) in found:
            continue
        found.add(node)
        if ops.is_view(node) or ops.is_concatenation(node.target) or is_elementwise(node.target):
            waiting += node.all_input_nodes
        elif any(word in ops.name_of(node.target) for word in _ACCUMULATING):
            waiting += node.all_input_nodes[:1]
    return found


def _unpacked(node: fx.Node) -> int:
    """A byte may hold two weights."""
    return _numel(node) * (1 + any(tensor.dtype == torch.uint8 for tensor in ops.tensors_of(node)))


def _numel(node: fx.Node) -> int:
    sizes = (tensor.numel() for tensor in ops.tensors_of(node))
    return sum(size for size in sizes if not isinstance(size, torch.SymInt))
