"""`allow_mutation_on_saved_tensors`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import saved
from ._torch.dispatch import break_graph, innermost_mode, runs_uncompiled
from .foreign import RawAccessWatcher
from .invocation import Interceptor, Invocation
from .recorder import current_recorder
from .snapshot import Snapshot, preserve_exposed, preserve_written


@runs_uncompiled
def allow_mutation_on_saved_tensors() -> contextlib.AbstractContextManager[None]:
    """A context manager in which saved tensors may be overwritten. Each is copied before its first write.

    Raises:
        RuntimeError: If it is nested, or the backward runs after it has ended.

    Example:
        >>> x = torch.ones(3, requires_grad=True)
        >>> with ac_compile.allow_mutation_on_saved_tensors():
        ...     y = (h := x.clone()).square()
        ...     _ = h.zero_()
        ...     y.sum().backward()
        >>> x.grad
        tensor([2., 2., 2.])
    """
    if torch.compiler.is_dynamo_compiling():
        break_graph("ac_compile.allow_mutation_on_saved_tensors() cannot be compiled. Use it in eager code.")
    return _watch_writes()


@contextlib.contextmanager
def _watch_writes() -> Iterator[None]:
    if innermost_mode(_WriteWatcher) is not None:
        raise RuntimeError(
            "allow_mutation_on_saved_tensors() cannot be nested. Remove the inner block: "
            "the outer one covers it."
        )
    watcher = _WriteWatcher()
    try:
        hooks = torch.autograd.graph.saved_tensors_hooks(watcher.pack, saved.unpack)
        with watcher, RawAccessWatcher(preserve_exposed), hooks:
            yield
    finally:
        for lease in watcher.leases:
            lease.tensor = None


class _WriteWatcher(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self._recorder = current_recorder()  # Our hooks hide those of a region around us.

    def intercept(self, invocation: Invocation) -> Any:
        preserve_written(invocation)
        return invocation.run()

    def before_unwrapping(self, invocation: Invocation) -> None:
        preserve_written(invocation)

    def pack(self, tensor: Tensor) -> saved.Saved:
        if self._recorder is not None:
            lease = _Lease(self._recorder.pack(tensor))
        else:
            lease = _Lease(saved.pack(tensor, lambda part: Snapshot(part).read))
        self.leases.add(lease)
        return lease


@dataclass(eq=False)
class _Lease:
    """A saved tensor until the block ends. The graph may live on, and must not keep the copy."""

    tensor: saved.Saved | None

    def __call__(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError(
                "This backward needs a tensor that was saved inside an allow_mutation_on_saved_tensors() "
                "block, which has ended. Call backward inside the same block."
            )
        return self.tensor()
