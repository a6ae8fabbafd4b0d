"""The functions through which Dynamo enters a model or a block. A graph's role is read from its frame's name.

Dynamo keeps its graphs, counts its recompiles and learns which sizes vary by code object. So each compiled
call, and each kind of block in it, has a copy of its own.
"""

from __future__ import annotations

import enum
import random
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ..graph import with_own_cache
from ..segments import dynamo
from ..segments.blocks import Block, Standing
from ..segments.graphs import Role

Frame = Callable[..., Any]
MODEL_FRAME, BLOCK_FRAME, LONE_FRAME = "ac_compile_model", "ac_compile_block", "ac_compile_module"
GRADIENT_FRAME = "ac_compile_gradient"
_ROLES = {MODEL_FRAME: Role.MODEL, BLOCK_FRAME: Role.BLOCK}


class Traced(enum.Enum):
    NOT_WHOLE = enum.auto()
    """Is returned in place of a block's result. Nothing has run."""
    NOT_YET = enum.auto()
    """The same, for one that can be compiled."""


class Sized(Exception):
    """Is raised in place of running a graph that was traced only to learn its peak."""

    def __init__(self, peak: int | None) -> None:
        self.peak = peak


class Apart:
    """The frame of a kind of block that eager code calls. Each method is a way to enter it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.may_be_marked = options.get("dynamic") is None
        frame = with_own_cache(_enter_apart, BLOCK_FRAME)
        self._compiling, self._serving = torch.compile(frame, **options), dynamo.without_compiling(frame)

    def compile(self, *call: Any) -> Any:
        return self._compiling(*call, False)

    def serve(self, *call: Any) -> Any:
        """NOT_WHOLE, unless it has a graph for this call."""
        return self._serving(*call, False)

    def peak_of(self, *call: Any) -> int | None:
        """The trace is for this alone. But it shows Dynamo these sizes, so that it knows which vary later."""
        state = random.getstate()  # Dynamo's code draws Python's random numbers before its graph.
        try:
            self._compiling(*call, True)
        except Sized as sized:
            return sized.peak
        finally:
            random.setstate(state)
        return None


class BlockFrames:
    """Made as they are needed. Equal blocks share one, and so share its graphs."""

    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are torch.compile's."""
        self._options = options
        self._frames: dict[object, Frame] = {}
        self._apart: dict[object, Apart] = {}

    def apart(self, block: Block) -> Apart:
        if block.kind not in self._apart:
            self._apart[block.kind] = Apart(self._options)
        return self._apart[block.kind]

    def whole(self, block: Block) -> Frame:
        if block.standing is Standing.NAMED and self._options.get("fullgraph"):
            return self.in_pieces(block)
        return self._frame(block, _enter_if_whole, BLOCK_FRAME)

    def in_pieces(self, block: Block) -> Frame:
        return self._frame(block, _enter, BLOCK_FRAME)

    def lone(self, block: Block) -> Frame:
        """It may well hold the loss."""
        return self._frame(block, _enter, LONE_FRAME)

    def _frame(self, block: Block, function: Frame, name: str) -> Frame:
        is_named = block.standing is Standing.NAMED
        key = type(block.module()) if is_named else block.kind, function, name
        if key not in self._frames:
            frame = with_own_cache(function, name)
            is_strict = is_named and self._options.get("fullgraph")
            self._frames[key] = torch.compile(frame, **self._options) if is_strict else frame
        return self._frames[key]


def role_of(code: CodeType) -> Role:
    return _ROLES.get(_name_without_serial(code), Role.OTHER)


def name_of_frame(code: CodeType, entered: Block | None) -> str:
    """For messages."""
    if _name_without_serial(code) in (BLOCK_FRAME, LONE_FRAME) and entered:
        return entered.name
    if role_of(code) is Role.MODEL:
        return "the function"
    if _name_without_serial(code) == GRADIENT_FRAME:
        return "the gradient of a graph"
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _name_without_serial(code: CodeType) -> str:
    return code.co_name.rpartition("_")[0]


def _enter(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo's module paths begin with the first argument, and plans leave out one of this name."""
    return fn(*args, **kwargs)


def _enter_if_whole(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _only_inlined(fn, args, kwargs)


def _enter_apart(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any], is_for_sizing: bool) -> Any:
    if is_for_sizing:  # Dynamo guards on it.
        return [_only_inlined(fn, args, kwargs)]
    return _only_inlined(fn, args, kwargs)


@dynamo.never_a_frame
def _only_inlined(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its caller is a frame, so it runs as Python only if Dynamo has failed to inline it."""
    if not torch.compiler.is_dynamo_compiling():
        return Traced.NOT_WHOLE
    return fn(*args, **kwargs)
