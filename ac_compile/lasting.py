"""Changes to the process that all threads see, and that must not outlive the calls that need them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class WhileNeeded:
    """Holds `change` from the start of the first of some overlapping `with` blocks to the end of the last."""

    def __init__(self, change: Callable[[], AbstractContextManager[None]]) -> None:
        self._change, self._undo = change, ExitStack()
        self._lock, self._users = threading.RLock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@WhileNeeded
@contextmanager
def no_full_collections() -> Iterator[None]:
    """Each walks all of torch and of the graphs, and finds little. They took a sixth of a large search."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
