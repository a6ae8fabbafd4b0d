"""Keeps a storage's contents through a time when no dispatch mode sees writes, as between the passes.

A version counter will not do: writes through `.data` and by fused optimizers leave it as it is. So the
storage is made copy-on-write. That allocates nothing, and whoever does write gets new memory.

A kernel that asks for a writable pointer counts as a writer, and Inductor's and Triton's all do. So a seal
has to be lifted before our own code runs.
"""

from __future__ import annotations

import enum
import sys

from torch import UntypedStorage

from ._torch.dispatch import runs_uncompiled
from ._torch.tensors import address_of, end_copy_on_write, lazy_clone, sum_of_words
from .foreign import is_own


class Contents(enum.Enum):
    UNCHANGED = enum.auto()
    LOST = enum.auto()


class Seal:
    """Memory that torch shares with others cannot move, so there a checksum only shows that it changed."""

    __slots__ = ("__weakref__", "_checksum", "_clone", "storage")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = storage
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
