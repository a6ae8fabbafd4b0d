"""Reads a step's code, before it runs, for signs that it takes a gradient.

A graph can be differentiated twice only if it keeps its inputs, and that has to be settled before the first
graph runs. A false alarm costs a little memory. A miss is noticed in the backward, and is not repeated.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

NEAREST_CALLERS = 4
"""Of the user's frames. A training loop may take the gradient of what the compiled call returns."""
DEEPEST, MOST_FUNCTIONS = 8, 2000
_LIBRARIES = {*sys.stdlib_module_names, "ac_compile", "torch", "numpy", "scipy", "sympy", "transformers"}
_ENABLING = {"enable_grad", "set_grad_enabled"}
_TRANSFORMS = {"jacrev", "jacfwd", "grad_and_value"}


@dataclass(frozen=True)
class Usage:
    takes_gradients: bool = False
    enables_gradients: bool = False
    """It may take them under `no_grad` too, as when forces are evaluated."""


def usage_of(function: Any, modules: Iterable[torch.nn.Module]) -> Usage:
    """Of a call of `function` from the present stack."""
    inside = _Search([function, *modules]).codes()
    callers = _Search([], islice(_users_frames(), NEAREST_CALLERS)).codes()
    is_inside = any(_creates_graph(code) or _differentiates(code) for code in inside)
    enables = is_inside and any(_ENABLING.intersection(code.co_names) for code in inside)
    return Usage(is_inside or any(map(_creates_graph, callers)), enables)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _creates_graph(code: CodeType) -> bool:
    """A call's keywords are among the constants."""
    return any("create_graph" in (each if isinstance(each, tuple) else (each,)) for each in _texts(code))


def _texts(code: CodeType) -> Iterator[str | tuple[Any, ...]]:
    return (constant for constant in code.co_consts if isinstance(constant, str | tuple))


def _differentiates(code: CodeType) -> bool:
    names = set(code.co_names)
    return bool(names & _TRANSFORMS) or ("grad" in names and bool(names & {"autograd", "func"}))


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            yield frame
        frame = frame.f_back


class _Search:
    """Follows names: an attribute of anything that has been reached counts if any code so far names it."""

    def __init__(self, starts: list[Any], frames: Iterable[FrameType] = ()) -> None:
        self._waiting, self._seen = starts, dict[int, Any]()
        self._codes: list[CodeType] = []
        self._names = {"forward", "__call__"}
        self._namespaces: list[Mapping[str, Any]] = []
        for frame in frames:
            self._read(frame.f_code, frame.f_globals)

    def codes(self) -> list[CodeType]:
        for _ in range(DEEPEST):
            values, self._waiting = self._waiting, []
            for value in values:
                if id(value) not in self._seen and len(self._codes) < MOST_FUNCTIONS:
                    self._seen[id(value)] = value
                    self._visit(value)
            for namespace in self._namespaces:
                self._waiting += map(namespace.__getitem__, self._names.intersection(namespace))
        return self._codes

    def _visit(self, value: Any) -> None:
        kind = type(value)  # A lazy object may run code to say what it is an instance of.
        if kind is MethodType:
            self._waiting += value.__func__, value.__self__
        elif kind in (staticmethod, classmethod):
            self._waiting.append(value.__func__)
        elif kind is functools.partial:
            self._waiting += value.func, *value.args, *value.keywords.values()
        elif kind is FunctionType:
            self._waiting += closed_over(value).values()  # A library's decorator leads to the user's code.
            if str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
                self._read(value.__code__, value.__globals__)
        elif issubclass(kind, type):
            self._namespaces += (vars(each) for each in value.__mro__ if package_of(each) not in _LIBRARIES)
        elif kind is ModuleType:
            self._namespaces += [vars(value)] * (package_of(value) not in _LIBRARIES)
        elif package_of(kind) not in _LIBRARIES:
            self._waiting.append(kind)
            self._namespaces.append(getattr(value, "__dict__", {}))

    def _read(self, code: CodeType, variables: Mapping[str, Any]) -> None:
        for each in with_nested(code):
            self._codes.append(each)
            self._names.update(each.co_names)
            self._waiting += (variables[name] for name in each.co_names if name in variables)


def closed_over(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}
