"""Storages, version counters and tensor subclasses, handled out of any dispatch mode's sight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._prims_common import clone_preserve_strides
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_NO_DISPATCH = Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a `View` say all there is to say about the tensor."""
    return (
        type(tensor).__torch_dispatch__ is _NO_DISPATCH
        and tensor.layout is torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
    )


class View(NamedTuple):
    """How a tensor reads its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    @staticmethod
    def of(t: Tensor) -> View:
        return View(t.dtype, t.storage_offset(), t.shape, t.stride(), t.is_conj(), t.is_neg())

    def byte_range(self) -> tuple[int, int]:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        end = self.offset if 0 in self.shape else self.offset + reach + 1
        return self.offset * self.dtype.itemsize, end * self.dtype.itemsize

    def is_beside(self, other: View) -> bool:
        """Whether they are different columns of the same rows, as `chunk` makes them."""
        if (self.dtype, self.strides) != (other.dtype, other.strides) or self.strides[-1:] != (1,):
            return False
        row = math.gcd(*self.strides[:-1])
        distance = (other.offset - self.offset) % row if row else 0
        return self.shape[-1] <= distance <= row - other.shape[-1]

    def on(self, storage: UntypedStorage) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.conjugated or self.negated:
            torch._C._set_conj(tensor, self.conjugated)
            torch._C._set_neg(tensor, self.negated)
        return tensor


@contextmanager
def unseen() -> Iterator[None]:
    """Operators run past every mode and subclass."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def flat(storage: UntypedStorage, start: int, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return View(dtype, start, (count,), (1,), False, False).on(storage)


def copy_bytes(storage: UntypedStorage, start: int, end: int) -> UntypedStorage:
    with unseen():
        return flat(storage, start, end - start).clone().untyped_storage()


def lazy_clone(storage: UntypedStorage) -> UntypedStorage | None:
    """Shares its memory until either is written. None if the allocator does not allow that."""
    with unseen():
        try:
            return torch._lazy_clone(flat(storage, 0, 0)).untyped_storage()
        except RuntimeError:
            return None


def end_copy_on_write(storage: UntypedStorage) -> None:
    """The last sharer takes the memory back. Until then, a parallel kernel that writes to it would raise."""
    storage.data_ptr()


def address_of(storage: UntypedStorage) -> int:
    """Unlike `data_ptr`, it does not count as a write."""
    return torch._C._data_address(flat(storage, 0, 0))


def sum_of_words(storage: UntypedStorage) -> tuple[int, ...]:
    words, rest = divmod(storage.nbytes(), 8)
    with unseen():
        return int(flat(storage, 0, words, torch.int64).sum()), *flat(storage, 8 * words, rest).tolist()


def uninitialized(view: View, device: torch.device) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device)


def tensors_on(storage: UntypedStorage) -> int:
    """How many are alive."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def shares_storage(tensor: Tensor) -> bool:
    return tensors_on(tensor.untyped_storage()) > 1


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def detached(tensor: Tensor) -> Tensor:
    """An alias with no history that shares the version counter, as `detach` in a mode would not."""
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.ADInplaceOrView):
        return _detach_unseen(tensor)
    with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
        return _detach_unseen(tensor)


def _detach_unseen(tensor: Tensor) -> Tensor:
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        return tensor.detach()
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # `unseen` takes twice as long.
        return tensor.detach()


def dispatches_to_subclass(types: tuple[type[Tensor], ...]) -> bool:
    """Whether the subclasses handle calls themselves. Those used for tracing leave that to their modes."""
    if any(issubclass(kind, (FakeTensor, FunctionalTensor)) for kind in types):
        return False
    return any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types)


def is_wrapper(tensor: Tensor) -> bool:
    # A nested tensor's ragged size is tied to the identity of its offsets, so it cannot be rebuilt.
    return is_traceable_wrapper_subclass(tensor) and not tensor.is_nested


def unwrap(wrapper: Tensor) -> tuple[list[Tensor], Callable[[list[Tensor]], Tensor]]:
    """A wrapper subclass's inner tensors, and a function that wraps others in their place."""
    names, context = wrapper.__tensor_flatten__()
    constants: dict[str, Any] = {name: getattr(wrapper, name) for name in names}
    inner = {name: constants.pop(name) for name in names if isinstance(constants[name], Tensor)}
    kind, slots, shape, strides = type(wrapper), list(inner), wrapper.shape, wrapper.stride()

    def rewrap(tensors: list[Tensor]) -> Tensor:
        return kind.__tensor_unflatten__(
            constants | dict(zip(slots, tensors, strict=True)), context, shape, strides
        )

    return list(inner.values()), rewrap


def plain_parts(tensor: Tensor) -> list[Tensor]:
    if is_plain(tensor):
        return [tensor]
    inner = unwrap(tensor)[0] if is_traceable_wrapper_subclass(tensor) else []
    return [part for wrapped in inner for part in plain_parts(wrapped)]


def clone_with_strides(tensor: Tensor) -> Tensor:
    """Compiled code relies on the strides that it was traced with."""
    return clone_preserve_strides(tensor) if is_plain(tensor) else tensor.clone()
