"""One Dynamo graph: which plans exist for it, and compiling one.

A `Frontier` holds the plans of one joint graph at one range of sizes. A `CompiledGraph` turns limits into
`Code` whose read-back is within them. `backend`, `compile` and `explain` all go through these two.

Under Inductor, AOTAutograd's cache is on, with the limits and a hash of this package in its key. The plan is
pickled into its entry, so a hit traces and plans nothing. The figures by which a budget is shared among
graphs are files in Inductor's cache folder. Their name is kept in that entry, so they go stale with it.
"""

from ._torch.aot import compile_eagerly, run_as_it_is, uncached
from ._torch.checkpoints import handling_eager_checkpoints, selective_policy
from ._torch.dynamo import (
    borders_eager_checkpoint,
    faithful_tracing,
    is_last_recompile,
    lend_call_context,
    recompile_limit,
    with_own_cache,
)
from .caching import Code
from .compiled import CompiledGraph
from .frontier import Frontier
from .limits import AS_TAGGED, FASTEST, LEAN, LEANEST, LOWEST, UNBUDGETED, Cost, Limits
from .lowering import Setup
from .pick import Pick
from .ranges import Caps, Reach
from .source import Source
from .store import usual_limit

__all__ = [
    "AS_TAGGED",
    "FASTEST",
    "LEAN",
    "LEANEST",
    "LOWEST",
    "UNBUDGETED",
    "Caps",
    "Code",
    "CompiledGraph",
    "Cost",
    "Frontier",
    "Limits",
    "Pick",
    "Reach",
    "Setup",
    "Source",
    "borders_eager_checkpoint",
    "compile_eagerly",
    "faithful_tracing",
    "handling_eager_checkpoints",
    "is_last_recompile",
    "lend_call_context",
    "recompile_limit",
    "run_as_it_is",
    "selective_policy",
    "uncached",
    "usual_limit",
    "with_own_cache",
]
