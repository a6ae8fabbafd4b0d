"""Sizes as ints or sympy expressions, which compare and divide without adding guards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import sympy
import torch
from torch import fx

from ..joint import ops, symbols
from ..joint.nodes import is_constant, is_tensor, value_of

STAYS_WHOLE = "ac_compile_stays_whole"
"""A key of `meta`, on nodes that no region may take."""
NEVER_STORED = "ac_compile_never_stored"
"""A key of `meta`, on nodes that the compiler folds into their readers."""

Size: TypeAlias = int | sympy.Expr
SizeOf: TypeAlias = Callable[[int | torch.SymInt], int]


def shape_of(tensor: torch.Tensor) -> list[Size]:
    return [symbols.expression(size) for size in tensor.shape]


def plain(size: Size) -> Size:
    """One spelling for each size, so that `==` means equal."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is whole at every shape."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(size) / divisor)))
    return plain(numerator) if denominator == 1 else None


def floor_divide(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else plain(symbols.FloorDiv(size, divisor))


def is_computable(size: int | torch.SymInt) -> bool:
    """Whether it is positive, and the graph's inputs give it through +, * and //."""
    if isinstance(size, int):
        return size > 0
    kinds = (sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, sympy.Pow, symbols.FloorDiv)
    terms = sympy.preorder_traversal(sympy.sympify(symbols.expression(size)))
    return not symbols.is_data_dependent(size) and all(isinstance(term, kinds) for term in terms)


def stride_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost. Those of size 1 stay where they are."""
    wide = [dim for dim, size in enumerate(shape_of(tensor)) if size != 1]
    ordered = iter(sorted(wide, key=lambda dim: -symbols.traced_value(tensor.stride(dim))))
    return [next(ordered) if dim in wide else dim for dim in range(tensor.dim())]


def is_dense(tensor: torch.Tensor, order: list[int] | None = None) -> bool:
    """Whether its elements lie side by side, with the dimensions in this order or else in their own."""
    expected = 1
    for dim in reversed(range(tensor.dim()) if order is None else order):
        size = symbols.traced_value(tensor.shape[dim])
        if size != 1 and symbols.traced_value(tensor.stride(dim)) != expected:
            return False
        expected *= size
    return True


class Scale:
    """Weighs nodes at the shape being planned."""

    def __init__(self, size_of: SizeOf, least_of: SizeOf = symbols.traced_value) -> None:
        self.size_of = size_of
        self.least_of = least_of
        """The highest lower bound that a guard may put on a size."""
        self._elements: dict[fx.Node, int] = {}

    def elements(self, node: fx.Node) -> int:
        if node not in self._elements:
            sizes = value_of(node).shape if is_tensor(node) else [0]
            self._elements[node] = math.prod(map(self.size_of, sizes))
        return self._elements[node]

    def bytes(self, node: fx.Node) -> int:
        return self.elements(node) * value_of(node).element_size() if is_tensor(node) else 0

    def computed_bytes(self, node: fx.Node) -> int:
        """Its bytes, unless it is an input, a view, a constant or never stored."""
        is_computed = node.op == "call_function" and not ops.is_view(node) and not is_constant(node)
        return self.bytes(node) if is_computed and NEVER_STORED not in node.meta else 0
