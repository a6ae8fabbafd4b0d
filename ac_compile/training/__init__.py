"""One budget for a step and a run: its graph calls, the eager code between them, "auto", ranks, Transformers.

Every step is surveyed. One that is new runs each graph on its lowest plan, and becomes a `Route`. Later steps
follow the route, with the budget shared out among its calls. A step of one graph has its route beforehand.
A deep graph may be cut into `Sections`, which are then called like any other graphs.
"""

from ._torch.dynamo import is_compiled
from .caller import Caller, take_over_calls, unwrapped, wrap
from .frames import compile_for_steps
from .free_memory import free_for_one_graph
from .models import Models
from .overlap import OverlapWarning
from .run import TrainingRun

__all__ = [
    "Caller",
    "Models",
    "OverlapWarning",
    "TrainingRun",
    "compile_for_steps",
    "free_for_one_graph",
    "is_compiled",
    "take_over_calls",
    "unwrapped",
    "wrap",
]
