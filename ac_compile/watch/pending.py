"""Whether a forward still waits for the backward that frees it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ..eager import dispatch, snapshot


class Pending:
    """True until a backward without `retain_graph` reaches these results, or they are all dropped."""

    def __init__(
        self,
        results: Iterable[Any] = (),
        given: Sequence[Any] = (),
        on_backward: Callable[[], None] = lambda: None,
    ) -> None:
        def reached(_: object) -> None:
            snapshot.unseal_for_backward()
            on_backward()
            self._is_freed = not dispatch.backward_retains_graph()

        self._is_freed = False
        made = (x for x in results if isinstance(x, Tensor) and not any(x is arg for arg in given))
        for node in {x.grad_fn for x in made if x.grad_fn is not None}:
            node.register_prehook(reached)
        # The nodes own the hook, so it dies with them.
        self._hook: Callable[[], object] = weakref.ref(reached)

    def __bool__(self) -> bool:
        return not self._is_freed and self._hook() is not None
