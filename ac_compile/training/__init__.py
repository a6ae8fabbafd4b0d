"""One budget for a training run: the entry points, each step as it runs, "auto", ranks and messages.

A `Run` gives each `Step` the precedents that `step/` has planned. The step runs its `segments/` on their
options while `watch/` records it, and the `Judge` turns the recording into a verdict and the next precedent.
"""

from .backend import compile_for_steps
from .caller import Caller, summary, take_over_calls, unwrapped, wrap
from .free_memory import free_for_one_graph
from .largest import Largest
from .models import Models
from .overlap import OverlapWarning
from .regions import checkpoint_region
from .run import Run
from .summaries import Summary

__all__ = [
    "Caller",
    "Largest",
    "Models",
    "OverlapWarning",
    "Run",
    "Summary",
    "checkpoint_region",
    "compile_for_steps",
    "free_for_one_graph",
    "summary",
    "take_over_calls",
    "unwrapped",
    "wrap",
]
