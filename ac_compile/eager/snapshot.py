"""A tensor's value at one moment, copied only if something is about to overwrite it."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from ._torch import fsdp as eager_fsdp
from ._torch.tensors import View, copy_bytes, detached, is_plain, plain_parts, version
from .foreign import is_weight, sharing_memory
from .invocation import Invocation, Operand

# A copy keeps its address modulo this, since kernels choose their order of summation by alignment.
_ALIGNMENT = 512

# Keyed by storage, so that every view counts, and shared, so that one region protects another's inputs.
_snapshots: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[Snapshot]] = weakref.WeakKeyDictionary()
_fsdp_groups: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class Snapshot(Operand):
    """Holds a tensor by reference. A write that no mode saw coming makes `read` raise."""

    __slots__ = ("_plain", "_tensor", "_version", "_wrapper", "saved_by_autograd")

    def __init__(self, tensor: Tensor, wrapper: Tensor | None = None, at_once: bool = False) -> None:
        """`wrapper` is the subclass instance around `tensor`: writes through it bump only its version.

        `at_once` copies it now, as for memory that may change with no warning.
        """
        self._tensor = detached(tensor)
        self._version = version(tensor)
        self._wrapper = None if wrapper is None else Snapshot(wrapper)
        self.saved_by_autograd = False
        self._plain = is_plain(tensor)
        if not self._plain:
            return
        storage = tensor.untyped_storage()
        if at_once or tensor.is_inference():  # The second has no version to check.
            _move_to_copy([self], storage)
        elif (others := _snapshots.get(storage)) is not None:
            others.add(self)
        else:
            _snapshots[storage] = weakref.WeakSet([self])

    def read(self) -> Tensor:
        if self._unseen_writes():
            raise RuntimeError(
                f"The backward needs {self._description()}, but it was modified by an in-place operation "
                "after the checkpointed code used it. Modify a clone, wait until after the backward, or "
                "run both passes inside `with ac_compile.allow_mutation_on_saved_tensors():`."
            )
        if self._is_freed():
            raise RuntimeError(
                f"The backward needs {self._description()}, but its storage was freed after the "
                "checkpointed code used it. Restore the storage before the backward reaches that code."
            )
        return self._tensor

    def gather(self, cleanup: contextlib.ExitStack) -> None:
        """If this is a parameter that `fully_shard` has freed, bring it back until `cleanup` closes."""
        if _fsdp_groups and self._is_freed():
            reference = _fsdp_groups.get(self._tensor.untyped_storage())
            if reference is not None and (group := reference()) is not None:
                cleanup.enter_context(eager_fsdp.gathered(group))

    def _unseen_writes(self) -> int:
        own = version(self._tensor) - self._version
        return own if self._wrapper is None else max(own, self._wrapper._unseen_writes())

    def _is_freed(self) -> bool:
        return self._plain and self._tensor.untyped_storage().nbytes() == 0 and self._tensor.numel() > 0

    def _description(self) -> str:
        return f"a {self._tensor.dtype} tensor of shape {list(self._tensor.shape)}"


def preserve_written(invocation: Invocation) -> None:
    """Call before running an operator."""
    written, traits = invocation.written(Tensor), invocation.traits
    for tensor in written:
        early_bumps = _count_aliases(tensor, written) if traits.bumps_version_first else 0
        preserve(tensor, early_bumps, autograd_minds=not traits.tracks_statistics)


def _count_aliases(tensor: Tensor, tensors: list[Tensor]) -> int:
    if not is_plain(tensor):
        return 1
    return sum(is_plain(other) and other.untyped_storage() is tensor.untyped_storage() for other in tensors)


def preserve_exposed(tensor: Tensor) -> None:
    """Call before code that no mode sees gets `tensor`. Kernels are handed weights only to read them."""
    if not is_weight(tensor):
        preserve(tensor)


def preserve(tensor: Tensor, early_bumps: int = 0, autograd_minds: bool = True) -> None:
    """Call before a write to `tensor`. `early_bumps` is how far that write has already moved its version."""
    for storage in [
        s for part in plain_parts(tensor) for s in sharing_memory(part.untyped_storage(), _snapshots)
    ]:
        if (group := eager_fsdp.gathering_group()) is not None:
            _fsdp_groups[storage] = weakref.ref(group)
            continue
        if not (watching := _snapshots.get(storage)):
            continue
        threatened = [s for s in watching if autograd_minds or not s.saved_by_autograd]
        # Those that are already stale stay behind, and raise when they are read.
        if intact := [s for s in threatened if s._unseen_writes() <= early_bumps and not s._is_freed()]:
            _move_to_copy(intact, storage)
            watching.difference_update(intact)


def _move_to_copy(snapshots: list[Snapshot], storage: UntypedStorage) -> None:
    """Copy just the bytes that the snapshots span: they may be one row of a large buffer."""
    views = [View.of(snapshot._tensor) for snapshot in snapshots]
    starts, ends = zip(*(view.byte_range() for view in views), strict=True)
    end = min(max(ends), storage.nbytes())  # An empty view may point past the end.
    start = min(*starts, end) // _ALIGNMENT * _ALIGNMENT
    copy = copy_bytes(storage, start, end)
    for snapshot, view in zip(snapshots, views, strict=True):
        snapshot._tensor = view._replace(offset=view.offset - start // view.dtype.itemsize).on(copy)
        snapshot._version, snapshot._wrapper = version(snapshot._tensor), None
