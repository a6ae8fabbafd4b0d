"""Dynamic shapes: which range of sizes one plan is made for.

The largest size in the call (usually the length) leads, and gets a guard at both ends. Any other
is rounded up to a power of two.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import fx

from ..joint._torch.symbols import Dimension, Sizes, dimensions
from ..training.inputs import round_up

# A range ends where the peak with nothing recomputed passes these multiples of the budget. Sizes in
# the first range pay nothing, and there are few enough for Dynamo's limit of eight compilations.
LEVELS = (1, 2, 4, 16)
WIDEST = 4
"""With no level to go by, a range ends at a power of this."""
MOST_GUESSES = 4
FURTHEST = 64
"""A range reaches at most this many times the size in the call."""


@dataclass(frozen=True)
class Shapes:
    dims: tuple[Dimension, ...]
    lead: Dimension | None = None
    low: int = 0
    high: int = 0
    others_grow: bool = False

    @classmethod
    def of_call(cls, graph: fx.Graph) -> Shapes:
        """Just the sizes in the call being compiled, or the largest that the user declared."""
        dims = tuple(dimensions(graph))
        free = [dim for dim in dims if dim.hint is not None and not dim.declared]
        lead = max(free, key=_hint, default=None)
        return cls(dims, lead, _hint(lead), _hint(lead)) if lead else cls(dims)

    def sizes(self) -> Sizes:
        return Sizes({dim.symbol: self._range(dim) for dim in self.dims if dim.hint is not None}, self.dims)

    def at(self, size: int) -> Shapes:
        return replace(self, high=size)

    def widened(self, low: int, high: int) -> Shapes:
        if self.lead is None:
            return self
        return replace(self, low=max(low, self.lead.lowest), high=_clip(high, self.lead), others_grow=True)

    def by_powers(self) -> Shapes:
        high = WIDEST
        while high < self.high:
            high *= WIDEST
        return self.widened(high // WIDEST + 1, high)

    def by_levels(self, load_at: Callable[[Shapes], float]) -> Shapes:
        """The range around this call in which `load_at` stays between two of LEVELS."""
        if self.lead is None:
            return self
        hint, grown = self.high, replace(self, others_grow=True)
        # Coarse, because looking at a size means lifting the graph.
        ends, last = [round_up(max(self.lead.lowest, 2))], _clip(round_up(FURTHEST * hint), self.lead)
        while ends[-1] < last:
            ends.append(round_up(ends[-1] + 1))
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

    def shrunk(self, peak_at: Callable[[Shapes], int], limit: int) -> Shapes:
        """The widest part of this range that fits, given that the call itself does and the top does not.

        A size just above the result is not refused: it is compiled again, and gets its own chance.
        """
        assert self.lead is not None
        shapes = self if peak_at(self.at(_hint(self.lead))) <= limit else replace(self, others_grow=False)
        fits, misses = shapes.at(_hint(self.lead)), shapes
        for _ in range(MOST_GUESSES):
            if peak_at(misses) <= limit:
                return misses
            # The lowest peak is dear to find and nearly linear in the size, so interpolate.
            share = (limit - peak_at(fits)) / (peak_at(misses) - peak_at(fits))
            guess = shapes.at(fits.high + int(share * (misses.high - fits.high)))
            fits, misses = (guess, misses) if peak_at(guess) <= limit else (fits, guess)
        return fits

    def from_call_up(self) -> Shapes:
        hint = self.lead and self.lead.hint
        return self.widened(hint, self.at(hint).by_powers().high) if hint else self

    def guard(self) -> None:
        for dim in self.dims:
            if dim.hint is not None and not dim.declared:
                dim.guard(*self._range(dim))

    def notes(self, guarded: bool) -> list[str]:
        notes = []
        for dim in (dim for dim in self.dims if dim.hint is not None):
            low, high = self._range(dim)
            if dim.declared and dim.highest is None:
                notes.append(
                    f"size {dim.symbol} was declared with no max, so the peak holds only up to {high}"
                )
            elif guarded or dim.declared:
                notes.append(f"the peak holds for size {dim.symbol} from {low} to {high}")
            else:
                notes.append(f"the peak is for size {dim.symbol} = {high}")
        return [*notes, *data_notes(self.sizes(), self.dims)]

    def _range(self, dim: Dimension) -> tuple[int, int]:
        if dim is self.lead:
            return min(self.low, self.high), self.high
        hint = _hint(dim)
        if dim.declared:
            return dim.lowest, dim.highest or hint
        return dim.lowest, _clip(1 << (hint - 1).bit_length(), dim) if self.others_grow else hint


def data_notes(sizes: Sizes, dims: Iterable[Dimension]) -> Iterator[str]:
    """What each size that depends on data was taken to be."""
    for split in sizes.splits:
        yield (
            f"the {len(split)} data-dependent sizes from {split[0]} on share {sizes.ranges[split[0]][1]}, "
            "and the peak holds however they share it"
        )
    for symbol in (dim.symbol for dim in dims if dim.hint is None and not sizes.part_of([dim.symbol])):
        basis = "an assumption; torch._check can bound it" if symbol in sizes.assumed else "its known bound"
        yield f"the data-dependent size {symbol} is counted as {sizes.ranges[symbol][1]}, {basis}"


def _hint(dim: Dimension) -> int:
    return dim.hint or 0


def _clip(size: int, dim: Dimension) -> int:
    return size if dim.highest is None else min(size, dim.highest)
