"""One budget for a step and a run: its graph calls, the eager code between them, "auto", ranks, Transformers.

The first step runs each graph on its lowest plan and is recorded as a `Route`. Later steps follow the route,
with the budget shared out among its calls.
"""

from .caller import take_over_calls
from .free_memory import free_for_one_graph
from .overlap import OverlapWarning
from .run import TrainingRun
from .step import compile_for_steps

__all__ = ["OverlapWarning", "TrainingRun", "compile_for_steps", "free_for_one_graph", "take_over_calls"]
