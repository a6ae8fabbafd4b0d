"""A step that nothing foretold puts its uncompiled blocks on the tape, in case the budget needs the memory.

While the step is far below its budget, the tensors are held as well, and so nothing is repeated.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..cost.calls import Call, Layout
from ..eager import saved, tensors
from ..eager.invocation import find


class _Held:
    def __init__(self, tensor: Tensor, repeat: saved.Saved) -> None:
        self.tensor: Tensor | None = tensors.detached(tensor)
        self._version, self._repeat = tensors.version(tensor), repeat

    def __call__(self) -> Tensor:
        if self.tensor is not None and tensors.version(self.tensor) == self._version:
            return self.tensor
        return self._repeat()


class Holding:
    """The tensors that one step holds beside the tape. Ending it lets go of them all at once."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._held: weakref.WeakSet[_Held] = weakref.WeakSet()

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def hold(self, tensor: Tensor, repeat: saved.Saved) -> saved.Saved:
        if not self.is_on:
            return repeat
        self._held.add(held := _Held(tensor, repeat))
        return held

    def end(self) -> None:
        self.is_on = False
        for held in list(self._held):
            held.tensor = None
        self._held.clear()

    def held_by_nothing_else(self) -> list[UntypedStorage]:
        parts = (
            part
            for held in self._held
            if held.tensor is not None
            for part in tensors.plain_parts(held.tensor)
        )
        holders = Counter(part.untyped_storage() for part in parts)
        return [storage for storage, count in holders.items() if tensors.tensors_on(storage) == count]


def bytes_to_be_made(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """By an operator that is about to run. If that cannot be told, as much as it reads."""
    if getattr(op, "is_view", False):
        return 0
    operands = find(Tensor, [*args, *kwargs.values()])
    can_tell = op.namespace == "aten" and all(map(tensors.is_plain, operands))
    found = _bytes_of_results(Call.made(op, args, kwargs, [], False)) if can_tell else None
    return sum(p.nbytes for each in operands for p in tensors.plain_parts(each)) if found is None else found


def run_on_meta(call: Call) -> Any:
    def on_meta(value: Any) -> Any:
        if isinstance(value, Layout):
            return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    return call.map(on_meta).run()


@lru_cache(maxsize=1024)  # A recurrent layer makes the same few calls thousands of times.
def _bytes_of_results(call: Call) -> int | None:
    try:
        return sum(result.nbytes for result in find(Tensor, [run_on_meta(call)]))
    except (RuntimeError, ValueError, IndexError):  # Their sizes depend on data, or the call is wrong.
        return None
