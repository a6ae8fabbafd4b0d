"""From a Problem to a Schedule. Nothing here imports torch."""

from .kernel import Timeline
from .problem import Buffer, Kind, Op, Problem, Schedule
from .search import Planner
from .verify import verify

__all__ = ["Buffer", "Kind", "Op", "Planner", "Problem", "Schedule", "Timeline", "verify"]
