"""Symbolic sizes as numbers: their values over the range of shapes that a plan is made for."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import sympy
import torch

from ..planner import Part
from ._torch import symbols
from ._torch.dimensions import Dimension, hints_of
from ._torch.symbols import as_sympy
from .extremes import upper_bound, value_at

T = TypeVar("T")
ASSUMED_SIZE = 4096
"""For a size that depends on data and has no known bound. A plan's notes say when it was used."""


class Sizes:
    """Evaluates sizes over a range of shapes, given as each symbol's lowest and highest value.

    Sizes that depend on data get their ranges from the others, through what the graph knows of them.
    """

    def __init__(
        self, ranges: Mapping[sympy.Symbol, tuple[int, int]], dims: Iterable[Dimension] = ()
    ) -> None:
        dims = list(dims)
        from_data = [dim for dim in dims if dim.hint is None]
        self.ranges = {s: ends for s, ends in ranges.items() if all(s != dim.symbol for dim in from_data)}
        self.assumed: list[sympy.Symbol] = []
        """The data-dependent sizes that have no bound."""
        self.splits: list[tuple[sympy.Symbol, ...]] = []
        """Sizes of which each may be the whole, but only if the others are zero."""
        # Strides and scalar arguments can hold symbols that no size does.
        self._hints = {symbol: hint for dim in dims for symbol, hint in hints_of(dim.shape_env).items()}
        self._at_top: dict[sympy.Expr, Any] = {}
        self._most: dict[sympy.Expr, int] = {}
        self._measures: dict[tuple[Any, int], tuple[torch.Tensor, Any]] = {}
        self._places: dict[sympy.Symbol, Part] = {}
        self._bound(from_data)

    def up_to(self, caps: Mapping[sympy.Symbol, int]) -> Sizes:
        """A copy in which these ranges end elsewhere. It holds no tensor, so it can be pickled."""
        other = copy.copy(self)
        other.ranges = {symbol: (low, caps.get(symbol, high)) for symbol, (low, high) in self.ranges.items()}
        other._at_top, other._most, other._measures = {}, {}, {}
        return other

    def remembered(self, measure: Callable[[torch.Tensor, Sizes], T], tensor: torch.Tensor) -> T:
        """`measure(tensor, self)`, worked out once. The tensor is kept so that its id is not used again."""
        if (key := (measure, id(tensor))) not in self._measures:
            self._measures[key] = tensor, measure(tensor, self)
        return self._measures[key][1]

    def __call__(self, size: Any) -> Any:
        """The value at the top of the range. A number that sizes no tensor, such as an `item()`, is 1."""
        if not isinstance(size, (*symbols.SYMBOLIC, sympy.Basic)):
            return size
        expr = as_sympy(size)
        if expr not in self._at_top:
            value = value_at(expr, self._top(expr))
            kind = bool if value.is_Boolean else int if value.is_integer else float
            self._at_top[expr] = kind(value)
        return self._at_top[expr]

    def most(self, size: Any) -> int:
        """No less than the largest value anywhere in the range."""
        if isinstance(size, int):
            return size
        expr = as_sympy(size)
        if expr not in self._most:
            self._require_known(expr)
            ranges = {symbol: (self._lowest(symbol, top), top) for symbol, top in self._top(expr).items()}
            self._most[expr] = upper_bound(expr, ranges)
        return self._most[expr]

    def most_elements(self, shape: Sequence[Any]) -> int:
        """One size may be largest where another is smallest, as in a reshape to (rows, -1)."""
        each_at_its_most = math.prod(map(self.most, shape))
        if each_at_its_most == math.prod(map(self, shape)):
            return each_at_its_most
        return min(each_at_its_most, self.most(sympy.Mul(*map(as_sympy, shape))))

    def part_of(self, shape: Iterable[Any]) -> Part | None:
        """The part of a split that a tensor grows with, and is empty without."""
        if not self._places:
            return None
        elements = sympy.Mul(*map(as_sympy, shape))
        if len(parts := elements.free_symbols & self._places.keys()) != 1:
            return None
        part = parts.pop()
        return self._places[part] if elements.is_polynomial(part) and elements.subs(part, 0) == 0 else None

    def _require_known(self, expr: sympy.Expr) -> None:
        if unknown := self._unknown(expr):
            raise NotImplementedError(
                f"A tensor's size, {expr}, depends on {min(map(str, unknown))}, which no tensor of the "
                "traced graph has, so its memory cannot be counted. Move its op out of the graph."
            )

    def _unknown(self, expr: sympy.Expr) -> set[sympy.Symbol]:
        return {
            symbol for symbol in expr.free_symbols if symbol not in self.ranges and symbol not in self._hints
        }

    def _bound(self, waiting: list[Dimension]) -> None:
        """In the order that they were made, since a selection's source may be a selection too."""
        waiting = sorted(waiting, key=lambda dim: (len(dim.symbol.name), dim.symbol.name))
        for dim in waiting:
            totals = {bound: self.most(bound.total) for bound in dim.bounds if not self._unknown(bound.total)}
            highs = [*totals.values(), *([] if dim.highest is None else [dim.highest])]
            self.assumed += [] if highs else [dim.symbol]
            self.ranges[dim.symbol] = dim.lowest, max(min(highs, default=ASSUMED_SIZE), dim.lowest)
            for bound in sorted(totals, key=lambda bound: -len(bound.parts)):
                self._add_split([part for part in bound.parts if part in self.ranges], totals[bound])

    def _add_split(self, parts: list[sympy.Symbol], total: int) -> None:
        if len(parts) < 2 or any(self.ranges[part][1] != total for part in parts):
            return
        if all(set(split) < set(parts) or set(split).isdisjoint(parts) for split in self.splits):
            self.splits = [*(split for split in self.splits if split[0] not in parts), tuple(parts)]
            self._places = {
                part: Part(number, index, len(split))
                for number, split in enumerate(self.splits)
                for index, part in enumerate(split)
            }

    def _top(self, expr: sympy.Expr) -> dict[sympy.Symbol, Any]:
        values = {
            symbol: self.ranges[symbol][1] if symbol in self.ranges else self._hint(symbol)
            for symbol in expr.free_symbols
        }
        for split in self.splits:
            values = _with_one_part(expr, values, [part for part in split if part in values])
        return values

    def _hint(self, symbol: sympy.Symbol) -> int | float:
        hint = self._hints.get(symbol, 1)
        return int(hint) if symbol.is_integer else float(hint)

    def _lowest(self, symbol: sympy.Symbol, top: Any) -> Any:
        return min(self.ranges[symbol][0], top) if symbol in self.ranges else top


def _with_one_part(expr: sympy.Expr, values: dict[Any, Any], parts: list[sympy.Symbol]) -> dict[Any, Any]:
    """A sum of parts, or any convex function of them, is largest when one part is the whole."""
    if len(parts) < 2 or not isinstance(expr, sympy.Expr):
        return values
    others = (f for f in expr.atoms(sympy.Function, *symbols.MINIMA) if not isinstance(f, symbols.MAXIMA))
    products = (m for m in expr.atoms(sympy.Mul) if sum(factor.has(*parts) for factor in m.args) > 1)
    if any(term.has(*parts) for term in (*others, *products)):
        return values
    none = values | dict.fromkeys(parts, 0)
    return max((none | {part: values[part]} for part in parts), key=lambda each: value_at(expr, each))
