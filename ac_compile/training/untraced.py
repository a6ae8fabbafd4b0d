"""Repeating what Dynamo cannot trace: recurrent layers, disabled methods, blocks and regions with breaks.

Each call of it is a stretch of the step, which either keeps what it saves or makes it again in the backward.
The tape repeats its operators, so its Python runs once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..cost.calls import Call
from ..eager import dispatch, tape_region
from ..eager.policy import Policy
from ..eager.recorder import keep_what_may_have_state
from ..graph import selective_policy
from ._torch import dynamo, watching
from .breaks import TracedBlock
from .huggingface import is_checkpointed
from .reprieve import run_on_meta
from .stand_ins import ORIGINAL, StandIn, block_frame
from .step import current

_block_numbers = itertools.count()


@contextmanager
def checkpoint_region(context_fn: Callable[[], Any]) -> Iterator[None]:
    """In place of torch's eager checkpointing, which would run the region's Python twice."""
    forward_context, _ = context_fn()
    policy = None
    if selective := selective_policy(forward_context):
        policy, forward_context = partial(_ask, selective), nullcontext()
    step = current.get()
    with (
        step.stretch(policy) if step and _can_start_a_stretch() else _always_repeated(policy),
        forward_context,
    ):
        yield


@contextmanager
def _always_repeated(policy: Policy | None) -> Iterator[None]:
    step = current.get()
    apart: AbstractContextManager[None] = step.survey.apart() if step and step.survey else nullcontext()
    with apart, watching.allowing_transforms, tape_region(policy):
        yield


def _ask(selective: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return selective(_PolicyContext(Call.made(op, args, kwargs, [], False)), op, *args, **kwargs)


class _PolicyContext:
    """Like `SelectiveCheckpointContext`. The tape asks before the operator runs."""

    is_recompute = False

    def __init__(self, call: Call) -> None:
        self._call = call

    @cached_property
    def op_output(self) -> Any:
        return run_on_meta(self._call)


@dispatch.runs_uncompiled
def _can_start_a_stretch() -> bool:
    step = current.get()
    if step is None or step.survey is None or step.is_in_stretch:
        return False
    return dispatch.can_hook_saved_tensors() and not watching.has_saved_tensor_hooks()


class _Untraced(StandIn):
    block: nn.Module | None = None

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _can_start_a_stretch():
            return self._run(args, kwargs)
        return self.original(*args, **kwargs)

    @dispatch.runs_uncompiled
    def _is_checkpointed(self) -> bool:
        return is_checkpointed(self.block)

    @dispatch.runs_uncompiled
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = current.get()
        assert step is not None
        with step.stretch(None if self._is_checkpointed() else keep_what_may_have_state):
            return self.original(*args, **kwargs)


class _Block(_Untraced):
    """One of a row. It is untraced if its caller is, or if the step's `Breaks` say so."""

    number: int
    row: range
    frame: Callable[..., Any]

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _can_start_a_stretch():
            return self.original(*args, **kwargs)
        step = current.get()
        assert step and step.survey and step.breaks
        if dynamo.is_off() or self.number in step.breaks.untraced:
            return self._run(args, kwargs)
        start = len(step.survey.events), len(step.calls), step.eager_bytes
        if self._is_checkpointed():
            result = self.frame(self._whole_or_untraced, args, kwargs)
        else:
            result = self.original(*args, **kwargs)
        self._note(*start, (result, args, kwargs))
        return result

    @dynamo.never_a_frame
    def _whole_or_untraced(self, /, *args: Any, **kwargs: Any) -> Any:
        """Its caller is a frame, so it runs as Python only if Dynamo has failed to inline it."""
        if not torch.compiler.is_dynamo_compiling():
            step = current.get()
            assert step and step.breaks
            if step.breaks.may_switch:
                step.breaks.untraced |= {self.number}
                result = self._run(args, kwargs)
                step.breaks.checkpointed += [stretch.saved for stretch in step.stretches[-1:]]
                return result
        return self.original(*args, **kwargs)

    @dispatch.runs_uncompiled
    def _note(self, first_event: int, first_call: int, eager_before: int, reached: Any) -> None:
        step = current.get()
        assert step and step.survey and step.breaks
        if step.routes or self.number in step.breaks.untraced:
            return
        calls, costs = step.calls[first_call:], [code.cost for code in step.codes[first_call:]]
        eager, handed_on = step.eager_bytes - eager_before, step.survey.made_since(first_event, reached)
        block = TracedBlock(self.number, self.row, calls, costs, eager, handed_on)
        step.breaks.note(block, step.eager_bytes + sum(code.cost.held for code in step.codes))


def mark_untraced(roots: list[nn.Module]) -> None:
    """If an untraced method may call blocks, those are the stretches, and one at a time is made again."""
    rows = [row for root in roots for row in _rows_in(root)]
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        if type(module) in (nn.RNN, nn.LSTM, nn.GRU):
            _Untraced.install(module, "forward")
        names = list(_disabled_methods(module))
        rows += (inner := _rows_in(module) if names else [])
        for name in () if inner else names:
            _Untraced.install(module, name)
    for row in rows:
        numbers, frame = list(itertools.islice(_block_numbers, len(row))), block_frame()
        for number, block in zip(numbers, row, strict=True):
            _Block.install(
                block,
                "forward",
                block=block,
                number=number,
                row=range(numbers[0], numbers[-1] + 1),
                frame=frame,
            )


def _disabled_methods(module: nn.Module) -> Iterator[str]:
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins")))
    for table in (vars(module), *map(vars, own)):
        for name, value in list(table.items()):
            is_method = isinstance(value, FunctionType) and not name.startswith(("__", "_compiled_call"))
            if is_method and dynamo.is_disabled(value) and not hasattr(value, ORIGINAL):
                yield name


def _rows_in(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost modules that stand in a row and have modules of their own."""
    children = list(module.children())
    blocks = [child for child in children if list(child.children())]
    is_row = isinstance(module, nn.ModuleList | nn.Sequential) and len(blocks) > 1
    if is_row and not any(isinstance(block, nn.ModuleList) for block in blocks):
        return [blocks]
    return [row for block in blocks for row in _rows_in(block)]
