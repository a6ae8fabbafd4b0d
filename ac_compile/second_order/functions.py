"""What a custom autograd Function reads besides its arguments.

Dynamo traces its backward with gradients off, so a second derivative through that would be silently wrong.
It is put into the graph as one call instead, which autograd then differentiates as it does in eager. Dynamo
cannot guard what it has not traced, so that is only done if all that it reads is found here.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .source import closed_over, package_of, with_nested

_PURE_PACKAGES = {"torch", "math", "operator", "_operator", "functools", "itertools", "builtins", "typing"}
_IMPURE_BUILTINS = {"print", "open", "globals", "vars", "eval", "exec", "setattr", "getattr", "__import__"}
_CONSTANTS = bool, int, float, complex, str, type(None), torch.dtype, torch.device
_METHODS = "forward", "setup_context", "backward", "jvp", "vmap"


class _Unguardable(Exception):
    pass


def guard_for(function: type, traced: Iterable[CodeType]) -> Callable[[], bool] | None:
    """It holds while `function` reads the same. Dynamo has yet to make the writes of the `traced` code."""
    reads = _Reads()
    try:
        reads.follow(function, set())
    except _Unguardable:
        return None
    written = {name for code in (*traced, *reads.codes) for name in _written_by(code)}
    return None if written & reads.constants else reads.are_unchanged


def _written_by(code: CodeType) -> set[str]:
    stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
    return {each.argval for each in dis.get_instructions(code) if each.opname in stores}


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


class _Reads:
    def __init__(self) -> None:
        self.codes: list[CodeType] = []
        self.constants: set[str] = set()
        self._values: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[tuple[int, frozenset[str]]] = set()

    def are_unchanged(self) -> bool:
        now = ((read(), then) for read, then in self._values)
        return all(new is old or (type(new) is type(old) and new == old) for new, old in now)

    def follow(self, value: Any, names: set[str]) -> None:
        """`names` are the attributes that the code which has it may read."""
        key = id(value), frozenset(() if isinstance(value, FunctionType) else names)
        if key in self._seen or _is_constant(value):
            return
        self._seen.add(key)
        if isinstance(value, FunctionType):
            self._follow_function(inspect.unwrap(value))
        elif (
            isinstance(value, ModuleType | type | BuiltinFunctionType) and package_of(value) in _PURE_PACKAGES
        ):
            return
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            inherited = set(dir(torch.autograd.Function))
            for name in {*_METHODS, *(names - inherited)}.intersection(dir(value)):
                self._read(name, partial(getattr, value, name, None), names)
        else:
            raise _Unguardable

    def _follow_function(self, function: FunctionType) -> None:
        if package_of(function) in _PURE_PACKAGES:
            return
        codes = list(with_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        loaded = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        has_effects = any(each.opname in ("STORE_GLOBAL", "IMPORT_NAME") for each in instructions)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if has_effects or loaded & _IMPURE_BUILTINS or not _is_constant(defaults):
            raise _Unguardable
        self.codes += codes
        for name in loaded.intersection(function.__globals__):
            self._read(name, partial(function.__globals__.get, name), names)
        for name in closed_over(function):
            self._read(name, partial(_cell, function, name), names)

    def _read(self, name: str, read: Callable[[], Any], names: set[str]) -> None:
        self._values.append((read, value := read()))
        if _is_constant(value):
            self.constants.add(name)
        self.follow(value, names)


def _cell(function: FunctionType, name: str) -> Any:
    return closed_over(function).get(name)
