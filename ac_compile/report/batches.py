"""The largest batch that fits, estimated from the graph of one batch size.

Tracing a large model again takes far longer than planning it, so the sizes in the planner's problem
are scaled instead: in proportion to the batch, but for what comes from weights alone or is their gradient.
"""

from __future__ import annotations

import math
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

# Each search is at a batch a quarter larger than the best so far. They are brief, as this is an estimate.
SEARCHES, MOVES = 3, 150_000
# These add a sum over the batch to their first argument.
_ACCUMULATING = ("addmm", "index_put", "index_add", "scatter_add")


def largest_batch(
    lowest: Pick, is_weight: Sequence[bool], batch: int, limit: int, bytes_per_sample: float
) -> int:
    """0 if none fits. A sample's own bytes, as an input, come out of `limit` too."""
    problem, grows = lowest.lifted.problem, _growing_buffers(lowest.lifted, is_weight)
    without_batch = Simulator(_scaled(problem, grows, 0))

    def reach(order: Sequence[int]) -> int:
        """In one order, the memory at each step is a straight line in the batch size."""
        fixed = without_batch.simulate(order).heights
        per_sample = (lowest.planner.simulator.simulate(order).heights - fixed) / batch + bytes_per_sample
        return max(int(((limit - fixed) / np.maximum(per_sample, 1)).min()), 0)

    # The lowest schedule for one batch holds on to what is small there, and large in a larger one.
    order = lowest.schedule.order
    largest = reach(order)
    for _ in range(SEARCHES):
        simulator = Simulator(_scaled(problem, grows, (largest + 1 + largest // 4) / batch))
        order = simulator.anneal(simulator.simulate(order).schedule, 0, MOVES, descend=True).order
        if (further := reach(order)) <= largest:
            break
        largest = further
    # At the batch that was traced, the real plan knows better.
    is_within = fits(math.ceil(lowest.schedule.peak + batch * bytes_per_sample), limit)
    return max(largest, batch) if is_within else min(largest, batch - 1)


def _scaled(problem: Problem, grows: list[bool], factor: float) -> Problem:
    buffers = tuple(
        replace(buffer, size=int(buffer.size * factor)) if growing else buffer
        for buffer, growing in zip(problem.buffers, grows, strict=True)
    )
    *steps, handover = problem.ops
    steps = [
        replace(op, scratch=int(op.scratch * factor))
        if op.scratch and any(grows[buffer] for buffer in (*op.reads, *op.writes))
        else op
        for op in steps
    ]
    return replace(problem, ops=(*steps, handover), buffers=buffers)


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
        if sources and found.issuperset(sources) and _numel(node) <= sum(map(_numel, sources)):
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


def _numel(node: fx.Node) -> int:
    sizes = (tensor.numel() for tensor in ops.tensors_of(node))
    return sum(size for size in sizes if not isinstance(size, torch.SymInt))
