"""Watching the eager operators between graphs, and the autograd engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from .dynamo import is_tracing


class Watcher(TorchDispatchMode):
    """Tells `report(inputs, result)` of each operator. Dynamo compiles as if it were not there."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._report, self._is_paused = report, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_paused and not is_tracing():
            self._report((args, kwargs), result)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the stack if it can: under any mode, autograd and some kernels make extra copies."""
        is_innermost = _get_current_dispatch_mode() is self
        if is_innermost:
            self.__exit__(None, None, None)
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            if is_innermost:
                self.__enter__()


def has_saved_tensor_hooks() -> bool:
    """True inside an eager checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running reaches this node."""
    return torch._C._will_engine_execute_node(node)
