"""Dynamic shapes: which range of sizes one plan is made for.

Under `backend`, Dynamo holds a plan to its range. The largest size in the call (usually the length) leads,
and gets a guard at both ends; any other is rounded up to a power of two. Under `compile`, one Dynamo graph
has many plans, and the caller gives each its caps.
"""

from __future__ import annotations

import enum
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ..budget import Budget
from ..joint import Dimension, Sizes, dimensions
from ..rounding import RUNGS, rounded

# A range ends where the peak with nothing recomputed passes these multiples of the limit. Sizes in
# the first range pay nothing, and there are few enough for Dynamo's limit of eight compilations.
LEVELS = (1, 2, 4, 16)
FURTHEST = 64
"""Times the size in the call. It bounds the search for a range's end when the peak hardly grows."""
MOST_GUESSES = 4
"""At the largest size that fits. Each is a search for the lowest plan."""

Caps = tuple[tuple[Any, int], ...]
"""The largest value of each symbolic size."""


class Reach(enum.Enum):
    """How far from the sizes in the call a plan holds."""

    CALL = enum.auto()
    """With no budget there is nothing to guard."""
    POWERS = enum.auto()
    """Between two powers of four, for a budget that itself depends on the sizes."""
    LEVELS = enum.auto()
    """Between two of LEVELS, less whatever does not fit."""
    LEVELS_OR_MISS = enum.auto()
    """The same, but a plan that runs although it misses also serves larger sizes, which miss too."""

    @classmethod
    def of(cls, budget: Budget, runs_on_miss: bool = False) -> Reach:
        if budget.share or budget.lowest:
            return cls.POWERS
        return cls.CALL if not budget else cls.LEVELS_OR_MISS if runs_on_miss else cls.LEVELS


@dataclass(frozen=True)
class Range:
    dims: tuple[Dimension, ...]
    lead: Dimension | None = None
    low: int = 0
    high: int = 0
    others_grow: bool = False
    caps: Caps = ()

    @classmethod
    def of_call(cls, graph: fx.Graph) -> Range:
        """Just the sizes in the call being compiled, or the largest that the user declared."""
        dims = tuple(dimensions(graph))
        free = [dim for dim in dims if dim.hint is not None and not dim.declared]
        lead = max(free, key=_hint, default=None)
        return cls(dims, lead, _hint(lead), _hint(lead)) if lead else cls(dims)

    def sizes(self) -> Sizes:
        return Sizes({dim.symbol: self._ends(dim) for dim in self.dims if dim.hint is not None}, self.dims)

    def at(self, size: int) -> Range:
        return replace(self, high=size)

    def widened(self, low: int, high: int) -> Range:
        if self.lead is None:
            return self
        return replace(self, low=max(low, self.lead.lowest), high=_clip(high, self.lead), others_grow=True)

    def by_powers(self) -> Range:
        high = rounded(math.isqrt(max(self.high, 2) - 1) + 1, 1) ** 2
        return self.widened(high // 4 + 1, high)

    def by_levels(self, load_at: Callable[[Range], float]) -> Range:
        """The range around this call in which `load_at` stays between two of LEVELS."""
        if self.lead is None:
            return self
        hint, grown = self.high, replace(self, others_grow=True)
        ends, last = (
            [rounded(max(self.lead.lowest, 2), RUNGS)],
            _clip(rounded(FURTHEST * hint, RUNGS), self.lead),
        )
        while ends[-1] < last:
            ends.append(rounded(ends[-1] + 1, RUNGS))
        ends[-1] = last
        here = bisect_right(ends, hint - 1)
        load = load_at(grown.at(ends[here]))
        level = bisect_right([level + 1e-9 for level in LEVELS], load)
        if level == len(LEVELS):
            return self.by_powers()

        def last_within(limit: float, first: int, stop: int) -> int:
            return bisect_right(ends, limit, first, stop, key=lambda size: load_at(grown.at(size))) - 1

        below = last_within(LEVELS[level - 1], 0, here) if level else -1
        return self.widened(
            ends[below] + 1 if below >= 0 else 0, ends[last_within(LEVELS[level], here + 1, len(ends))]
        )

    def shrunk(self, peak_at: Callable[[Range], int], limit: int) -> Range:
        """The widest part of this range that fits, given that the call itself does and the top does not.

        A size just above the result is not refused: it is compiled again, and gets its own chance.
        """
        assert self.lead is not None
        hint, alone = _hint(self.lead), replace(self, others_grow=False)
        # Its low end counts too, since that limits how many tiles there can be.
        starts = self, alone, replace(alone, low=hint)
        start = next(each for each in starts if peak_at(each.at(hint)) <= limit)
        fits, misses = start.at(hint), start
        for _ in range(MOST_GUESSES):
            if peak_at(misses) <= limit:
                return misses
            # The lowest peak is dear to find and nearly linear in the size, so interpolate.
            share = (limit - peak_at(fits)) / (peak_at(misses) - peak_at(fits))
            guess = start.at(fits.high + int(share * (misses.high - fits.high)))
            fits, misses = (guess, misses) if peak_at(guess) <= limit else (fits, guess)
        return fits

    def from_call_up(self) -> Range:
        hint = self.lead and self.lead.hint
        return self.widened(hint, self.at(hint).by_powers().high) if hint else self

    def guard(self) -> None:
        for dim in self.dims:
            if dim.hint is not None and not dim.declared:
                dim.guard(*self._ends(dim))

    def notes(self, guarded: bool) -> Iterator[str]:
        sizes = self.sizes()
        for dim in self.dims:
            symbol, (low, high) = dim.symbol, sizes.ranges[dim.symbol]
            counted = f"the data-dependent size {symbol} is counted as {high}"
            if symbol in sizes.assumed:
                yield f"{counted}, an assumption; torch._check can bound it"
            elif part := sizes.part_of([symbol]):
                if part.number == 0:
                    yield f"{part.of} sizes from data share {high}, and the peak holds however they share it"
            elif dim.hint is None:
                yield f"{counted}, its known bound"
            elif symbol in dict(self.caps):
                yield note_of_cap(symbol, high)
            elif guarded or dim.declared:
                yield f"the peak holds for size {symbol} from {low} to {high}"
            else:
                yield f"the peak is for size {symbol} = {high}"

    def _ends(self, dim: Dimension) -> tuple[int, int]:
        if (cap := dict(self.caps).get(dim.symbol)) is not None:
            return dim.lowest, _clip(cap, dim)
        if dim is self.lead:
            return min(self.low, self.high), self.high
        if dim.declared and dim.highest is not None:
            return dim.lowest, dim.highest
        return dim.lowest, _clip(rounded(_hint(dim), 1), dim) if self.others_grow else _hint(dim)


def note_of_cap(symbol: object, cap: int) -> str:
    return f"the peak holds for size {symbol} up to {cap}"


def _hint(dim: Dimension) -> int:
    return dim.hint or 0


def _clip(size: int, dim: Dimension) -> int:
    return size if dim.highest is None else min(size, dim.highest)
