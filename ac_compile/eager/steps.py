"""The recorded graph: steps, and the results through which later steps and autograd read them.

References point only from reader to producer, and a recomputed value is handed to each of its
readers. So reference counting frees a step, or a value, the moment its last reader is done.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from ac_compile._torch.eager_tensors import Layout, copy_bytes, shares_storage, uninitialized
from ac_compile.eager import generators
from ac_compile.eager.invocation import Invocation, Operand, find

_clock = itertools.count()


class Result(Operand):
    """One reader's view of a storage that a step fills."""

    __slots__ = ("layout", "output", "step", "tensor")

    def __init__(self, step: Step, output: int, layout: Layout) -> None:
        self.step: Step | None = step
        self.output = output
        self.layout = layout
        self.tensor: Tensor | None = None
        step.readers.append(weakref.ref(self))

    def read(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError(
                "An earlier backward failed while recomputing this tensor, and had freed its inputs. "
                "Run the forward again."
            )
        return self.tensor

    def evict(self) -> None:
        """Drop the value if it can be computed again."""
        if self.step is not None:
            self.tensor = None


@dataclass(frozen=True)
class Template(Operand):
    """Stands for an operand whose values do not matter, so that they are not recomputed."""

    layout: Layout
    device: torch.device

    def read(self) -> Tensor:
        return uninitialized(self.layout, self.device)


class Step:
    """One call of an operator. Its outputs are the tensors that it writes, then those that it returns."""

    __slots__ = ("default_dtype", "device", "grad_mode", "invocation", "readers", "sizes", "states", "time")

    def __init__(self, invocation: Invocation, states: generators.States) -> None:
        self.invocation = invocation
        self.states = states
        self.time = next(_clock)
        self.readers: list[weakref.ref[Result]] = []
        self.sizes: dict[int, int] = {}
        self.device: torch.device | None = None
        self.default_dtype = torch.get_default_dtype()
        self.grad_mode = torch.is_grad_enabled()  # Some kernels return a workspace only when it is on.

    def add_output(self, output: int, storage: UntypedStorage) -> None:
        self.sizes[output] = storage.nbytes()
        if storage.device.type != "cpu":
            self.device = storage.device

    def replay(self, *, for_good: bool) -> list[Result]:
        """Run again and return the readers served. After a replay `for_good` the step is unreachable."""
        invocation = self._take_operands(for_good)
        with self._original_settings():
            outputs = [*invocation.written(Tensor), *find(Tensor, [invocation.run()])]
        readers = [reader for reference in self.readers if (reader := reference()) is not None]
        storages = {output: self._checked_storage(outputs, output) for output in self.sizes}
        for reader in readers:
            reader.tensor = reader.layout.on(storages[reader.output])
            if for_good:
                reader.step = None
        return readers

    def _take_operands(self, for_good: bool) -> Invocation:
        tensors = {id(operand): operand.read() for operand in self.invocation.operands(Operand)}
        for result in self.invocation.operands(Result):
            if for_good:
                result.step = None
            if for_good or result.step is not None:
                result.tensor = None
        for operand in self.invocation.written(Operand):
            tensor = tensors[id(operand)]
            handed_over = isinstance(operand, Result) and operand.tensor is None
            if not handed_over or shares_storage(tensor):
                tensors[id(operand)] = private_copy(tensor)
        return self.invocation.replacing(Operand, lambda operand: tensors[id(operand)])

    @contextlib.contextmanager
    def _original_settings(self) -> Iterator[None]:
        with contextlib.ExitStack() as settings:
            settings.enter_context(torch.set_grad_enabled(self.grad_mode))
            if self.device is not None:
                settings.enter_context(torch.accelerator.device_index(self.device.index))
            if self.states:
                settings.enter_context(generators.rewound(self.states))
            if self.default_dtype != torch.get_default_dtype():
                settings.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.default_dtype)
            yield

    def _checked_storage(self, outputs: list[Tensor], output: int) -> UntypedStorage:
        storage = outputs[output].untyped_storage()
        if storage.nbytes() != self.sizes[output]:
            raise RuntimeError(
                f"{self.invocation.op} gave {self.sizes[output]} bytes in the forward and {storage.nbytes()} "
                "when recomputed, so it depends on more than its arguments. Have the policy keep it."
            )
        return storage


def private_copy(tensor: Tensor) -> Tensor:
    """The same view of a copy of the whole storage."""
    storage = tensor.untyped_storage()
    return Layout.of(tensor).on(copy_bytes(storage, 0, storage.nbytes()))
