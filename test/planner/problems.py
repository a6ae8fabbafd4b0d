"""Small planning problems, and their optimal times by methods that share nothing with the planner."""

import random
from functools import cache

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import lil_array

from ac_compile.planner import Buffer, Op, Problem

INFEASIBLE = 2  # A status of milp.


def training_step(parents, sizes, seconds):
    """Layer i reads the layers `parents[i]`. Its backward reads its result and its readers' gradients."""
    n = len(parents)
    buffers = [Buffer(size) for size in (*sizes, *sizes, 0)]
    marker = {"once": True, "required": True}
    ops = [Op(**marker)]
    ops += [Op(tuple(parents[i]), (i,), seconds[i], name=f"f{i}") for i in range(n)]
    ops.append(Op((n - 1,), (2 * n,), **marker))
    for i in reversed(range(n)):
        incoming = [n + j for j in range(n) if i in parents[j]] or [2 * n]
        ops.append(Op((i, *incoming), (n + i,), 2 * seconds[i], name=f"b{i}", **marker))
    ops.append(Op((n,), **marker))
    return Problem(tuple(ops), tuple(buffers), n + 1)


def random_step(seed, layers):
    """A chain with skip connections and uneven sizes and times."""
    rng = random.Random(seed)
    parents = [[]] + [sorted({i - 1, rng.choice([i - 1, rng.randrange(i)])}) for i in range(1, layers)]
    sizes = [rng.choice([1, 2, 3, 5, 8]) for _ in parents]
    return training_step(parents, sizes, [rng.choice([1, 2, 4, 9]) * 1e-3 for _ in parents])


def uniform_chain(n):
    """The classic setting: each step may overwrite its input, and gradients take no slot."""
    marker = {"once": True, "required": True}
    ops = [Op(**marker)]
    ops += [Op((i - 1,) * (i > 0), (i,), 1.0, overwrites=(i - 1,) * (i > 0)) for i in range(n)]
    ops.append(Op((n - 1,), (2 * n,), **marker))
    ops += [Op((i, n + i + 1), (n + i,), **marker) for i in reversed(range(n))]
    ops.append(Op((n,), **marker))
    return Problem(tuple(ops), (Buffer(1),) * n + (Buffer(0),) * (n + 1), n + 1)


@cache
def fewest_chain_steps(n, slots):
    """Binomial checkpointing: advance to a checkpoint, reverse what follows it, then what precedes it."""
    if slots == 1 or n <= 1:
        return n * (n + 1) // 2
    return min(
        k + fewest_chain_steps(n - k, slots - 1) + fewest_chain_steps(k - 1, slots) for k in range(1, n + 1)
    )


def optimal_seconds(problem, budget):
    """The least time over all schedules, by HiGHS, or None if none fits.

    The ops that run once have only one order in these problems. Before each comes a stage in which
    any repeatable op may run once, in the graph's order.
    """
    ops = problem.ops
    repeatable = [i for i, op in enumerate(ops) if not op.once]
    slots = [i for stage, op in enumerate(ops) if op.once and stage for i in (*repeatable, stage)]
    count, buffers = len(slots), len(problem.buffers)

    def held(slot, buffer):
        return count + slot * buffers + buffer

    rows = []  # Each is ({variable: factor}, upper bound).
    for slot, index in enumerate(slots):
        op = ops[index]
        rows += [({slot: 1, held(slot, buffer): -1}, 0) for buffer in (*op.reads, *op.writes)]
        for buffer in range(buffers):
            sources = {held(slot - 1, buffer): -1} if slot else {}
            rows.append(({held(slot, buffer): 1} | sources | ({slot: -1} if buffer in op.writes else {}), 0))
        rows.append(({held(slot, b): problem.buffers[b].size for b in range(buffers)}, budget))
    matrix = lil_array((len(rows), count + count * buffers))
    for row, (factors, _) in enumerate(rows):
        for variable, factor in factors.items():
            matrix[row, variable] = factor
    cost, lower = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1])
    cost[:count] = [ops[index].seconds for index in slots]
    lower[:count] = [ops[index].once for index in slots]
    found = milp(
        cost,
        constraints=LinearConstraint(matrix.tocsr(), ub=[bound for _, bound in rows]),
        integrality=np.arange(len(cost)) < count,
        bounds=Bounds(lower, 1),
    )
    assert found.success or found.status == INFEASIBLE, found.message
    return found.fun if found.success else None
