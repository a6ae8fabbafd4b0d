"""Gives a rare batch size, such as an epoch's last, graphs of its own in which that size is fixed.

Dynamo would make the batch size a symbol, and then run the full batches on that graph too. So they would be
planned again, and without a loop over the batch, which they may need to fit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ..step import Call
from .inputs import Inputs

STEADY = 2
"""Steps in a row at one batch size, after which a smaller one is taken to be rare."""
MOST_RARE, MOST_FIXED = 2, 8
"""Sizes that are fixed for being rare, and in all. Each is a compilation."""


class FixedBatchMayFit(Exception):
    """Nothing has run, so the call can be made again."""


class Batches:
    """For one run."""

    def __init__(self) -> None:
        self._fixed: set[int] = set()
        """The sizes that have graphs of their own."""
        self._usual = self._steps_at_usual = 0

    def learn(self, batch_size: int, calls: Sequence[Call]) -> None:
        """From a step that has fitted."""
        if batch_size in self._fixed:
            return
        symbols = (size for call in calls for _, size in call.sizes)
        if batch_size in symbols or not any(call.is_compiled for call in calls):
            self._steps_at_usual = 0
        elif batch_size == self._usual:
            self._steps_at_usual += 1
        else:
            self._usual, self._steps_at_usual = batch_size, 1

    def fix_if_rare(self, batch_size: int) -> None:
        is_rare = self._steps_at_usual >= STEADY and self.is_smaller(batch_size)
        if is_rare and len(self._fixed) < MOST_RARE and batch_size not in self._fixed:
            self._fixed.add(batch_size)
            self._steps_at_usual = 0

    def fix_if_symbolic(self, batch_size: int, symbols: Iterable[int]) -> bool:
        """For a graph that does not fit. Whether it is worth tracing again, as one of fixed size did fit."""
        may_fit = batch_size in symbols and batch_size <= self._usual and batch_size not in self._fixed
        if may_fit and len(self._fixed) < MOST_FIXED:
            self._fixed.add(batch_size)
            return True
        return False

    def places_to_fix(self, inputs: Inputs) -> frozenset[int]:
        """In `inputs.sizes`."""
        return inputs.batch_places if inputs.batch_size in self._fixed else frozenset()

    def places_to_fix_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[int]:
        """By the arguments and not the step, since an eager checkpoint may make the call again."""
        if not self._fixed:
            return frozenset()
        return self.places_to_fix(Inputs.of(args, kwargs, modes=None, has_switches=False))

    def is_smaller(self, batch_size: int) -> bool:
        """Than one that has fitted."""
        return 0 < batch_size < self._usual
