"""A tensor's value at one moment, copied only if something is about to overwrite it.

Everything that repeats work in the backward reads its inputs through these. While a dispatch mode watches,
it calls `preserve` ahead of each write. While none does, the storages are under a `Seal`.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, UntypedStorage

from ..lasting import WhileNeeded
from . import saved
from ._torch import dispatch
from ._torch import fsdp as eager_fsdp
from ._torch.tensors import View, copy_bytes, detached, is_plain, plain_parts, tensors_on, version
from .foreign import is_own, is_weight, sharing_memory
from .invocation import Invocation, Operand
from .seals import Contents, Seal

# A copy keeps its address modulo this, since kernels choose their order of summation by alignment.
_ALIGNMENT = 512

on_copy: ContextVar[Callable[[UntypedStorage], None] | None] = ContextVar("ac_compile_on_copy", default=None)
on_creation: ContextVar[Callable[[Snapshot], None] | None] = ContextVar("ac_compile_snapshots", default=None)

# Keyed by storage, so that every view counts, and shared, so that one region protects another's inputs.
_snapshots: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[Snapshot]] = weakref.WeakKeyDictionary()
_fsdp_groups: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_to_seal: weakref.WeakSet[Snapshot] = weakref.WeakSet()
# By the id of its storage. Its snapshots own it, so an optimizer's step after the backward copies nothing.
_seals: weakref.WeakValueDictionary[int, Seal] = weakref.WeakValueDictionary()
_backwards: weakref.WeakValueDictionary[int, Generator[None, None, None]] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Snapshot(Operand):
    """Holds a tensor by reference. A write that nothing saw coming makes `read` raise."""

    __slots__ = (
        "_is_lost",
        "_plain",
        "_seal",
        "_version",
        "_wrapper",
        "before_read",
        "saved_by_autograd",
        "tensor",
    )

    def __init__(
        self, tensor: Tensor, wrapper: Tensor | None = None, at_once: bool = False, for_replay: bool = False
    ) -> None:
        """`wrapper` is the subclass instance around `tensor`: writes through it bump only its version.

        `at_once` copies it now, as for memory that may change with no warning. One that is `for_replay`
        keeps its value between the passes too. It has to be made inside `watched`.
        """
        self.tensor = detached(tensor)
        self._version = version(tensor)
        self._wrapper = None if wrapper is None else Snapshot(wrapper)
        self._seal: Seal | None = None
        self._is_lost = self.saved_by_autograd = False
        self.before_read: tuple[Callable[[], None], ...] = ()
        self._plain = is_plain(tensor)
        if not self._plain:
            return
        storage = tensor.untyped_storage()
        _unseal(storage)
        if at_once:
            _move_to_copy([self], storage)
            return
        if (others := _snapshots.get(storage)) is None:
            others = _snapshots[storage] = weakref.WeakSet()
        others.add(self)
        if for_replay and not _is_anyones_to_change(tensor):
            _to_seal.add(self)
        if note := on_creation.get():
            note(self)

    def read(self) -> Tensor:
        for callback in self.before_read:
            callback()
        if self._seal is not None:
            unseal_for_backward()
            _unseal(self.tensor.untyped_storage())
        if self._is_lost:
            raise RuntimeError(
                f"The backward needs {self._description()}, but it was modified after the forward used it. "
                "Its memory is shared with NumPy, a file or another process, so the old value could not be "
                "kept. Pass a clone of it, or wait until after the backward."
            )
        if self._unseen_writes():
            raise RuntimeError(
                f"The backward needs {self._description()}, but it was modified by an in-place operation "
                "after the forward used it. Modify a clone, wait until after the backward, or run both "
                "passes of eager code inside `with ac_compile.allow_mutation_on_saved_tensors():`."
            )
        if self._is_freed():
            raise RuntimeError(
                f"The backward needs {self._description()}, but its storage was freed after the "
                "forward used it. Restore the storage before the backward reaches that code."
            )
        return self.tensor

    def gather(self, cleanup: contextlib.ExitStack) -> None:
        """If this is a parameter that `fully_shard` has freed, bring it back until `cleanup` closes."""
        if _fsdp_groups and self._is_freed():
            reference = _fsdp_groups.get(self.tensor.untyped_storage())
            if reference is not None and (group := reference()) is not None:
                cleanup.enter_context(eager_fsdp.gathered(group))

    def _unseen_writes(self) -> int:
        own = version(self.tensor) - self._version
        return own if self._wrapper is None else max(own, self._wrapper._unseen_writes())

    def _is_freed(self) -> bool:
        return self._plain and self.tensor.untyped_storage().nbytes() == 0 and self.tensor.numel() > 0

    def _description(self) -> str:
        return f"a {self.tensor.dtype} tensor of shape {list(self.tensor.shape)}"


def value_for_replay(tensor: Tensor) -> saved.Saved:
    """A function that gives back its present value. Call it inside `watched`."""

    def snapshot(part: Tensor) -> saved.Saved:
        return Snapshot(part, None if part is tensor else tensor, for_replay=True).read

    return saved.pack(tensor, snapshot)


def are_only_holders(storage: UntypedStorage) -> bool:
    """Whether nothing but snapshots can reach its memory, so that it may be emptied until one is read."""
    holders = len(_snapshots.get(storage, ()))
    is_shared = storage.device.type == "cpu" and storage.is_shared()
    is_private = is_own(storage) and not is_shared and id(storage) not in _seals
    return is_private and 0 < holders == tensors_on(storage)


def call_before_reads(storage: UntypedStorage, callback: Callable[[], None]) -> None:
    for snapshot in _snapshots[storage]:
        snapshot.before_read += (callback,)


def preserve_written(invocation: Invocation, for_autograd: bool = True) -> None:
    """Call before running an operator. Unless `for_autograd`, what autograd saved fares as in eager."""
    written, traits = invocation.written(Tensor), invocation.traits
    for tensor in written:
        early_bumps = _count_aliases(tensor, written) if traits.bumps_version_first else 0
        preserve(tensor, early_bumps, for_autograd and not traits.tracks_statistics)


def _count_aliases(tensor: Tensor, tensors: list[Tensor]) -> int:
    if not is_plain(tensor):
        return 1
    return sum(is_plain(other) and other.untyped_storage() is tensor.untyped_storage() for other in tensors)


def preserve_exposed(tensor: Tensor) -> None:
    """Call before code that no mode sees gets `tensor`. Kernels are handed weights only to read them."""
    if is_weight(tensor):
        unseal([tensor])
    else:
        preserve(tensor)


def preserve(tensor: Tensor, early_bumps: int = 0, for_autograd: bool = True) -> None:
    """Call before a write to `tensor`. `early_bumps` is how far that write has already moved its version."""
    for storage in [
        s for part in plain_parts(tensor) for s in sharing_memory(part.untyped_storage(), _snapshots)
    ]:
        if (group := eager_fsdp.gathering_group()) is not None:
            _fsdp_groups[storage] = weakref.ref(group)
            continue
        _unseal(storage)
        if not (watching := _snapshots.get(storage)):
            continue
        threatened = [s for s in watching if for_autograd or not s.saved_by_autograd]
        # Those that are already stale stay behind, and raise when they are read.
        if intact := [s for s in threatened if s._unseen_writes() <= early_bumps and not s._is_freed()]:
            _move_to_copy(intact, storage)


def _move_to_copy(snapshots: list[Snapshot], storage: UntypedStorage) -> None:
    """Copy just the bytes that the snapshots span: they may be one row of a large buffer."""
    starts, ends = zip(*(View.of(snapshot.tensor).byte_range() for snapshot in snapshots), strict=True)
    end = min(max(ends), storage.nbytes())  # An empty view may point past the end.
    start = min(*starts, end) // _ALIGNMENT * _ALIGNMENT
    copy = copy_bytes(storage, start, end)
    _move(snapshots, storage, copy, start)
    if report := on_copy.get():
        report(copy)


def _move(snapshots: list[Snapshot], storage: UntypedStorage, copy: UntypedStorage, start: int) -> None:
    for snapshot in snapshots:
        view = View.of(snapshot.tensor)
        snapshot.tensor = view._replace(offset=view.offset - start // view.dtype.itemsize).on(copy)
        snapshot._version, snapshot._wrapper = version(snapshot.tensor), None
        _to_seal.discard(snapshot)
    _snapshots.get(storage, set()).difference_update(snapshots)


@WhileNeeded
@contextlib.contextmanager
def watched() -> Iterator[None]:
    """For code that calls `preserve` ahead of its writes. Snapshots are sealed when the last of it ends."""
    try:
        yield
    finally:
        _seal_snapshots()


def are_any_sealed() -> bool:
    return bool(_seals)


def unseal(tensors: Iterable[Tensor]) -> None:
    """Call inside `watched`, before kernels get these."""
    for tensor in tensors if _seals else ():
        for part in plain_parts(tensor):
            _unseal(part.untyped_storage())


def unseal_all() -> None:
    for seal in list(_seals.values()):
        _unseal(seal.storage)


def unseal_for_backward() -> None:
    """Until the end of the backward that is running, if one is."""
    backward = dispatch.backward_id()
    if backward is not None and backward not in _backwards:
        # The engine's callback owns it. If the backward fails, it is dropped, which closes it too.
        _backwards[backward] = hold = _hold_unsealed()
        next(hold)
        dispatch.call_after_backward(hold.close)


def _hold_unsealed() -> Generator[None, None, None]:
    with watched:
        unseal_all()
        yield


def _seal_snapshots() -> None:
    with _lock:
        waiting = [s for s in _to_seal if not s._unseen_writes() and not s._is_freed()]
        _to_seal.clear()
        gathered = eager_fsdp.gathered_storages() if waiting else set()
        for snapshot in waiting:
            storage = snapshot.tensor.untyped_storage()
            if (key := id(storage)) not in gathered:
                snapshot._seal = _seals[key] = _seals.get(key) or Seal(storage)


def _unseal(storage: UntypedStorage) -> None:
    if id(storage) not in _seals:
        return
    with _lock:
        if (seal := _seals.pop(id(storage), None)) is None:
            return
        snapshots = [snapshot for snapshot in _snapshots[storage] if snapshot._seal is seal]
        found = seal.lift()
        for snapshot in snapshots:
            snapshot._seal, snapshot._is_lost = None, found is Contents.LOST
        if isinstance(found, UntypedStorage):
            _move(snapshots, storage, found, 0)
        elif found is Contents.UNCHANGED:
            _to_seal.update(snapshots)


def _is_anyones_to_change(tensor: Tensor) -> bool:
    """A seal would keep what FSDP means to free, and refuse the steps of other Hogwild workers."""
    is_hogwild = tensor.is_cpu and is_weight(tensor) and tensor.untyped_storage().is_shared()
    return is_hogwild or eager_fsdp.is_flat_parameter(tensor)
