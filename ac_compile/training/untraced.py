"""Repeating code that Dynamo cannot trace: recurrent layers, disabled methods, and blocks with breaks.

Each call of it is a stretch of the step, which either keeps what it saves or makes it again in the backward.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..eager import dispatch, generators, tape_region
from ._torch import dynamo, watching
from .breaks import TracedBlock
from .huggingface import is_checkpointed
from .stand_ins import ORIGINAL, StandIn, block_frame
from .step import Shares, current

_block_numbers = itertools.count()


class _Untraced(StandIn):
    block: nn.Module | None = None
    shares: Shares | None = None
    can_repeat = True

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self._is_a_stretch():
            return self._run(args, kwargs)
        return self.original(*args, **kwargs)

    @dispatch.runs_uncompiled
    def _is_a_stretch(self) -> bool:
        step = current.get()
        if step is None or step.survey is None or step.is_in_stretch:
            return False
        return self.can_repeat and torch.is_grad_enabled() and not watching.has_saved_tensor_hooks()

    @dispatch.runs_uncompiled
    def _is_checkpointed(self) -> bool:
        return is_checkpointed(self.block)

    @dispatch.runs_uncompiled
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, plainly = current.get(), partial(self.original, *args, **kwargs)
        assert step is not None
        drawn = generators.states_for([*args, *kwargs.values()]) if self.shares is None else []
        step.is_in_stretch = True
        try:
            result, shares = step.run_stretch(plainly, partial(self._repeating, args, kwargs), self.shares)
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):  # As torch.func's transforms say.
                raise
            vars(self)["can_repeat"] = False
            generators.restore(drawn)
            return plainly()
        finally:
            step.is_in_stretch = False
        vars(self)["shares"] = shares
        return result

    def _repeating(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_save: Callable[[Tensor], None]
    ) -> Any:
        with tape_region(on_save, is_asked_for=self._is_checkpointed()):
            return self.original(*args, **kwargs)


class _Recurrent(_Untraced):
    """The tape cannot repeat cuDNN's kernel, nor a GRU's writes. torch's own Python is safe to run twice."""

    def _repeating(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_save: Callable[[Tensor], None]
    ) -> Any:
        listeners = [on_save]

        def run(*given: Any) -> Any:
            with watching.also_on_save(listeners.pop() if listeners else lambda _: None):
                return self.original(*given, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=self.draws)


class _Block(_Untraced):
    """One of a row. It is untraced if its caller is, or if the step's `Breaks` say so."""

    number: int
    row: range
    frame: Callable[..., Any]

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._is_a_stretch():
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
        # cuDNN keeps a dropout state of its own, which cannot be rewound.
        if type(module) in (nn.RNN, nn.LSTM, nn.GRU) and (
            not module.dropout or next(module.parameters()).is_cpu
        ):
            _Recurrent.install(module, "forward", draws=bool(module.dropout))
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
