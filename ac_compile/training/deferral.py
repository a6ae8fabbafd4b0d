"""Puts off compiling a block while it fits uncompiled, until calls like this one keep coming.

So the first loss comes at once, and by the time that a block is compiled Dynamo has seen which of its sizes
vary. A call that is seldom made, such as an epoch's last and smaller batch, never costs a compilation.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..eager.invocation import find
from .step import Step

WARM_UP, RECENT = 2, 20
"""A block is compiled once this many of the recent forwards have had no graph for it."""
MARGIN = 1.5
"""On what a block's trace shows that it saves. The rest is its backward's temporaries."""
MOST_GRAPHS = 4
"""For one kind of block in one forward. More show that its blocks are not really alike."""


@dataclass
class _Kind:
    missed: list[int] = field(default_factory=list)
    """The numbers of the forwards."""
    compiled: list[int] = field(default_factory=list)
    """The same, once for each graph."""
    traced: tuple[int, int | None] | None = None
    """The elements of one call's input, and its peak if its trace shows that."""


class Deferral:
    """For one compiled function."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}

    def puts_off(
        self, step: Step, kind: Hashable, number: int, inputs: list[Any], peak_of: Callable[[], int | None]
    ) -> bool:
        """For a call in forward `number` that no graph serves. `peak_of` traces it, and runs nothing."""
        known = self._kinds.setdefault((kind, torch.is_grad_enabled()), _Kind())
        last_compiled = max((each for each in known.compiled if each < number), default=0)
        known.missed = [each for each in known.missed if max(number - RECENT, last_compiled) < each < number]
        has_had_no_warm_up = known.compiled and number <= WARM_UP + 1
        is_due = len(known.missed) >= WARM_UP or number in known.compiled or has_had_no_warm_up
        known.missed.append(number)
        if not is_due and _fits(step, known, inputs, peak_of):
            return True
        known.compiled = [*(each for each in known.compiled if each >= last_compiled), number]
        step.run.outside.is_ruled_out |= known.compiled.count(number) > MOST_GRAPHS
        return False


def _fits(step: Step, known: _Kind, inputs: list[Any], peak_of: Callable[[], int | None]) -> bool:
    activations = [tensor for tensor in find(torch.Tensor, inputs) if tensor.is_floating_point()]
    elements = max(activations[0].numel(), 1) if activations else 1
    known.traced = known.traced or (elements, peak_of())
    traced_elements, peak = known.traced
    if peak is None:
        return False
    growth = elements / traced_elements
    return step.has_room_for(int(MARGIN * peak * max(growth, growth**2)))
