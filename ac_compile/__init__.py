"""Give torch.compile a memory budget: the fastest training step that stays below it."""

from .versions import __version__

# isort: split
from . import testing
from .api import backend, compile
from .eager import allow_mutation_on_saved_tensors, checkpoint, checkpoint_module, list_operators, recompute
from .errors import BudgetError
from .partitioner import Partitioner
from .plan import Plan
from .recording import record_plans
from .report import Report, explain
from .report.logs import log_if_asked as _log_if_asked
from .training import Summary, summary

__all__ = [
    "BudgetError",
    "Partitioner",
    "Plan",
    "Report",
    "Summary",
    "__version__",
    "allow_mutation_on_saved_tensors",
    "backend",
    "checkpoint",
    "checkpoint_module",
    "compile",
    "explain",
    "list_operators",
    "recompute",
    "record_plans",
    "summary",
    "testing",
]

_log_if_asked()
