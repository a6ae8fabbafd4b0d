"""Dynamo's habits: how it counts recompiles, and leaving a checkpoint region to eager checkpointing."""

from __future__ import annotations

import itertools
import types
from collections.abc import Sequence
from typing import Any

from torch import fx

from ...joint import leaves

NODES_SEARCHED = 64  # A region's last op is near the result. The whole autograd graph may be large.
_serials = itertools.count()


def with_own_cache(function: Any, name: str) -> Any:
    """A copy of a function. Dynamo counts recompiles, and learns which sizes vary, by code and name."""
    code = function.__code__.replace(co_name=f"{name}_{next(_serials)}")
    return types.FunctionType(code, function.__globals__, code.co_name, None, function.__closure__)


def borders_eager_checkpoint(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether this graph stops at a region that Dynamo gave up on, or takes up its result."""
    reason = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "")
    if "torch.utils.checkpoint" in reason:
        return True
    named = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    # What the call at a graph break returned is on the stack when the frame resumes.
    nodes = [getattr(value, "grad_fn", None) for node, value in named if "stack" in node.name]
    for count, node in enumerate(nodes):
        if node is not None and count < NODES_SEARCHED:
            if _is_checkpointed(node):
                return True
            nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _is_checkpointed(node: Any) -> bool:
    if type(node).__name__ == "CheckpointFunctionBackward":
        return True
    try:
        saved = leaves([getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")])
    except RuntimeError:  # Its backward has run already.
        return False
    hooks = (getattr(tensor, "unpack_hook", None) for tensor in saved)
    return any(getattr(hook, "__module__", "") == "torch.utils.checkpoint" for hook in hooks)
