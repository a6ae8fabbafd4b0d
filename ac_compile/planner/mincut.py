"""Finding a cut: which ops to run again after a position, so that less is held across it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from .problem import Problem

# SciPy's capacities are 32-bit. Keeping everything is a cut, and is scaled to cost KEEP_ALL, so no
# flow exceeds that and UNCUTTABLE is as good as infinite.
KEEP_ALL = 2**27
UNCUTTABLE = 2**30


class Network:
    """source -> op -> its buffers -> their readers, and needed buffers -> sink.

    Cutting source -> op repeats the op. Cutting op -> buffer keeps the buffer.
    """

    def __init__(self, problem: Problem, ran: Sequence[int], needed: Sequence[int]) -> None:
        first_buffer = len(problem.ops)
        self.source = first_buffer + len(problem.buffers)
        self.sink = self.source + 1
        self.needed = np.array(needed, dtype=np.int64)
        self.ops = np.unique(ran)
        ops = self.ops.tolist()
        self.buffers = np.array([b for op in ops for b in problem.ops[op].writes], dtype=np.int64)
        edges = [(self.source, op) for op in ops]
        edges += [(op, first_buffer + b) for op in ops for b in problem.ops[op].writes]
        edges += [(first_buffer + b, op) for op in ops for b in problem.ops[op].reads]
        edges += [(first_buffer + b, self.sink) for b in needed]
        self.tails, self.heads = np.array(edges, dtype=np.int32).T

    def cut(self, repeat_cost: np.ndarray, keep_cost: np.ndarray) -> set[int]:
        """The fewest ops that a cheapest cut repeats. Costs are by op and by buffer, and may be inf."""
        costs = np.concatenate([repeat_cost[self.ops], keep_cost[self.buffers]])
        needed = keep_cost[self.needed]
        ceiling = needed.sum() if np.isfinite(needed).all() else costs[np.isfinite(costs)].sum()
        capacities = np.full(len(self.tails), UNCUTTABLE, dtype=np.int32)
        scale = KEEP_ALL / ceiling if ceiling else 1.0
        capacities[: len(costs)] = np.minimum(np.ceil(costs * scale), UNCUTTABLE)
        graph = csr_array((capacities, (self.tails, self.heads)), shape=(self.sink + 1,) * 2)
        residual = (graph - maximum_flow(graph, self.source, self.sink).flow) > 0
        sink_side = breadth_first_order(residual.T.tocsr(), self.sink, return_predecessors=False)
        return set(np.intersect1d(sink_side, self.ops).tolist())
