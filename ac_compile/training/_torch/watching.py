"""Watching the eager operators between graphs, and the autograd engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ...eager import dispatch, saved
from .dynamo import is_tracing


class Watcher(dispatch.DispatchMode):
    """Tells `report(op, args, kwargs, result)` of each operator. Dynamo compiles as if it were not there.

    It goes straight onto this thread's stack. `with` would also set flags that all threads share.
    """

    def __init__(self, report: Callable[..., None]) -> None:
        super().__init__()
        self._report, self._is_paused = report, False

    @dispatch.runs_uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self._is_paused and not is_tracing():
            self._report(op, args, kwargs or {}, result)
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


def has_saved_tensor_hooks() -> bool:
    """True inside an eager checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saves_to_tape() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and hooks[1] is saved.unpack


def saves_for_a_stretch() -> bool:
    """False inside a checkpoint that the stretch's own code has opened."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return saves_to_tape() or getattr(pack, "func", None) is _listening


def also_on_save(listen: Callable[[torch.Tensor], None]) -> Any:
    """Saved-tensor hooks that tell `listen`, and then do as the present ones do."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch.autograd.graph.saved_tensors_hooks(partial(_listening, listen, pack), unpack)


def _listening(listen: Callable[[torch.Tensor], None], pack: Callable[..., Any], tensor: torch.Tensor) -> Any:
    listen(tensor)
    return pack(tensor)


def inside_reentrant_checkpoint() -> bool:
    return dispatch.frame_running(CheckpointFunction.forward.__code__) is not None


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running reaches this node."""
    return torch._C._will_engine_execute_node(node)
