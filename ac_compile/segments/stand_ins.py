"""Callables that take the place of a module's own for the length of a compiled call.

Calls in several threads share one, which stays until the last of them ends. It does nothing in a thread that
is not inside such a call, and a copy or a pickle that is made meanwhile has the original.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

Self = TypeVar("Self", bound="StandIn")
_lock = threading.Lock()
# Dynamo guards on which object it is, so each call puts in the same one. Between calls it holds nothing.
_made: WeakKeyDictionary[nn.Module, dict[tuple[type, str], Any]] = WeakKeyDictionary()


class StandIn:
    """A subclass gives it a `__call__`. Any other attribute is the original's."""

    original: Callable[..., Any]
    _replaced: dict[str, Any]
    """What the module itself had under that name, if anything."""
    _users: int = 0
    may_be_wrapped = True
    """What takes its place during a call may go on calling it, so it cannot be put in again on top."""

    @classmethod
    def install(cls: type[Self], module: nn.Module, name: str, cleanup: ExitStack, **state: Any) -> Self:
        own = vars(module)
        with _lock:
            made = _made.setdefault(module, {})
            stand_in = made.get((cls, name))
            if stand_in is None or own.get(name) is not stand_in:
                if stand_in is None or (vars(stand_in) and cls.may_be_wrapped):
                    stand_in = made[cls, name] = cls()
                original, replaced = getattr(module, name), {name: own[name]} if name in own else {}
                stand_in.set(original=original, __wrapped__=original, _replaced=replaced, **state)
                own[name] = stand_in
            stand_in.set(_users=stand_in._users + 1)
        cleanup.callback(stand_in._leave, own, name)
        return stand_in

    def set(self, **state: Any) -> None:
        vars(self).update(state)

    def _leave(self, own: dict[str, Any], name: str) -> None:
        with _lock:
            self.set(_users=self._users - 1)
            # The step may have put something else there, as switching checkpointing on does.
            if not self._users and own.get(name) is self:
                del own[name]
                own.update(self._replaced)
                vars(self).clear()

    def __getattr__(self, name: str) -> Any:
        """As with `forward.enabled` under `checkpoint_module`."""
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)
