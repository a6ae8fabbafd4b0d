"""Keeps Dynamo's guards off a list that a step appends its metrics to.

Dynamo guards the length of any list that it touches, so `history.append(loss.item())` would compile the whole
frame, with the model inlined in it, again in every step. Here that `append` is a graph break instead.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinMethodType
from typing import Any

from torch._dynamo.source import LocalSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import UnknownVariable

from ...joint import leaves
from ...lasting import WhileNeeded

_LISTS, _GROWING = (list, deque), ("append", "extend")
_even_empty: ContextVar[bool | None] = ContextVar("ac_compile_logs", default=None)


@contextmanager
def unguarded_logs(even_empty: bool) -> Iterator[None]:
    """With `even_empty`, an empty list outside any module is taken for a log, which saves one compilation."""
    token = _even_empty.set(even_empty)
    try:
        with _logs_are_opaque:
            yield
    finally:
        _even_empty.reset(token)


@WhileNeeded
@contextmanager
def _logs_are_opaque() -> Iterator[None]:
    original = VariableBuilder.__call__

    def build(builder: Any, value: Any) -> Any:
        if _even_empty.get() is not None and (
            _is_append(value) or _is_log(value, builder.source, builder.tx.output)
        ):
            return _Opaque(source=builder.source)
        return original(builder, value)

    VariableBuilder.__call__ = build  # type: ignore[assignment]
    try:
        yield
    finally:
        VariableBuilder.__call__ = original  # type: ignore[method-assign]


class _Opaque(UnknownVariable):
    """Dynamo can pass it around, and breaks the graph to do anything else with it."""

    def python_type(self) -> type:
        return object


def _is_append(value: Any) -> bool:
    """It is on the stack when its argument breaks the graph, and is a new object each time."""
    return type(value) is BuiltinMethodType and type(value.__self__) in _LISTS and value.__name__ in _GROWING


def _is_log(value: Any, source: Any, output: Any) -> bool:
    """A list that is being appended to, outlives the call, and has no activations."""
    if type(value) not in _LISTS:
        return False
    tracer = output.current_tx
    nearby = tracer.instructions[max(tracer.instruction_pointer or 0, 1) - 1 :][:2]
    if not any(each.opname in ("LOAD_METHOD", "LOAD_ATTR") and each.argval in _GROWING for each in nearby):
        return False
    if value in output.side_effects or (
        isinstance(source, LocalSource) and not source.is_derefed_cell_contents
    ):
        return False
    if not value:  # One that a model's forward fills may be about to get activations.
        return bool(_even_empty.get()) and not tracer.nn_module_stack
    return not any(getattr(leaf, "requires_grad", False) for leaf in leaves(value[-1]))
