"""A size's value at one shape, and its largest value over a range of shapes.

That need not be at an end of the range: padding shrinks as a length grows, and so does a quotient as its
divisor does. A range may also hold shapes at which a divisor is zero. No graph runs there, so it counts as 1.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

import sympy

from ._torch import symbols

Interval = tuple[Any, Any]
"""The lowest and the highest value, as Python's numbers."""
Ranges = Mapping[sympy.Symbol, Interval]
MOST_BISECTIONS = 256
"""The bound holds after any number of them. More only bring it nearer to the largest value."""


def value_at(expr: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Any:
    if not expr.args:
        return sympy.sympify(values.get(expr, expr))
    args = [value_at(arg, values) for arg in expr.args]
    if (place := _divisor_place(expr)) is not None and args[place].is_zero:
        args[place] = sympy.Integer(1)
    # torch's own remainder refuses a negative number.
    return sympy.Mod(*args) if isinstance(expr, symbols.REMAINDERS) else expr.func(*args)


def upper_bound(size: sympy.Expr, ranges: Ranges) -> int:
    """By interval arithmetic, which is loose where a symbol occurs twice, so those ranges are bisected."""
    size, repeated = _prepared(size)
    reached = _interval(size, _top(ranges))[1]
    tiebreaks = itertools.count(0, -1)
    waiting = [(-_interval(size, ranges)[1], next(tiebreaks), ranges)]
    for _ in range(MOST_BISECTIONS):
        negated_bound, _, highest = waiting[0]
        wide = [symbol for symbol in repeated if highest[symbol][0] < highest[symbol][1]]
        if not wide or -negated_bound <= reached:
            break
        heapq.heappop(waiting)
        symbol = max(wide, key=lambda symbol: _relative_width(highest[symbol]))
        low, high = highest[symbol]
        middle = (low + high) // 2
        for half in ({**highest, symbol: (low, middle)}, {**highest, symbol: (middle + 1, high)}):
            heapq.heappush(waiting, (-_interval(size, half)[1], next(tiebreaks), half))
    return math.floor(-waiting[0][0])


def _top(ranges: Ranges) -> Ranges:
    return {symbol: (high, high) for symbol, (_, high) in ranges.items()}


def _relative_width(interval: Interval) -> float:
    low, high = interval
    return (high - low) / max(abs(low), abs(high))


@lru_cache(maxsize=4096)
def _prepared(size: sympy.Expr) -> tuple[sympy.Expr, list[sympy.Symbol]]:
    """The same size with its quotients cancelled, and the symbols that occur in it more than once."""
    if any(quotient.args[1].free_symbols for quotient in size.atoms(symbols.FloorDiv)):
        size = sympy.expand(size).replace(lambda term: term.is_Mul, _cancelled)
    counts = Counter(term for term in sympy.preorder_traversal(size) if term.is_Symbol)
    return size, sorted((symbol for symbol, count in counts.items() if count > 1), key=str)


def _cancelled(product: sympy.Expr) -> sympy.Expr:
    """`d * (n // d)` becomes `n - n % d`. It is what a reshape to (d, -1) holds."""
    for quotient in (factor for factor in product.args if isinstance(factor, symbols.FloorDiv)):
        dividend, divisor = quotient.args
        rest = product / (quotient * divisor)
        if divisor.free_symbols and sympy.denom(rest).is_number:
            return _cancelled(rest) * (dividend - symbols.PythonMod(dividend, divisor, evaluate=False))
    return product


def _divisor_place(expr: sympy.Basic) -> int | None:
    if isinstance(expr, sympy.Pow):
        return 0 if expr.exp.is_negative else None
    return 1 if isinstance(expr, (*symbols.QUOTIENTS, *symbols.REMAINDERS)) else None


def _interval(expr: Any, ranges: Ranges) -> Interval:
    if expr.is_Symbol:
        return ranges[expr]
    if not expr.args:
        return (number := _as_python(expr)), number
    if isinstance(expr, (sympy.Piecewise, symbols.Where)):
        return _either_branch(expr, ranges)
    args = [_interval(arg, ranges) for arg in expr.args]
    if expr.is_Add:
        return sum(low for low, _ in args), sum(high for _, high in args)
    if expr.is_Mul:
        return reduce(_product, args)
    if isinstance(expr, symbols.REMAINDERS):
        return _remainder(*args)
    if isinstance(expr, symbols.ModularIndexing):
        return _remainder(_quotient(*args[:2]), args[2])
    if isinstance(expr, symbols.FloorDiv):
        return _quotient(*args)
    if isinstance(expr, symbols.MAXIMA + symbols.MINIMA):
        choose = max if isinstance(expr, symbols.MAXIMA) else min
        return choose(low for low, _ in args), choose(high for _, high in args)
    return _at_corners(expr, args)


def _product(left: Interval, right: Interval) -> Interval:
    return _hull([x * y for x in left for y in right])


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    return _hull([x // y for x in dividend for y in _divisors(divisor)])


def _remainder(dividend: Interval, divisor: Interval) -> Interval:
    (low, high), divisors = dividend, _divisors(divisor)
    if len(divisors) == 1 and low // divisors[0] == high // divisors[0]:
        return low % divisors[0], high % divisors[0]
    return min(min(divisors) + 1, 0), max(max(divisors) - 1, 0)


def _at_corners(expr: Any, args: list[Interval]) -> Interval:
    """For roots, powers, casts and rounding, which only rise or fall with an argument on each side of 0."""
    corners = [[low, high, *([0] if low < 0 < high else [])] for low, high in args]
    if (place := _divisor_place(expr)) is not None:
        corners[place] = _divisors(args[place])
    values = (expr.func(*map(sympy.sympify, corner)) for corner in itertools.product(*corners))
    return _hull([_as_python(value) for value in values if value.is_real] or [0])


def _either_branch(expr: Any, ranges: Ranges) -> Interval:
    if all(ranges[symbol][0] == ranges[symbol][1] for symbol in expr.free_symbols):
        return _interval(value_at(expr, {symbol: ranges[symbol][0] for symbol in expr.free_symbols}), ranges)
    branches = expr.args[1:] if isinstance(expr, symbols.Where) else [branch.expr for branch in expr.args]
    return _hull([end for branch in branches for end in _interval(branch, ranges)])


def _divisors(interval: Interval) -> list[Any]:
    """Those at which a quotient can be at its extremes."""
    low, high = interval
    return list({each or 1 for each in (low, -1, 1, high) if low <= each <= high})


def _hull(values: list[Any]) -> Interval:
    return min(values), max(values)


def _as_python(number: Any) -> int | Fraction | float:
    if number.is_Integer:
        return number.p
    return Fraction(number.p, number.q) if number.is_Rational else float(number)
