"""Watching the eager operators between graphs, and the autograd engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import TracingContext
from torch.utils.checkpoint import CheckpointFunction

from ... import offload
from ...eager import dispatch, saved
from ...lasting import WhileNeeded

_RECOMPUTING = "checkpoint", "remat", "recompute"
"""In the names of modules whose saved-tensor hooks run a region again."""


class Watcher(dispatch.DispatchMode):
    """Calls `prepare(op, args, kwargs)` before each operator, and `report` with its result too.

    Dynamo compiles as if it were not there. It goes straight onto this thread's stack: `with` would also
    set flags that all threads share.
    """

    def __init__(self, prepare: Callable[..., None], report: Callable[..., None]) -> None:
        super().__init__()
        self._prepare, self._report, self._is_paused = prepare, report, False

    @dispatch.runs_uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or is_tracing():
            return op(*args, **kwargs)
        self._prepare(op, args, kwargs)
        result = op(*args, **kwargs)
        self._report(op, args, kwargs, result)
        return result

    def start(self, *_: object) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def watching(self, work: Callable[..., Any], *args: Any) -> Any:
        self.start()
        try:
            return work(*args)
        finally:
            self.stop()

    def ignoring(self, work: Callable[..., Any], *args: Any) -> Any:
        """Leaves the stack if it can: under any mode, autograd and some kernels make extra copies."""
        depth, was_paused = torch._C._len_torch_dispatch_stack(), self._is_paused
        if is_innermost := depth and torch._C._get_dispatch_stack_at(depth - 1) is self:
            self.stop()
        self._is_paused = True
        try:
            return work(*args)
        finally:
            self._is_paused = was_paused
            if is_innermost:
                self.start()


def is_tracing() -> bool:
    """DDP's graph splitting calls each compiled part once on fake tensors."""
    return TracingContext.try_get() is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def next_node_number() -> int:
    """It changes as each custom Function begins."""
    return torch.autograd._get_sequence_nr()


def has_saved_tensor_hooks() -> bool:
    """True inside an eager checkpoint. Those that we install for offload change nothing that is saved."""
    return dispatch.saved_tensor_hooks() is not None and not offload.saves_for_offload()


def offloading_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The user's, if they give each tensor back by itself. A checkpoint's make a whole region's again."""
    hooks = dispatch.saved_tensor_hooks()
    if hooks is None or saves_to_tape() or offload.saves_for_offload():
        return None
    home = getattr(hooks[1], "__module__", None) or ""
    return None if any(word in home for word in _RECOMPUTING) else hooks


def kept_without_hooks(results: Sequence[Any]) -> list[torch.Tensor]:
    """By a compiled graph: what a custom Function in it stores on `ctx`."""
    nodes = {getattr(result, "grad_fn", None) for result in results}
    return [tensor for node in nodes for tensor in getattr(node, "_tensors_no_vc_check", ())]


def saves_to_tape() -> bool:
    hooks = dispatch.saved_tensor_hooks()
    return hooks is not None and hooks[1] is saved.unpack


@WhileNeeded
@contextmanager
def allowing_transforms() -> Iterator[None]:
    """torch.func refuses to start under saved-tensor hooks. Ours step aside for it."""
    forbid = torch.autograd.graph.disable_saved_tensors_hooks

    @contextmanager
    def step_aside(message: str) -> Iterator[None]:
        lifted = []
        while saves_to_tape() or offload.saves_for_offload():
            lifted.append(dispatch.saved_tensor_hooks())
            torch._C._autograd._pop_saved_tensors_default_hooks()
        try:
            with forbid(message):
                yield
        finally:
            for hooks in reversed(lifted):
                torch._C._autograd._push_saved_tensors_default_hooks(*hooks)

    def disable(message: str) -> AbstractContextManager[None]:
        return forbid(message) if torch.compiler.is_dynamo_compiling() else step_aside(message)

    with patch.object(torch.autograd.graph, "disable_saved_tensors_hooks", disable):
        yield


def is_accumulating_into_a_parameter() -> bool:
    return isinstance(getattr(torch._C._current_autograd_node(), "variable", None), torch.nn.Parameter)


def backward_fills_every_grad() -> bool:
    """False under `autograd.grad`, which returns the gradients, and under `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def has_hook_after_accumulation(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def module_of_function(node: Any) -> str:
    return node._forward_cls.__module__


def zero_gradients_for(node: Any) -> list[torch.Tensor]:
    """One for each output of a custom Function."""
    return [
        torch.zeros(list(each.shape), dtype=each.dtype, device=each.device) for each in node._input_metadata
    ]


def inside_reentrant_checkpoint() -> bool:
    return dispatch.frame_running(CheckpointFunction.forward.__code__) is not None


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running reaches this node."""
    return torch._C._will_engine_execute_node(node)
