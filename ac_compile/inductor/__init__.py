"""What Inductor fuses, holding it to a plan, and reading the true peak back from the code that it writes.

Left alone, Inductor defers elementwise work, fuses distant ops and reorders kernels, which can undo a plan.
So while a planned graph compiles, values are computed where the plan put them, a fusion may not move work
across a library call if that takes memory, and a freed buffer is kept for reuse only below the peak.

Three more of its habits would take memory that no plan has. It allocates a whole concatenation with its first
part, stores dropout's random numbers if it can fold the mask away, and copies a tensor for each reader if one
is a convolution's backward. On a GPU it would also time a matmul at full size to decide on padding, and tune
kernels on copies. Here padding goes by shape, and a copy that would raise the peak goes to the host.

Each C++ loop is a kernel of its own, so that its buffers can be freed. Both passes are compiled before the
first step, and the peak is read from their allocations. That transcript is in symbolic sizes, so a `Gauge`
can count it again at each new length. It is a comment in the generated file, so a cache hit has it too.
"""

from ._torch import calling
from ._torch.holding import mark_buffer, mark_copying
from ._torch.padding import is_padded_on_gpu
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
