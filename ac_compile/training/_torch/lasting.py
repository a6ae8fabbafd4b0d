"""Changes to torch that all threads see, and that must not outlive the calls that need them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class WhileNeeded:
    """Holds `change` from the start of the first of some overlapping `with` blocks to the end of the last."""

    def __init__(self, change: Callable[[], AbstractContextManager[None]]) -> None:
        self._change, self._undo = change, ExitStack()
        self._lock, self._users = threading.Lock(), 0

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
