"""Inductor computes an elementwise result inside its readers, which holds its inputs until they have run."""

from __future__ import annotations

import numpy as np

from ..planner import Problem, Timeline


def not_deferrable(problem: Problem, timeline: Timeline) -> set[int]:
    """The runs that free so much that the ops after them would otherwise pass the peak."""
    order, (buffers, _, deaths) = timeline.schedule.order, timeline.lives.T
    sizes = np.array([buffer.size for buffer in problem.buffers])[buffers]
    # Storing a result takes its whole size, even where the plan has it stay in registers.
    written = [problem.size_of(problem.ops[op].writes) for op in order]
    freed = np.bincount(deaths, sizes, len(order)) - written
    found, highest_later = set(), 0
    for position in reversed(range(len(order))):
        if not problem.ops[order[position]].loop:
            highest_later = 0  # Whatever is read after a library call is stored anyway.
            continue
        if highest_later and highest_later + freed[position] > timeline.schedule.peak:
            found.add(position)
        highest_later = max(highest_later, timeline.heights[position])
    return found
