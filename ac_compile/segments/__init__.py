"""The parts that a step is made of, and the ways to run each.

`blocks` finds them in a model and `sections` cuts a graph at them. A `PlannedGraph` runs a compiled option,
and an `UncompiledGraph` needs none. Nothing here knows of the step around it, or of its budget.
"""

from ._torch import cutting, dynamo
from ._torch.kept import Kept, Measure, example_of

__all__ = ["Kept", "Measure", "cutting", "dynamo", "example_of"]
