"""The modules and parameters behind what is compiled.

A function's are found by following its references: what it is bound to, its closure, the globals that it
names and its arguments. Parameters that a step turns out to use are added. All are held weakly, and are
looked for again only when a step does something new.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, compress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..cost.devices import main_device
from ..integrations.engines import Engine, engine_of
from ..second_order.source import closed_over, with_nested
from ..segments.blocks import outermost
from ..watch import parallel

T = TypeVar("T")
# A method's trainer's dict's model is three references away. The search is brief, as a data set may be near.
FURTHEST, MOST_OBJECTS, MOST_ITEMS = 4, 4000, 256


class Models:
    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target
        self._given: list[weakref.ref[nn.Module]] = []
        self._used: dict[int, weakref.ref[Tensor]] = {}
        self._input_device = torch.device("cpu")
        self.engine: Engine | None = None
        self.generation = 0
        """Goes up each time that they are looked for."""

    def meet(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before each call."""
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        if not self.generation or given != _alive(self._given) or self._has_moved():
            self._given = _weakly(given)
            self._input_device = main_device(_referred((args, kwargs), Tensor))
            self.refreshed()

    def refreshed(self) -> Models:
        found = list(_referred((self._target, _alive(self._given)), (nn.Module, nn.Parameter)))
        modules = [each for each in found if isinstance(each, nn.Module)]
        self._roots = _weakly(outermost(modules))
        owned = (parameter for root in self.roots for parameter in root.parameters())
        loose = (each for each in found if isinstance(each, nn.Parameter))
        self._modules = _weakly(self.modules())
        self.engine = engine_of(_alive(self._modules))
        # FSDP's gathered parameters are used too, but only its shards last.
        self.is_sharded = any(map(parallel.is_sharded, self.roots))
        used = [] if self.is_sharded else _alive(self._used.values())
        known = {id(parameter): parameter for parameter in (*owned, *loose)}
        parameters, self._known = (
            (known | {id(parameter): parameter for parameter in used}).values(),
            len(known),
        )
        self._parameters = _weakly(parameters)
        self._first = [(weakref.ref(first), first.device) for first in list(parameters)[:1]]
        self.device = main_device(parameters)
        if self.device.type == "cpu":
            self.device = self._input_device
        self.generation += 1
        return self

    @property
    def roots(self) -> list[nn.Module]:
        """Those that no other contains."""
        return _alive(self._roots)

    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for root in self.roots for module in root.modules()))

    def parameters(self) -> list[Tensor]:
        return _alive(self._parameters)

    def trained(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def notice(self, used: list[Tensor]) -> None:
        self._used |= {id(parameter): weakref.ref(parameter) for parameter in used}

    def stashed(self) -> list[Any]:
        """What a forward may have left on a module."""
        # A deep model has tens of thousands of attributes, so no line of Python runs for each.
        values = list(chain.from_iterable(vars(module).values() for module in _alive(self._modules)))
        kinds = list(map(type, values))
        wanted = {kind for kind in set(kinds) if issubclass(kind, (Tensor, list, tuple))}
        return list(compress(values, map(wanted.__contains__, kinds)))

    def modes(self) -> Hashable:
        """What changes a step's graphs or its gradients, besides its arguments."""
        roots = self.roots
        trained = sum(parameter.requires_grad for parameter in self.parameters()[: self._known])
        return (
            *(root.training for root in roots),
            torch.is_autocast_enabled(self.device.type),
            trained,
            self.is_under_fsdp_no_sync(),
        )

    def is_under_fsdp_no_sync(self) -> bool:
        """Asking FSDP walks every module, so only a sharded model is asked."""
        return self.is_sharded and not all(map(parallel.syncs_gradients, self.roots))

    def _has_moved(self) -> bool:
        return any((first := reference()) is None or first.device != then for reference, then in self._first)


def _referred(start: Any, kinds: Any) -> Iterator[Any]:
    """Objects of these kinds, the nearest first."""
    waiting, seen = deque([(start, -1)]), set[int]()
    while waiting and len(seen) < MOST_OBJECTS:
        value, distance = waiting.popleft()
        if isinstance(value, str | int | float | None) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            yield value
        elif distance < FURTHEST:
            waiting += ((inner, distance + 1) for inner in _references(value))


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return () if len(value) > MOST_ITEMS else value.values() if isinstance(value, dict) else value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.FunctionType):
        named = map(value.__globals__.get, _names(value.__code__))
        return *closed_over(value).values(), *(value.__defaults__ or ()), *named
    if isinstance(value, type | types.ModuleType | Tensor | nn.Module):
        return ()
    return list(getattr(value, "__dict__", {}).values())


def _names(code: types.CodeType) -> list[str]:
    return [name for each in with_nested(code) for name in each.co_names]


def _weakly(values: Iterable[T]) -> list[weakref.ref[T]]:
    return list(map(weakref.ref, values))


def _alive(references: Iterable[weakref.ref[T]]) -> list[T]:
    return [value for reference in references if (value := reference()) is not None]
