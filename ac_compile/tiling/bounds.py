"""Sizes of tiles over a range of shapes."""

from __future__ import annotations

import functools
from typing import Any

import sympy
import torch
from torch import fx

from ..joint import Sizes, dimensions, symbols


class TileSizes(Sizes):
    """The last tile takes the remainder, so it is not longest at the top of the range. This bounds it."""

    def __init__(self, sizes: Sizes, graph: fx.Graph) -> None:
        super().__init__(sizes.ranges, dimensions(graph))
        self._given = list(sizes.ranges)

    def __call__(self, size: Any) -> Any:
        return super().__call__(self._bounded(size))

    def most(self, size: Any) -> int:
        return super().most(self._bounded(size))

    def _bounded(self, size: Any) -> Any:
        expr = size.node.expr if isinstance(size, torch.SymInt) else size
        if not isinstance(expr, sympy.Expr):
            return size
        is_one_shape = all(len(set(self.ranges.get(symbol, ()))) < 2 for symbol in self._given)
        return size if is_one_shape else _rising_bound(expr)


@functools.lru_cache(maxsize=4096)
def _rising_bound(size: sympy.Expr) -> sympy.Expr:
    """`s - 7 * (s // 8)` becomes `floor(s / 8 + 49 / 8)`."""
    bound = sympy.expand(size)
    if not any(_is_subtracted(term) and term.has(symbols.FloorDiv) for term in sympy.Add.make_args(bound)):
        return size
    for _ in range(size.count(symbols.FloorDiv)):  # Tiles of tiles nest their divisions.
        bound = sympy.expand(sympy.Add(*map(_unrounded, sympy.Add.make_args(bound))))
    return sympy.floor(bound)


def _is_subtracted(term: sympy.Expr) -> bool:
    return bool(term.as_coeff_Mul()[0] < 0)


def _unrounded(term: sympy.Expr) -> sympy.Expr:
    """A term that is no less, with its outermost divisions exact."""
    lost = int(_is_subtracted(term))
    exact = {d: (d.args[0] - lost * (d.args[1] - 1)) / d.args[1] for d in term.atoms(symbols.FloorDiv)}
    return term.xreplace(exact)


def guardable_sizes(graph: fx.Graph) -> Sizes:
    """The highest lower bounds that guards may set: this call's sizes, or the least that was declared."""
    dims = dimensions(graph)
    least = {dim.symbol: dim.lowest if dim.declared or dim.hint is None else dim.hint for dim in dims}
    return Sizes({symbol: (size, size) for symbol, size in least.items()}, dims)
