"""Memory over a step, on the device and on the host, for the page's charts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph import Pick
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


class Copy(NamedTuple):
    start: float
    end: float
    nbytes: int
    to_host: bool


@dataclass(frozen=True)
class Traffic:
    """A plan's use of the host. Time is counted in fastest steps."""

    host: int
    """The most that it holds there."""
    copies: tuple[Copy, ...]
    """In the order in which they start."""


def traffic(stages: Stages, planned: StepPlan) -> Traffic:
    """A segment's copy starts with the next one's forward, and its way back with that one's backward."""
    timed = [_seconds(planned, place, pick) for place, pick in enumerate(stages.picks(planned))]
    passes = [
        *(each[:turn].sum() for each, turn in timed),
        *(each[turn:].sum() for each, turn in reversed(timed)),
    ]
    starts = (np.cumsum([0, *passes]) / stages.fastest_seconds).tolist()
    copies = []
    for place, option in enumerate(planned.options[:-1]):
        length = option.host / planned.outline.host.speed / stages.fastest_seconds
        out, back = starts[place + 1], starts[-place - 3] if option.in_flight else starts[-place - 2]
        for start, to_host in ((out - length * option.waits, True), (back, False)) if option.host else ():
            copies.append(Copy(round(start, 5), round(start + length, 5), option.host, to_host))
    return Traffic(planned.host, tuple(sorted(copies)))


def _seconds(planned: StepPlan, place: int, pick: Pick | None) -> tuple[np.ndarray, int]:
    """Of each op of a segment, and where its backward begins."""
    if pick is None:
        return np.zeros(2), 1
    seconds = np.array([pick.lifted.problem.ops[op].seconds for op in pick.schedule.order])
    whole = planned.outline.segments[place].seconds(planned.options[place], planned.outline.host)
    seconds *= whole / (
        seconds.sum() or 1.0
    )  # Fusion takes some off the sum, and waiting for copies adds some.
    turn = pick.timeline.boundary + 1
    if (remaking := planned.remaking) and place in remaking.places:
        seconds[turn] += planned.rerun_seconds / len(remaking.places)
    return seconds, turn


def skyline(stages: Stages, planned: StepPlan) -> Skyline:
    """Each point is the highest in its interval, so the peak is kept."""
    forward, backward, peaks = [], [], planned.heights
    base = stages.sharding.throughout + stages.slack + sum(stage.link.state for stage in stages.stages)
    gone = zip(planned.below, planned.dropped, planned.away, strict=False)
    below = [base + saved - dropped - away for saved, dropped, away in gone]
    for place, (pick, cost) in enumerate(zip(stages.picks(planned), planned.options, strict=True)):
        levels, (seconds, turn) = np.array([cost.peak, 0]), _seconds(planned, place, pick)
        if pick:
            levels = (pick.timeline.heights * (cost.peak / (pick.schedule.peak or 1))).round().astype(int)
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
