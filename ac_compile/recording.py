"""record_plans: collecting the Plan of each graph that runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .plan import Plan

log = logging.getLogger("ac_compile")
_recorders: ContextVar[tuple[list[Plan], ...]] = ContextVar("ac_compile_recorders", default=())


@contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """A context manager that collects the `Plan` of each training graph that runs inside it, once each.

    Example:
        >>> model = ac_compile.compile(torch.nn.Linear(8, 8), "1MiB", compiler="aot_eager")
        >>> with ac_compile.record_plans() as plans:
        ...     model(torch.randn(4, 8)).sum().backward()
        >>> plans[0].peak <= 2**20
        True
    """
    plans: list[Plan] = []
    token = _recorders.set((*_recorders.get(), plans))
    try:
        yield plans
    finally:
        _recorders.reset(token)


def record(plan: Plan, instead_of: Plan | None = None) -> None:
    for plans in _recorders.get():
        plans[:] = [seen for seen in plans if seen is not instead_of]
        if not any(seen is plan for seen in plans):
            plans.append(plan)
