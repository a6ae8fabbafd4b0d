"""Living with AOTAutograd's and Inductor's caches.

A hit never calls the partitioner. So the outcome of planning is pickled into the cache entry, and
announces itself when that entry is unpickled.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..cost.scratch import kernel_settings
from ..joint._torch import aot
from ..joint._torch.symbols import declared_ranges
from ..plan import Plan
from ..recording import record


@dataclass
class Outcome:
    """What a compilation led to. Inductor's read-back corrects it before it is stored."""

    plan: Plan
    planned_peak: int
    """The planner's own figure."""
    held: int
    """Bytes held between the passes."""
    is_lowest: bool

    def __reduce__(self) -> tuple[Callable[..., Outcome], tuple[object, ...]]:
        return _restore, tuple(vars(self).values())


class NoBackward:
    """Stands in for an Outcome in the entry of a graph that needs none, so that silence means a lost one."""

    def __reduce__(self) -> tuple[Callable[..., NoBackward], tuple[object, ...]]:
        return announce_no_backward, ()


def announce_no_backward() -> NoBackward:
    if (heard := _listener.get()) is not None:
        heard.append(None)
    return NoBackward()


_listener: ContextVar[list[Outcome | None] | None] = ContextVar("ac_compile_listener", default=None)
_unconfirmed: ContextVar[tuple[object, Plan] | None] = ContextVar("ac_compile_unconfirmed", default=None)


@contextmanager
def listening() -> Iterator[list[Outcome | None]]:
    """Collects outcomes, new or restored. The last one is that of the graph that was compiled."""
    heard: list[Outcome | None] = []
    token = _listener.set(heard)
    try:
        yield heard
    finally:
        _listener.reset(token)


def announce(outcome: Outcome) -> None:
    if (heard := _listener.get()) is not None:
        heard.append(outcome)
        return
    # An entry is unpickled before its guards are checked, so a later plan may replace it.
    compilation, earlier = aot.current_compile(), _unconfirmed.get()
    record(
        outcome.plan,
        earlier[1] if earlier and compilation is not None and earlier[0] is compilation else None,
    )
    _unconfirmed.set((compilation, outcome.plan))


def _restore(plan: Plan, planned_peak: int, held: int, is_lowest: bool) -> Outcome:
    announce(outcome := Outcome(plan, planned_peak, held, is_lowest))
    return outcome


def environment_key() -> str:
    """Changes with our code, the settings that kernels' scratch space depends on, and marked sizes."""
    return f"{_source_hash()} {kernel_settings()} {declared_ranges()}"


@cache
def _source_hash() -> str:
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h", ".cpp")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
