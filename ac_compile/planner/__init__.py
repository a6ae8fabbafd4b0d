"""From a Problem to a Schedule. Nothing here imports torch."""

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
