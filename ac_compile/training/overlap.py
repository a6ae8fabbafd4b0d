"""Notices that a step has several training graphs, each under a budget of its own."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from ..watch import Pending, watching


class OverlapWarning:
    """Warns once, when a graph runs while another still waits for its backward."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._has_warned = False
        self._waiting = Pending()

    def watching(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            if self._has_warned or watching.is_tracing():
                return run(*args)
            if self._waiting:
                self._warn()
            results = run(*args)
            self._waiting = Pending(results, args)
            return results

        return watched

    def _warn(self) -> None:
        self._has_warned = True
        warnings.warn(
            "A second training graph ran before the first one's backward. The budget of ac_compile.backend() "
            "is per graph, so together they can exceed it. For one budget across graph breaks, blocks, DDP "
            "and FSDP2, use ac_compile.compile(function, budget).",
            stacklevel=2,
        )
