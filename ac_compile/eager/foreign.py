"""Memory that code outside the dispatcher can reach: NumPy's arrays, DLPack's consumers, raw pointers.

Such code writes with no operator and no new version, so the tape cannot copy an old value just in time.
Memory that it holds on to is copied when it is read. Memory that it is about to be handed is copied then.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ._torch.tensors import plain_parts

# These hand out a view, which outlives the call.
_LENDING = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_CUDA_ARRAY_INTERFACE = Tensor.__cuda_array_interface__
# These write in a loop of their own, or let a kernel such as Triton's do so at once.
_WRITING = {Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.data_ptr}

_lent: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def is_foreign(tensor: Tensor) -> bool:
    """Whether a plain tensor's memory may change at any time.

    Weights are too large to copy on that chance, and are often mapped from a file.
    """
    return not is_own(tensor.untyped_storage()) and not is_weight(tensor)


def is_own(storage: UntypedStorage) -> bool:
    """Whether torch alone has its address. It does not resize what it has borrowed or lent."""
    return storage.resizable() and storage not in _lent


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def sharing_memory(storage: UntypedStorage, known: Iterable[UntypedStorage]) -> list[UntypedStorage]:
    """`storage`, and those that a trip through NumPy or DLPack has made aliases of it."""
    if storage.resizable():
        return [storage]
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    others = (other for other in known if other is not storage and other.device == storage.device)
    return [storage, *(other for other in others if start - other.nbytes() < other.data_ptr() < end)]


class RawAccessWatcher(TorchFunctionMode):
    """Calls `expose` with each tensor whose memory is about to be reached without an operator."""

    def __init__(self, expose: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._expose = expose

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            lends = function in _LENDING or getattr(function, "__self__", None) is _CUDA_ARRAY_INTERFACE
            if lends or function in _WRITING:
                self._expose(args[0])
            if lends:
                _lent.update(part.untyped_storage() for part in plain_parts(args[0]))
        return function(*args, **(kwargs or {}))
