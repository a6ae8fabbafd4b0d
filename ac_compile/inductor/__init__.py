"""What Inductor fuses, holding it to a plan, and reading the true peak back from the code that it writes."""

from ._torch import calling
from ._torch.holding import mark_buffer, mark_copying
from ._torch.trials import is_padded_on_gpu
from .aliasing import pass_parts_as_views
from .build import Build
from .gauge import Boundary, Gauge, Outside, Totals

__all__ = [
    "Boundary",
    "Build",
    "Gauge",
    "Outside",
    "Totals",
    "calling",
    "is_padded_on_gpu",
    "mark_buffer",
    "mark_copying",
    "pass_parts_as_views",
]
