"""Notices that a step has several training graphs, each under a budget of its own."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ._torch.dynamo import is_tracing


class OverlapWarning:
    """Warns once, when a graph runs while another still waits for its backward."""

    _waiting: Callable[[], object]

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._has_warned = False
        self._clear()

    def watching(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            if self._has_warned or is_tracing():
                return run(*args)
            if self._waiting() is not None:
                self._warn()
            results = run(*args)
            self._wait_for(results, args)
            return results

        return watched

    def _wait_for(self, results: Sequence[Any], args: Sequence[Any]) -> None:
        made = (x for x in results if isinstance(x, Tensor) and not any(x is arg for arg in args))
        if (node := next((x.grad_fn for x in made if x.grad_fn is not None), None)) is not None:
            # The node owns its hook, so the hook dies with a graph that is dropped without a backward.
            def hook(_: object) -> None:
                self._clear()

            node.register_prehook(hook)
            self._waiting = weakref.ref(hook)

    def _clear(self) -> None:
        self._waiting = lambda: None

    def _warn(self) -> None:
        self._has_warned = True
        warnings.warn(
            "A second training graph ran before the first one's backward. The budget of ac_compile.backend() "
            "is per graph, so together they can exceed it. For one budget across graph breaks, blocks, DDP "
            "and FSDP2, use ac_compile.compile(model, budget).",
            stacklevel=2,
        )
