"""Symbolic sizes: their values at a chosen shape, their ranges, and guards on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .ops import leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
T = TypeVar("T")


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


@dataclass(frozen=True)
class Dimension:
    """A size that may change between calls."""

    symbol: sympy.Symbol
    hint: int | None
    """Its value in the call being compiled. None if it depends on data."""
    lowest: int
    highest: int | None
    declared: bool
    """The user gave its range, and a tighter guard would be an error."""
    shape_env: Any

    def guard(self, low: int, high: int) -> None:
        """Makes Dynamo compile again outside this range."""
        # Squared, a range of one size does not turn the symbol into a constant, which mark_dynamic forbids.
        above = sympy.Ge(self.symbol**2, low**2) if low == high else sympy.Ge(self.symbol, low)
        for condition in (above, sympy.Le(self.symbol, high)):
            self.shape_env.evaluate_expr(condition)


def dimensions(graph: fx.Graph) -> list[Dimension]:
    """Every integer symbol in the sizes of a graph's tensors."""
    envs: dict[sympy.Symbol, Any] = {}
    for node in graph.nodes:
        tensors = [leaf for leaf in leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
        for size in (size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)):
            envs.update(dict.fromkeys(size.node.expr.free_symbols, size.node.shape_env))
    return [_dimension(symbol, envs[symbol]) for symbol in sorted(envs, key=str)]


def _dimension(symbol: sympy.Symbol, shape_env: Any) -> Dimension:
    bounds, hint = shape_env.var_to_range[symbol], _hints(shape_env).get(symbol)
    return Dimension(
        symbol,
        hint=None if hint is None else int(hint),
        lowest=int(max(bounds.lower, 0)),
        highest=None if bounds.upper in (int_oo, sympy.oo) else int(bounds.upper),
        declared=symbol in _declared_symbols(shape_env),
        shape_env=shape_env,
    )


def _hints(shape_env: Any) -> Mapping[sympy.Symbol, Any]:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def declared_ranges() -> str:
    """The ranges that the user marked in the frame being compiled. torch's cache keys leave them out."""
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    declared = sorted(_declared_symbols(shape_env), key=str) if shape_env else []
    return str([(symbol, shape_env.var_to_range[symbol]) for symbol in declared])


def _declared_symbols(shape_env: Any) -> set[sympy.Symbol]:
    declared: set[sympy.Symbol] = set()
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(constraint, symbolic_shapes.StrictMinMaxConstraint) and isinstance(
                size, torch.SymInt
            ):
                declared |= size.node.expr.free_symbols
    return declared


class Sizes:
    """Evaluates sizes over a range of shapes, given as each symbol's lowest and highest value."""

    def __init__(
        self, ranges: Mapping[sympy.Symbol, tuple[int, int]], dims: Iterable[Dimension] = ()
    ) -> None:
        self.ranges = dict(ranges)
        # Strides and scalar arguments can hold symbols that no size does.
        self._hints = {symbol: hint for dim in dims for symbol, hint in _hints(dim.shape_env).items()}
        self._known: dict[tuple[sympy.Expr, int], Any] = {}
        self._measures: dict[tuple[Any, int], tuple[torch.Tensor, Any]] = {}

    def remembered(self, measure: Callable[[torch.Tensor, Sizes], T], tensor: torch.Tensor) -> T:
        """`measure(tensor, self)`, worked out once. The tensor is kept so that its id is not used again."""
        if (key := (measure, id(tensor))) not in self._measures:
            self._measures[key] = tensor, measure(tensor, self)
        return self._measures[key][1]

    def __call__(self, size: Any) -> Any:
        """The value at the top of the range."""
        return self._at(size, 1)

    def most(self, size: Any) -> int:
        """The largest value anywhere in the range: padding can shrink as a size grows."""
        if isinstance(size, int):
            return size
        expr = _expr(size)
        if expr.has(Mod, PythonMod, sympy.Mod) and expr.free_symbols <= self.ranges.keys():
            upper = bound_sympy(expr, {s: ValueRanges(*self.ranges[s]) for s in expr.free_symbols}).upper
            if upper.is_Integer:
                return int(upper)
        return max(self._at(size, 0), self._at(size, 1))

    def _at(self, size: Any, end: int) -> Any:
        if not isinstance(size, (*SYMBOLIC, sympy.Basic)):
            return size
        expr = _expr(size)
        if (expr, end) not in self._known:
            values = {
                symbol: sympy.sympify(
                    self.ranges[symbol][end] if symbol in self.ranges else self._hints.get(symbol, 1)
                )
                for symbol in expr.free_symbols
            }
            value = expr.xreplace(values)
            kind = bool if value.is_Boolean else int if value.is_integer else float
            self._known[expr, end] = kind(value)
        return self._known[expr, end]


def _expr(size: Any) -> sympy.Expr:
    return size if isinstance(size, sympy.Basic) else size.node.expr
