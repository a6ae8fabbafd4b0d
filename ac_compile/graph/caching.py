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
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import sympy

from ..cost.scratch import kernel_settings
from ..inductor import Gauge, Totals
from ..joint import declared_ranges
from ..plan import NOTHING, Plan
from ..recording import record
from ._torch import aot
from .limits import Cost
from .pick import Style
from .ranges import Caps, note_of_cap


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
    conditions: tuple[Any, ...] = ()
    """On the sizes of a call, beyond Dynamo's own guards."""
    gauge: Gauge | None = None
    style: Style = field(default_factory=Style)
    findings: Any = None
    """What its source wanted to know of the joint graph."""
    trace: str = ""
    """Names the tracing that it came from, and so the searches that were stored for that."""
    has_kernels: bool = True
    """Otherwise it was only read back. They are compiled if it runs after all, or by `complete`."""
    reread: dict[int, int] = field(default_factory=dict)
    """The saved tensors that are inputs for its repeats, by place, each with the first place that has it."""
    written: tuple[int, ...] = ()
    """The places of the inputs that its forward overwrites."""
    run: Any = None
    complete: Any = None
    detached: frozenset[int] = frozenset()
    """The outputs that its backward takes no gradient for."""
    at: Callable[[Caps], Code | None] = field(default=lambda caps: None)
    """The same code with its figures for other sizes, if it serves them and they can be told."""

    def __reduce__(self) -> tuple[Callable[..., Code], tuple[object, ...]]:
        kept = takewhile(lambda each: each.name != "run", fields(self))
        return _restore, tuple(getattr(self, each.name) for each in kept)

    def serves(self, caps: Caps) -> bool:
        return all(each.subs(caps) != sympy.false for each in self.conditions)

    def resized(self, made_for: Caps, caps: Caps, totals: Totals) -> Code:
        old = dict(made_for)
        moved = {note_of_cap(symbol, old.get(symbol, 0)): note_of_cap(symbol, cap) for symbol, cap in caps}
        origin = ", ".join(f"{symbol} = {old[symbol]}" for symbol, _ in caps if symbol in old)
        notes = *(moved.get(note, note) for note in self.plan.notes), f"its tensors are listed for {origin}"
        plan = replace(self.plan, peak=totals.peak, notes=notes)
        return replace(self, plan=plan, cost=replace(self.cost, **totals._asdict()))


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


def _restore(*values: Any) -> Code:
    _announce(code := Code(*values))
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
