"""Keeps a storage's contents through a time when no dispatch mode sees writes, as between the passes.

A version counter will not do: writes through `.data` and by fused optimizers leave it as it is. So the
storage is made copy-on-write. That allocates nothing, and whoever does write gets new memory.

A kernel that asks for a writable pointer counts as a writer, and Inductor's and Triton's all do. So a seal
has to be lifted before our own code runs. CUDA's foreach and fused kernels write through a read-only pointer,
so an optimizer that is about to step asks for them.
"""

from __future__ import annotations

import enum
import sys
import weakref
from typing import ClassVar

from torch import UntypedStorage
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ._torch.dispatch import runs_uncompiled
from ._torch.tensors import address_of, end_copy_on_write, lazy_clone, plain_parts, sum_of_words
from .foreign import is_own


class Contents(enum.Enum):
    UNCHANGED = enum.auto()
    LOST = enum.auto()


class _OptimizerHook:
    """All seals own the same one, so it is gone by the time of a step that follows the backward."""

    _present: ClassVar[weakref.WeakSet[_OptimizerHook]] = weakref.WeakSet()

    def __init__(self) -> None:
        self._present.add(self)
        weakref.finalize(self, register_optimizer_step_pre_hook(_make_writable).remove)

    @classmethod
    def shared(cls) -> _OptimizerHook:
        return next(iter(cls._present), None) or cls()


@runs_uncompiled
def _make_writable(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        stepped = (parameter for parameter in group["params"] if parameter.grad is not None)
        for part in (part for parameter in stepped for part in plain_parts(parameter)):
            end_copy_on_write(part.untyped_storage())


class Seal:
    """Memory that torch shares with others cannot move, so there a checksum only shows that it changed."""

    __slots__ = ("__weakref__", "_checksum", "_clone", "_hook", "storage")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self._hook = storage, _OptimizerHook.shared()
        self._clone = lazy_clone(storage) if is_own(storage) else None
        self._checksum = sum_of_words(storage) if self._clone is None else None

    def lift(self) -> UntypedStorage | Contents:
        """The old contents, if they have been overwritten."""
        if self._clone is None:
            return Contents.UNCHANGED if sum_of_words(self.storage) == self._checksum else Contents.LOST
        clone, self._clone = self._clone, None
        if address_of(clone) != address_of(self.storage):
            end_copy_on_write(clone)
            return clone
        del clone
        end_copy_on_write(self.storage)
        return Contents.UNCHANGED

    @runs_uncompiled
    def __del__(self) -> None:
        if self._clone is not None and not sys.is_finalizing():
            self.lift()
