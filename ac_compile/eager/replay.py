"""Recomputes a saved tensor when autograd asks for it."""

from __future__ import annotations

import contextlib
import weakref

from torch import Tensor

from ._torch import dispatch as eager_dispatch
from ._torch.tensors import shares_storage
from .entries import Entry, Result, private_copy
from .snapshot import Snapshot


class _Loans:
    """Values computed while the graph is retained. The graph outlives them, so they are dropped by hand."""

    def __init__(self) -> None:
        self.served: weakref.WeakSet[Result] = weakref.WeakSet()
        self._node: int | None = None
        self._read_by_node: list[Result] = []

    def note_read(self, result: Result) -> None:
        """A node may read a tensor twice, so it keeps what it has read until the next node reads."""
        node = eager_dispatch.backward_node_id()
        if node != self._node:
            while self._read_by_node:
                self._read_by_node.pop().evict()
        self._node = node
        self._read_by_node.append(result)

    def close(self) -> None:
        for result in self.served:
            result.evict()


# The engine's callback is what keeps an entry alive.
_loans_by_backward: weakref.WeakValueDictionary[int, _Loans] = weakref.WeakValueDictionary()


def value_of(result: Result) -> Tensor:
    backward = eager_dispatch.backward_id()
    if backward is None:  # Someone is looking at `grad_fn._saved_self`.
        with contextlib.closing(_Loans()) as loans:
            return _compute(result, loans)
    if not eager_dispatch.backward_retains_graph():
        return _compute(result, None)
    if backward not in _loans_by_backward:
        loans = _loans_by_backward[backward] = _Loans()
        eager_dispatch.call_after_backward(loans.close)
    loans = _loans_by_backward[backward]
    loans.note_read(result)
    return _compute(result, loans)


def _compute(result: Result, loans: _Loans | None) -> Tensor:
    if result.tensor is None:
        _run(_missing_entries(result), loans)
    # A hand-written backward may use a saved tensor as scratch space, and others still need the value.
    if eager_dispatch.inside_custom_backward() and shares_storage(result.read()):
        result.tensor = private_copy(result.read())
    return result.read()


def _missing_entries(wanted: Result) -> list[Entry]:
    """The entries between `wanted` and the values at hand, latest first."""
    entries: set[Entry] = set()
    results = [wanted]
    while results:
        result = results.pop()
        if result.tensor is None and result.entry is not None and result.entry not in entries:
            for entry in filter(None, (result.entry, result.entry.clone_before())):
                entries.add(entry)
                results += [operand for operand in entry.operands if isinstance(operand, Result)]
    return sorted(entries, key=lambda entry: entry.time, reverse=True)


def _run(entries: list[Entry], loans: _Loans | None) -> None:
    """Empties `entries` as it goes, so that each one's operands are freed as soon as it has run."""
    with contextlib.ExitStack() as cleanup:
        _gather_parameters(entries, cleanup)
        with eager_dispatch.as_inside_a_mode():
            while entries:
                if loans is None:
                    entries.pop().replay(for_good=True)
                else:
                    loans.served.update(entries.pop().replay(for_good=False))


def _gather_parameters(entries: list[Entry], cleanup: contextlib.ExitStack) -> None:
    for entry in reversed(entries):
        for operand in entry.operands:
            if isinstance(operand, Snapshot):
                operand.gather(cleanup)
