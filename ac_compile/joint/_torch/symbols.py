"""Symbolic sizes: their values at a chosen shape, their ranges, and guards on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import Max, Min, Mod, PythonMod
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .ops import all_nodes, leaves, name_of, tensors_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
T = TypeVar("T")
ASSUMED_SIZE = 4096
"""For a size that depends on data and has no known bound. A plan's notes say when it was used."""
_NO_BOUND = 2**62  # torch gives a selection from a dynamic size the largest int64 as its bound.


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
class Limit:
    """These data-dependent sizes add up to `total` at most."""

    parts: tuple[sympy.Symbol, ...]
    total: sympy.Expr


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
    limits: tuple[Limit, ...] = ()
    """What the graph knows of it, if it depends on data."""

    def guard(self, low: int, high: int) -> None:
        """Makes Dynamo compile again outside this range."""
        # Squared, a range of one size does not turn the symbol into a constant, which mark_dynamic forbids.
        above = sympy.Ge(self.symbol**2, low**2) if low == high else sympy.Ge(self.symbol, low)
        for condition in (above, sympy.Le(self.symbol, high)):
            self.shape_env.evaluate_expr(condition)


def dimensions(graph: fx.Graph) -> list[Dimension]:
    """Every integer symbol in the sizes of a graph's tensors, those of its subgraphs included."""
    nodes = list(all_nodes(graph))
    envs: dict[sympy.Symbol, Any] = {}
    for tensor in (tensor for node in nodes for tensor in tensors_of(node)):
        for size in (size for size in tensor.shape if isinstance(size, torch.SymInt)):
            envs.update(dict.fromkeys(size.node.expr.free_symbols, size.node.shape_env))
    limits = [limit for node in filter(binds_unbacked, nodes) for limit in _selected(node)]
    limits += (limit for shape_env in dict.fromkeys(envs.values()) for limit in _asserted(shape_env))
    return [_dimension(symbol, envs[symbol], limits) for symbol in sorted(envs, key=str)]


def _dimension(symbol: sympy.Symbol, shape_env: Any, limits: list[Limit]) -> Dimension:
    bounds, hint = shape_env.var_to_range[symbol], _hints(shape_env).get(symbol)
    return Dimension(
        symbol,
        hint=None if hint is None else int(hint),
        lowest=int(max(bounds.lower, 0)),
        highest=None if bounds.upper >= _NO_BOUND else int(bounds.upper),
        declared=symbol in _declared_symbols(shape_env),
        shape_env=shape_env,
        limits=tuple(limit for limit in limits if symbol in limit.parts),
    )


def _selected(node: fx.Node) -> Iterator[Limit]:
    """A selection is no longer than its mask, or its source. torch notes that only for static sizes."""
    given = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    name = name_of(node.target)
    if name == "index":
        sources = [tensor for tensor in given[1:] if tensor.dtype == torch.bool][:1]
    else:
        sources = given if any(word in name for word in ("nonzero", "masked_select", "unique")) else []
    if sources:
        aligned = zip_longest(*([*map(_expr, tensor.shape)][::-1] for tensor in sources), fillvalue=1)
        total = sympy.Mul(*(next((size for size in sizes if size != 1), 1) for sizes in aligned))
        for symbol in sorted(set(symbols_in(node.meta["val"])) - set(symbols_in(given)), key=str):
            yield Limit((symbol,), total)


def _asserted(shape_env: Any) -> Iterator[Limit]:
    """From the checks that run with the graph: a split's, a slice's, and the user's `torch._check`."""
    checks = (check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks)
    for relation in (term for check in checks for term in sympy.And.make_args(shape_env.replace(check))):
        if isinstance(relation, sympy.Eq) and isinstance(relation.lhs, sympy.Expr):
            excesses = [relation.lhs - relation.rhs, relation.rhs - relation.lhs]
        else:
            excesses = [relation.lts - relation.gts] if hasattr(relation, "lts") else []
        for excess in map(sympy.expand, excesses):
            terms = {
                term: factor
                for term, factor in excess.as_coefficients_dict().items()
                if term.is_Symbol and term not in _hints(shape_env) and factor >= 1
            }
            if terms and all(shape_env.var_to_range[term].lower >= 0 for term in terms):
                total = sum(factor * term for term, factor in terms.items()) - excess
                yield Limit(tuple(sorted(terms, key=str)), total)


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
        self._hints = {symbol: hint for dim in dims for symbol, hint in _hints(dim.shape_env).items()}
        self._known: dict[tuple[sympy.Expr, int], Any] = {}
        self._measures: dict[tuple[Any, int], tuple[torch.Tensor, Any]] = {}
        self._places: dict[sympy.Symbol, tuple[int, int, int]] = {}
        self._bound(from_data)

    def remembered(self, measure: Callable[[torch.Tensor, Sizes], T], tensor: torch.Tensor) -> T:
        """`measure(tensor, self)`, worked out once. The tensor is kept so that its id is not used again."""
        if (key := (measure, id(tensor))) not in self._measures:
            self._measures[key] = tensor, measure(tensor, self)
        return self._measures[key][1]

    def __call__(self, size: Any) -> Any:
        """The value at the top of the range. A number that sizes no tensor, such as an `item()`, is 1."""
        return self._at(size, 1)

    def most(self, size: Any) -> int:
        """The largest value anywhere in the range: padding can shrink as a size grows."""
        if isinstance(size, int):
            return size
        expr = _expr(size)
        if unknown := self._unknown(expr):
            raise NotImplementedError(
                f"A tensor's size, {expr}, depends on {min(map(str, unknown))}, which no tensor of the "
                "traced graph has, so its memory cannot be counted. Move its op out of the graph."
            )
        if expr.has(Mod, PythonMod, sympy.Mod) and expr.free_symbols <= self.ranges.keys():
            upper = bound_sympy(expr, {s: ValueRanges(*self.ranges[s]) for s in expr.free_symbols}).upper
            if upper.is_Integer:
                return int(upper)
        return max(self._at(size, 0), self._at(size, 1))

    def part_of(self, shape: Iterable[Any]) -> tuple[int, int, int] | None:
        """If a tensor is empty whenever one part of a split is: the split, the part, and their number."""
        if not self._places:
            return None
        elements = sympy.Mul(*map(_expr, shape))
        if len(parts := elements.free_symbols & self._places.keys()) != 1:
            return None
        part = parts.pop()
        return self._places[part] if elements.is_polynomial(part) and elements.subs(part, 0) == 0 else None

    def _unknown(self, expr: sympy.Expr) -> set[sympy.Symbol]:
        return {
            symbol for symbol in expr.free_symbols if symbol not in self.ranges and symbol not in self._hints
        }

    def _bound(self, waiting: list[Dimension]) -> None:
        """In the order that they were made, since a selection's source may be a selection too."""
        waiting = sorted(waiting, key=lambda dim: (len(dim.symbol.name), dim.symbol.name))
        for dim in waiting:
            totals = {limit: self.most(limit.total) for limit in dim.limits if not self._unknown(limit.total)}
            bounds = [*totals.values(), *([] if dim.highest is None else [dim.highest])]
            self.assumed += [] if bounds else [dim.symbol]
            self.ranges[dim.symbol] = dim.lowest, max(min(bounds, default=ASSUMED_SIZE), dim.lowest)
            for limit in sorted(totals, key=lambda limit: -len(limit.parts)):
                self._add_split([part for part in limit.parts if part in self.ranges], totals[limit])

    def _add_split(self, parts: list[sympy.Symbol], total: int) -> None:
        if len(parts) < 2 or any(self.ranges[part][1] != total for part in parts):
            return
        if all(set(split) < set(parts) or set(split).isdisjoint(parts) for split in self.splits):
            self.splits = [*(split for split in self.splits if split[0] not in parts), tuple(parts)]
            self._places = {
                part: (number, index, len(split))
                for number, split in enumerate(self.splits)
                for index, part in enumerate(split)
            }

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
            for split in self.splits if end else ():
                values = _with_one_part(expr, values, [part for part in split if part in values])
            value = expr.xreplace(values)
            kind = bool if value.is_Boolean else int if value.is_integer else float
            self._known[expr, end] = kind(value)
        return self._known[expr, end]


def _with_one_part(expr: sympy.Expr, values: dict[Any, Any], parts: list[sympy.Symbol]) -> dict[Any, Any]:
    """A sum of parts, or any convex function of them, is largest when one part is the whole."""
    if len(parts) < 2 or not isinstance(expr, sympy.Expr):
        return values
    others = (f for f in expr.atoms(sympy.Function, sympy.Min, Min) if not isinstance(f, (sympy.Max, Max)))
    products = (m for m in expr.atoms(sympy.Mul) if sum(factor.has(*parts) for factor in m.args) > 1)
    if any(term.has(*parts) for term in (*others, *products)):
        return values
    none = values | dict.fromkeys(parts, sympy.Integer(0))
    return max((none | {part: values[part]} for part in parts), key=expr.xreplace)


def _expr(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)
