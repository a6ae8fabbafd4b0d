"""Runs a stack of sections, keeps only a few of their outputs, and makes the others again in the backward.

Autograd's graph is the usual one, so gradients flow as they always do. Only what it saves is boxed, and a box
on an output's memory holds that output's place in the stack instead. A section that runs again runs the same
code, from the same generator state.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..eager import generators, saved, tensors
from ..step import binomial
from .second_run import Arguments, arguments_for_replay

Run = Callable[[Sequence[Any]], Tensor]
STILL_HELD = (
    "This step may pass its budget: a block's input was to be dropped and recomputed, but something else "
    "holds it, such as an attribute of a custom Function's ctx. Use ctx.save_for_backward there."
)


@dataclass(eq=False)
class _Output:
    """It lives for as long as a box or a later output needs it."""

    value: Tensor | None
    before: _Output | None
    run: Run
    args: Arguments
    """With `before` itself in place of its value."""
    states: generators.States

    def restored(self, slots: int) -> Tensor:
        missing, earlier = [], self.lineage()
        while earlier and earlier[-1].value is None:
            missing.append(earlier.pop())
        free = slots - sum(output.value is not None for output in earlier)
        kept = binomial.kept_places(len(missing), max(free, 1))
        value = earlier[-1].value if earlier else None
        for place, output in enumerate(reversed(missing), 1):
            value = output.made_from(value)
            output.value = value if place in kept else None
        assert value is not None
        return value

    def lineage(self) -> list[_Output]:
        found = [self]
        while before := found[-1].before:
            found.append(before)
        return found[::-1]

    def made_from(self, value: Tensor | None) -> Tensor:
        with generators.rewound(self.states):
            return self.run([value if isinstance(arg, _Output) else arg for arg in self.args()])


class _Box:
    def __init__(self, tensor: Tensor) -> None:
        self.opened: saved.Saved = saved.AsAutogradWould(tensor)
        self._storage: Callable[[], object] = lambda: None
        if tensor.layout is torch.strided:
            self._storage, self._view = weakref.ref(tensor.untyped_storage()), tensors.View.of(tensor)

    def stand_for(self, output: _Output, slots: int) -> None:
        """If it holds that output, or a view of it."""
        assert output.value is not None
        if self._storage() is output.value.untyped_storage():
            self.opened = partial(_view_of, output, self._view, slots)


def _view_of(output: _Output, view: tensors.View, slots: int) -> Tensor:
    return view.on(output.restored(slots).untyped_storage())


class Stack:
    """For one forward."""

    def __init__(self, length: int, slots: int) -> None:
        self._length, self._slots, self._place = length, slots, 0
        self._last: _Output | None = None
        self._boxes: list[_Box] = []
        self._dropped: Callable[[], object] = lambda: None

    def run(
        self, run: Run, args: Sequence[Any], handed: int | None, is_random: bool, again: Run | None = None
    ) -> Tensor:
        """The next section. `handed` is where the last one's output is among its arguments.

        `again` repeats it, if that is not for `run` to do.
        """
        if self._dropped() is not None:
            warnings.warn(STILL_HELD, stacklevel=2)
        given = arguments_for_replay([self._last if at == handed else arg for at, arg in enumerate(args)])
        states, boxes = generators.states_for(args) if is_random else [], []

        def pack(tensor: Tensor) -> _Box:
            boxes.append(_Box(tensor))
            return boxes[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.opened()):
            result = run(args)
        if last := self._last:
            for box in (*self._boxes, *boxes):
                box.stand_for(last, self._slots)
            if self._place not in binomial.kept_places(self._length, self._slots):
                self._dropped, last.value = weakref.ref(args[handed or 0].untyped_storage()), None
        self._place += 1
        # Autograd keeps the hook, and so its list, with each tensor that it has saved.
        self._boxes, boxes[:] = list(boxes), []
        self._last = _Output(tensors.detached(result), last, again or run, given, states)
        if self._place == self._length:
            self._last, self._boxes = None, []
        return result
