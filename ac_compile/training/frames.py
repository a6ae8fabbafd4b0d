"""The functions through which Dynamo enters a model or a block. A graph's role is read from its frame's name.

Dynamo keeps its graphs, counts its recompiles and learns which sizes vary by code object. So each compiled
call, and each kind of block in it, has a copy of its own.
"""

from __future__ import annotations

import enum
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
_ROLES = {MODEL_FRAME: Role.MODEL, BLOCK_FRAME: Role.BLOCK}


class Traced(enum.Enum):
    NOT_WHOLE = enum.auto()
    """Is returned in place of a block's result. Nothing has run."""


class BlockFrames:
    """Made as they are needed. Equal blocks share one, and so share its graphs."""

    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are torch.compile's."""
        self._options = options
        self._frames: dict[object, Frame] = {}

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
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _name_without_serial(code: CodeType) -> str:
    return code.co_name.rpartition("_")[0]


def _enter(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo's module paths begin with the first argument, and plans leave out one of this name."""
    return fn(*args, **kwargs)


def _enter_if_whole(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _only_inlined(fn, args, kwargs)


@dynamo.never_a_frame
def _only_inlined(fn: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its caller is a frame, so it runs as Python only if Dynamo has failed to inline it."""
    if not torch.compiler.is_dynamo_compiling():
        return Traced.NOT_WHOLE
    return fn(*args, **kwargs)
