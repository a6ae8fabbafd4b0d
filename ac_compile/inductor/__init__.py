"""What Inductor fuses, holding it to a plan, and reading the true peak back from the code that it writes."""

from ._torch import calling
from ._torch.holding import mark_buffer, mark_copying
from .build import Build

__all__ = ["Build", "calling", "mark_buffer", "mark_copying"]
