"""Compiled code, and keeping what is known of it through AOTAutograd's cache.

A hit never calls the partitioner. So the `Code`, less what runs, is pickled into the cache entry, and
announces itself when that entry is unpickled. A graph with no backward has one too, so silence means that
it was lost.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..cost.scratch import kernel_settings
from ..joint import declared_ranges
from ..plan import NOTHING, Plan
from ..recording import record
from ._torch import aot
from .limits import Cost


@dataclass(eq=False)
class Code:
    """One graph, compiled on one plan."""

    plan: Plan = NOTHING
    cost: Cost = field(default=Cost(0, 0, 0.0))
    """Under Inductor, as read back."""
    planned: Cost = field(default=Cost(0, 0, 0.0))
    is_last_resort: bool = True
    """Asking the planner for less would not help."""
    has_backward: bool = False
    run: Any = None
    conditions: tuple[Any, ...] = ()
    """On the sizes of a call, beyond Dynamo's own guards."""
    spared: frozenset[int] = frozenset()
    """The outputs that its backward takes no gradient for."""

    def __reduce__(self) -> tuple[Callable[..., Code], tuple[object, ...]]:
        return _restore, (self.plan, self.cost, self.planned, self.is_last_resort, self.has_backward)


_listener: ContextVar[list[Code] | None] = ContextVar("ac_compile_listener", default=None)
_unconfirmed: ContextVar[tuple[object, Plan] | None] = ContextVar("ac_compile_unconfirmed", default=None)


@contextmanager
def listening() -> Iterator[list[Code]]:
    """Collects what is announced, new or restored. The last is for the graph that was compiled."""
    heard: list[Code] = []
    token = _listener.set(heard)
    try:
        yield heard
    finally:
        _listener.reset(token)


def publish(code: Code) -> None:
    aot.attach_to_cache_entry(code)
    _announce(code)


def _announce(code: Code) -> None:
    if (heard := _listener.get()) is not None:
        heard.append(code)
    elif code.has_backward:
        # A bare Partitioner's. An entry is unpickled before its guards are checked, so another may follow.
        compilation, earlier = aot.current_compile(), _unconfirmed.get()
        is_second = earlier and compilation is not None and earlier[0] is compilation
        record(code.plan, earlier[1] if earlier and is_second else None)
        _unconfirmed.set((compilation, code.plan))


def _restore(*fields: Any) -> Code:
    _announce(code := Code(*fields))
    return code


def environment_key() -> str:
    """Changes with our code, the settings that kernels' scratch space depends on, and marked sizes."""
    return f"{_source_hash()} {kernel_settings()} {declared_ranges()}"


@cache
def _source_hash() -> str:
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h", ".cpp")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
