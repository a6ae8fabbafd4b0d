"""Memory over a step, for the page's chart."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..step import StepPlan
from .stages import Stages

POINTS = 600  # About one for each pixel of the chart.


@dataclass(frozen=True)
class Skyline:
    """Time is counted in fastest steps."""

    times: tuple[float, ...]
    heights: tuple[int, ...]
    forward_ends: float

    @property
    def peak(self) -> int:
        return max(self.heights)


def skyline(stages: Stages, planned: StepPlan) -> Skyline:
    """Each point is the highest in its interval, so the peak is kept."""
    forward, backward, peaks, remaking = [], [], planned.heights, planned.remaking
    base = stages.sharding.throughout + stages.slack + sum(stage.link.state for stage in stages.stages)
    below = [base + saved - dropped for saved, dropped in zip(planned.below, planned.dropped, strict=False)]
    for place, (pick, cost) in enumerate(zip(stages.picks(planned), planned.options, strict=True)):
        seconds, levels, turn = np.zeros(2), np.array([cost.peak, 0]), 1
        if pick:
            seconds = np.array([pick.lifted.problem.ops[op].seconds for op in pick.schedule.order])
            seconds *= cost.seconds / (seconds.sum() or 1.0)  # Fusion takes some off the sum.
            levels = (pick.timeline.heights * (cost.peak / (pick.schedule.peak or 1))).round().astype(int)
            turn = pick.timeline.boundary + 1
        if remaking and place in remaking.places:
            seconds[turn] += planned.rerun_seconds / len(remaking.places)
        later = levels[turn:] + peaks[2 * place + 1] - levels[turn:].max() if len(below) > 1 else None
        forward.append((seconds[:turn], levels[:turn] + below[place]))
        backward.append((seconds[turn:], levels[turn:] + below[place] if later is None else later))
    pieces = [*forward, *reversed(backward), (np.zeros(1), np.array([peaks[0]]))]
    seconds, levels = (np.concatenate(each) for each in zip(*pieces, strict=True))
    ends = np.cumsum(seconds) / stages.fastest_seconds
    firsts = np.unique(np.ceil(ends / (ends[-1] or 1) * POINTS), return_index=True)[1]
    return Skyline(
        times=tuple(np.maximum.reduceat(ends, firsts).round(5).tolist()),
        heights=tuple(np.maximum.reduceat(levels, firsts).tolist()),
        forward_ends=round(float(sum(each.sum() for each, _ in forward)) / stages.fastest_seconds, 5),
    )
