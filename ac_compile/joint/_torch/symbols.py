"""Symbolic numbers in a graph, read without adding a guard."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions

from .ops import leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# torch has its own versions of these.
FloorDiv, MAXIMA, MINIMA = functions.FloorDiv, (sympy.Max, functions.Max), (sympy.Min, functions.Min)
PythonMod, ModularIndexing, Where = functions.PythonMod, functions.ModularIndexing, functions.Where
QUOTIENTS = FloorDiv, ModularIndexing, functions.IntTrueDiv, functions.FloatTrueDiv
REMAINDERS = sympy.Mod, functions.Mod, PythonMod


def is_symbolic(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def binds_unbacked(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def bound_symbols(node: fx.Node) -> list[sympy.Symbol]:
    """The symbol that this node's value is, by its first and its current name."""
    if not isinstance(value := node.meta.get("val"), SYMBOLIC):
        return []
    return [expr for expr in (value.node._expr, value.node.expr) if isinstance(expr, sympy.Symbol)]


def _symbolic_parts(value: Any) -> list[Any]:
    parts: list[Any] = []
    for leaf in leaves(value):
        if not isinstance(leaf, torch.Tensor):
            parts.append(leaf)
        elif leaf.layout == torch.strided:
            parts += *leaf.shape, *leaf.stride(), leaf.storage_offset()
    return [part for part in parts if isinstance(part, SYMBOLIC)]


def symbols_in(value: Any) -> list[sympy.Symbol]:
    exprs = [expr for part in _symbolic_parts(value) for expr in (part.node._expr, part.node.expr)]
    return sorted({symbol for expr in exprs for symbol in expr.free_symbols}, key=str)


def expression(size: int | torch.SymInt) -> int | sympy.Expr:
    if isinstance(size, int):
        return size
    found = size.node.expr
    return int(found) if found.is_Integer else found


def traced_value(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled. Reading it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_data_dependent(size: int | torch.SymInt) -> bool:
    return not isinstance(size, int) and not size.node.has_hint()


def as_sympy(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)
