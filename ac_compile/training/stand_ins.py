"""Callables that take the place of a module's own, and differ from them only inside a compiled call.

They are put in once and stay, so no thread ever sees a model change under it. A copy or a pickle of the model
has the originals.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..eager import dispatch
from ..graph import with_own_cache
from ._torch import dynamo

MODEL_FRAME, BLOCK_FRAME = "ac_compile_model", "ac_compile_block"
ORIGINAL = "ac_compile_original"
"""The attribute by which a wrapper that `compile` made is known."""


@dataclass(frozen=True)
class Scope:
    """What a compiled call asks of the stand-ins."""

    has_budget: bool = False
    entries: dict[type, Callable[..., Any]] = field(default_factory=dict)
    """For each class of block, the function that equal blocks share their graphs through."""
    checkpointed: Callable[[], set[type]] = set
    """The classes of the layers that Transformers would checkpoint."""
    is_strict: bool = True
    """Whether running out of recompiles is an error."""
    number: int = 0
    on_break: Callable[[], None] = lambda: None
    """Is called before a model runs that is not one graph."""
    equal_blocks: int = 0
    """Each of the user's blocks is one of at least this many with its class and its parameters' shapes."""
    on_counter: Callable[[], None] = lambda: None
    """Is called when a frame is compiled in two calls in a row, for the same sizes."""
    on_switch: Callable[[], object] = lambda: None
    """Is called when Transformers' checkpointing has been turned on or off."""


scope: ContextVar[Scope | None] = ContextVar("ac_compile_scope", default=None)


@torch.compiler.assume_constant_result  # Graphs are kept apart by backend, so this needs no guard.
@dynamo.never_a_frame
def scope_has(what: str) -> bool:
    return bool(getattr(scope.get(), what, False))


@dispatch.runs_uncompiled
def note_break() -> None:
    if calling := scope.get():
        calling.on_break()


class StandIn:
    original: Callable[..., Any]

    def __init__(self, original: Callable[..., Any], **state: Any) -> None:
        vars(self).update(state, original=original, __wrapped__=original)

    @classmethod
    def install(cls, module: nn.Module, name: str, **state: Any) -> None:
        """Once, and beneath `Apart`, which has to be what a caller's graph stops at."""
        holder: object = module
        present = getattr(module, name)
        if isinstance(present, Apart) and cls is not Apart:
            holder, name, present = present, "original", present.original
        inner = present
        while isinstance(inner, StandIn) and type(inner) is not cls:
            inner = inner.original
        if type(inner) is not cls:
            vars(holder)[name] = cls(present, **state)

    def __getattr__(self, name: str) -> Any:
        """As with `forward.enabled` under `checkpoint_module`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


class Apart(StandIn):
    """A block's `forward`. It ends the caller's graph, and starts one that equal blocks share."""

    kind: type

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _apart(self, args, kwargs) if scope_has("entries") else self.original(*args, **kwargs)
        entry = (calling := scope.get()) and calling.entries.get(self.kind)
        return entry(self.original, args, kwargs) if entry else self.original(*args, **kwargs)


def block_frame() -> Callable[..., Any]:
    """A function that calls a block, and in which equal blocks share their graphs."""
    return with_own_cache(_enter_block, BLOCK_FRAME)


def _enter_block(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


@partial(torch.compiler.disable, recursive=False)
def _apart(block: Apart, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Breaks the graph. It is slow to call, so eager code does without it."""
    return block(*args, **kwargs)
