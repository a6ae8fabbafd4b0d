"""Buffers whose sizes depend on data, but add up to a known whole.

The memory at a run is highest when each split gives everything to the part that has most alive there. That
is a maximum, and the search can only add. So it searches an even split, in which each op also has room for
its own part to be the whole, and what it finds is then measured at its worst.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .problem import Part, Problem


def split_evenly(problem: Problem) -> Problem:
    buffers = tuple(replace(b, size=b.size // b.part.of, part=None) if b.part else b for b in problem.buffers)
    even = replace(problem, buffers=buffers)
    touched = ((op, (*op.reads, *op.writes)) for op in problem.ops)
    ops = (replace(op, scratch=op.scratch + problem.size_of(own) - even.size_of(own)) for op, own in touched)
    return replace(even, ops=tuple(ops))


def counted_twice(problem: Problem, lives: np.ndarray, runs: int) -> np.ndarray:
    """At each run, the bytes of all parts but the heaviest of each split."""
    changes: dict[Part, np.ndarray] = {}
    for index, birth, death in lives.tolist():
        if part := (buffer := problem.buffers[index]).part:
            change = changes.setdefault(part, np.zeros(runs + 1, np.int64))
            change[birth] += buffer.size
            change[death + 1] -= buffer.size
    surplus = np.zeros(runs + 1, np.int64)
    for split in {part.split for part in changes}:
        heights = np.cumsum([change for part, change in changes.items() if part.split == split], axis=1)
        surplus += heights.sum(0) - heights.max(0)
    return surplus[:runs]
