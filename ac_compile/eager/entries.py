"""The recorded graph: entries, and the results through which later entries and autograd read them.

References point only from reader to producer, and a recomputed value is handed to each of its
readers. So reference counting frees an entry, or a value, the moment its last reader is done.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import generators
from ._torch.tensors import View, copy_bytes, shares_storage, uninitialized
from .invocation import Invocation, Operand, find

_clock = itertools.count()


class Result(Operand):
    """One reader's view of a storage that an entry fills."""

    __slots__ = ("entry", "output", "tensor", "view")

    def __init__(self, entry: Entry, output: int, view: View) -> None:
        self.view = view
        self.tensor: Tensor | None = None
        self.read_from(entry, output)

    def read_from(self, entry: Entry, output: int) -> None:
        self.entry: Entry | None = entry
        self.output = output
        entry.readers.append(weakref.ref(self))

    def read(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError(
                "An earlier backward failed while recomputing this tensor, and had freed its inputs. "
                "Run the forward again."
            )
        return self.tensor

    def release(self, for_good: bool) -> None:
        if for_good:
            self.entry = self.tensor = None
        else:
            self.evict()

    def evict(self) -> None:
        """Drop the value if it can be computed again."""
        if self.entry is not None:
            self.tensor = None


@dataclass(eq=False)
class Template(Operand):
    """Stands for an operand whose values do not matter, so that they are not recomputed."""

    view: View
    device: torch.device

    def read(self) -> Tensor:
        return uninitialized(self.view, self.device)


class Entry:
    """One call of an operator. Its outputs are the tensors that it writes, then those that it returns."""

    def __init__(self, invocation: Invocation, states: generators.States) -> None:
        self.invocation = invocation
        self.operands = invocation.operands(Operand)
        self.time = next(_clock)
        self.readers: list[weakref.ref[Result]] = []
        self.clone_before: Callable[[], Entry | None] = lambda: None
        """Autograd's copy of what this overwrites. Left for later, it would hold the whole old storage."""
        self._states = states
        self._sizes: dict[int, int] = {}
        self._accelerator: int | None = None
        self._default_dtype = torch.get_default_dtype()
        self._grad_mode = torch.is_grad_enabled()  # Some kernels return a workspace only when it is on.

    def add_output(self, output: int, tensor: Tensor) -> None:
        self._sizes[output] = tensor.untyped_storage().nbytes()
        if not tensor.is_cpu:
            self._accelerator = tensor.device.index

    def replay(self, *, for_good: bool) -> list[Result]:
        """Run again and return the readers served. After a replay `for_good` the entry is unreachable."""
        invocation = self._take_operands(for_good)
        outputs = [*invocation.written(Tensor), *find(Tensor, [self._run_as_before(invocation)])]
        readers = [reader for reference in self.readers if (reader := reference()) and reader.entry is self]
        for reader in readers:
            reader.tensor = reader.view.on(self._checked_storage(outputs, reader.output))
            if for_good:
                reader.entry = None
        return readers

    def _take_operands(self, for_good: bool) -> Invocation:
        tensors = {operand: operand.read() for operand in self.operands}
        for operand in self.operands:
            operand.release(for_good)
        for operand in self.invocation.written(Operand):
            handed_over = isinstance(operand, Result) and operand.tensor is None
            if not handed_over or shares_storage(tensors[operand]):
                tensors[operand] = private_copy(tensors[operand])
        return self.invocation.replacing(Operand, tensors.__getitem__)

    def _run_as_before(self, invocation: Invocation) -> Any:
        same_dtype = self._default_dtype is torch.get_default_dtype()
        with torch.set_grad_enabled(self._grad_mode):
            if same_dtype and not self._states and self._accelerator is None:
                return invocation.run()
            device = torch.accelerator.device_index(self._accelerator)
            with device, _default_dtype(self._default_dtype), generators.rewound(self._states):
                return invocation.run()

    def _checked_storage(self, outputs: list[Tensor], output: int) -> UntypedStorage:
        storage = outputs[output].untyped_storage()
        if storage.nbytes() != self._sizes[output]:
            raise RuntimeError(
                f"{self.invocation.op} gave {self._sizes[output]} bytes in the forward and "
                f"{storage.nbytes()} when recomputed, so it depends on more than its arguments. "
                "Have the policy keep it."
            )
        return storage


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    present = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(present)


def private_copy(tensor: Tensor) -> Tensor:
    """The same view of a copy of the whole storage."""
    storage = tensor.untyped_storage()
    return View.of(tensor).on(copy_bytes(storage, 0, storage.nbytes()))
