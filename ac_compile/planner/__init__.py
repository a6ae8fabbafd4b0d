"""From a Problem to a Schedule. Nothing here imports torch.

A schedule is a list of ops in which one may appear more than once, and each read takes the latest result.
Memory belongs to storages, so views are no ops. Three markers stand for the start, the end of the forward and
the end of the step. Whatever the backward reads from before the second is saved.

With no budget, the usual min-cut is taken once, between the passes. With one, `cuts` takes it wherever the
peak is, for several prices of memory: an op costs its time, or infinity if it may not repeat, and a buffer
the price times the bytes that dropping it frees. Ops on the sink's side run again just before they are read.

Cuts overshoot and never reorder, so simulated annealing follows. A move repeats an op, drops a repeat or
moves an op, and one that helps is tried in the next layer too. The energy is time, plus a price on the excess
that rises while the schedule is over. That loop is C++, in `native`, as it needs hundreds of moves for each
op. Effort is counted in moves, and a schedule may grow to three times its graph, which bounds the wait.
`verify` then checks the schedule with logic of its own.
"""

from .problem import Buffer, Kind, Op, Part, Problem, Schedule, most_bytes
from .search import Planner
from .simulator import Timeline
from .verify import verify

__all__ = [
    "Buffer",
    "Kind",
    "Op",
    "Part",
    "Planner",
    "Problem",
    "Schedule",
    "Timeline",
    "most_bytes",
    "verify",
]
