"""Inductor computes an elementwise result inside its readers, which holds its inputs until they have run."""

from __future__ import annotations

import numpy as np

from ..planner import Problem, Timeline


def not_deferrable(problem: Problem, timeline: Timeline) -> set[int]:
    """The runs that free so much that the ops after them would otherwise pass the peak."""
    order, (buffers, births, deaths) = timeline.schedule.order, timeline.lives.T
    sizes = np.array([buffer.size for buffer in problem.buffers])[buffers]
    freed = np.bincount(deaths, sizes, len(order)) - np.bincount(births, sizes, len(order))
    found, highest_later = set(), 0
    for position in reversed(range(len(order))):
        if not problem.ops[order[position]].loop:
            highest_later = 0  # Whatever is read after a library call is stored anyway.
            continue
        if highest_later and highest_later + freed[position] > timeline.schedule.peak:
            found.add(position)
        highest_later = max(highest_later, timeline.heights[position])
    return found
