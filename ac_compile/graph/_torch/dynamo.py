"""Dynamo's habits: how it counts recompiles, and leaving a checkpoint region to eager checkpointing."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo import config
from torch._guards import CompileContext
from torch.fx.experimental.symbolic_shapes import guard_or_true, guard_scalar

from ...joint import leaves
from ...lasting import WhileNeeded

NODES_SEARCHED = 64  # A region's last op is near the result. The whole autograd graph may be large.
_serials = itertools.count()

_FAITHFUL = {
    # Or a block with a hook would run the graph of an equal block that has none.
    "skip_nnmodule_hook_guards": False,
    # Or NumPy's random numbers would come from torch's generator.
    "use_numpy_random_stream": True,
}


@contextmanager
def faithful_tracing(**settings: Any) -> Iterator[None]:
    """Changes what in Dynamo would change a program's results, and these settings too."""
    with config.patch(_FAITHFUL | settings), _signed_powers:
        yield


def recompile_limit() -> int:
    return config.recompile_limit


@WhileNeeded
@contextmanager
def _signed_powers() -> Iterator[None]:
    """torch takes the base of a symbolic power to be positive, so `(-1) ** index` would always be 1."""
    power, reflected = torch.SymInt.__pow__, torch.SymInt.__rpow__

    def checked_power(base: torch.SymInt, exponent: Any) -> Any:
        return _fixed_power(base, exponent) if _is_negative(base, exponent) else power(base, exponent)

    def checked_reflected(exponent: torch.SymInt, base: Any) -> Any:
        return _fixed_power(base, exponent) if _is_negative(base, exponent) else reflected(exponent, base)

    with patch.multiple(torch.SymInt, __pow__=checked_power, __rpow__=checked_reflected):
        yield


def _is_negative(base: Any, exponent: Any) -> bool:
    """Or zero."""
    are_numbers = all(isinstance(each, (int, float, torch.SymInt)) for each in (base, exponent))
    return are_numbers and not guard_or_true(base > 0)


def _fixed_power(base: Any, exponent: Any) -> Any:
    """Dynamo expects a symbol back, and compiles again for other values."""
    symbol = base if isinstance(base, torch.SymInt) else exponent
    return symbol * 0 + guard_scalar(base) ** guard_scalar(exponent)


def is_last_recompile() -> bool:
    """After it, Dynamo runs the frame eagerly for any call that no graph accepts."""
    compilation = CompileContext.current_compile_id()
    return bool(compilation and (compilation.frame_compile_id or 0) + 1 >= config.recompile_limit)


def lend_call_context(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """From a backend's `__name__`, which `torch.compile` reads as it wraps the backend.

    Dynamo enters a backend's `backend_ctx_ctor` around each call, but the wrapper does not pass it on.
    """
    wrapper = sys._getframe(2).f_locals.get("self")
    if isinstance(wrapper, torch._TorchCompileWrapper):
        wrapper.backend_ctx_ctor = context  # type: ignore[attr-defined]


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
