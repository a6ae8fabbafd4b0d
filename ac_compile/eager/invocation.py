"""An operator with its arguments, and the base of the modes that intercept them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ._torch.dispatch import DispatchMode, runs_uncompiled
from ._torch.operators import Operator, Traits, traits_of
from ._torch.tensors import dispatches_to_subclass

_Leaf = TypeVar("_Leaf")


class Operand:
    """Takes a tensor's place in a recorded invocation."""

    __slots__ = ("__weakref__",)

    def read(self) -> Tensor:
        raise NotImplementedError

    def release(self, for_good: bool) -> None:
        """Its entry has read it, for the last time if `for_good`."""


def find(kind: type[_Leaf], values: Iterable[Any]) -> list[_Leaf]:
    """The instances of `kind` among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += find(kind, value)
    return found


def _replace(kind: type[_Leaf], convert: Callable[[_Leaf], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return convert(value)
    return [_replace(kind, convert, item) for item in value] if isinstance(value, (list, tuple)) else value


class Invocation(NamedTuple):
    op: Operator
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def argument(self, name: str) -> Any:
        return self.traits.argument(name, self.args, self.kwargs)

    def operands(self, kind: type[_Leaf]) -> list[_Leaf]:
        return find(kind, (*self.args, *self.kwargs.values()))

    def written(self, kind: type[_Leaf]) -> list[_Leaf]:
        return find(kind, map(self.argument, self.traits.written)) if self.traits.written else []

    def without_running_statistics(self) -> Invocation:
        """A batch norm in training gives the same results without them. Anything else is returned as is."""
        if not (self.traits.tracks_statistics and self.argument("training")):
            return self
        pairs = zip(self.traits.parameters, self.args, strict=False)
        return self._replace(
            args=tuple([None if name in self.traits.written else arg for name, arg in pairs])
        )

    def replacing(self, kind: type[_Leaf], convert: Callable[[_Leaf], Any]) -> Invocation:
        args = tuple([_replace(kind, convert, value) for value in self.args])
        kwargs = {name: _replace(kind, convert, value) for name, value in self.kwargs.items()}
        return Invocation(self.op, self.traits, args, kwargs)


class Interceptor(DispatchMode):
    """Sees each operator on ordinary tensors. A wrapper subclass such as DTensor unwraps first."""

    @runs_uncompiled
    def __torch_dispatch__(
        self,
        op: Operator,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        invocation = Invocation(op, traits_of(op), args, kwargs or {})
        if types and dispatches_to_subclass(types):
            self.before_unwrapping(invocation)
            return NotImplemented
        return invocation.run() if invocation.traits.is_bookkeeping else self.intercept(invocation)

    def intercept(self, invocation: Invocation) -> Any:
        """Run the operator and return its result."""
        raise NotImplementedError

    def before_unwrapping(self, invocation: Invocation) -> None:
        """Called with an operator that a subclass is about to handle."""
