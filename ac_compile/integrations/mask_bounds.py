"""Whether a mask is causal or full, by interval arithmetic, without building it.

A value with the mask's rows and columns is known only by its bounds in each row: left of the diagonal, on
it, and right of it. Those take memory in proportion to the length, and the same kernels at any length.
Bounds may be too wide, which keeps a mask that could have gone. They are never too narrow.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(enum.Enum):
    CAUSAL = enum.auto()
    FULL = enum.auto()
    OTHER = enum.auto()


class Bounds(NamedTuple):
    """Both broadcast to (..., rows, 3), or to (..., rows, 1) if the mask has no diagonal.

    They have the value's own dtype, so that operators promote them as they would it. The first row has
    nothing on its left and the last nothing on its right, so those two entries mean nothing.
    """

    low: Any
    high: Any


def bounds_of(value: Any, has_diagonal: bool) -> Bounds:
    """Of a number, or of a tensor that broadcasts to the mask."""
    if not isinstance(value, Tensor) or value.dim() == 0 or value.shape[-1] == 1:
        return Bounds(value, value)
    if not has_diagonal:
        return Bounds(value.amin(-1, keepdim=True), value.amax(-1, keepdim=True))
    if value.dim() > 1 and value.shape[-2] > 1:
        return _bounds_of_matrix(value)
    by_column = value.squeeze(-2) if value.dim() > 1 else value
    low, high = (
        torch.stack([_before(by_column, scan), by_column, _after(by_column, scan)], -1)
        for scan in (torch.cummin, torch.cummax)
    )
    return Bounds(low, high)


def pattern_of(mask: Bounds, rows: int, has_diagonal: bool) -> Pattern:
    """This is the one place where the host waits for the device."""
    if not has_diagonal:
        return Pattern.FULL if mask.low.all().tolist() else Pattern.OTHER
    surely, possibly = (each.expand(*each.shape[:-2], rows, 3) for each in mask)
    facts = (
        surely[..., 1:, 0].all(),
        surely[..., 1].all(),
        surely[..., :-1, 2].all(),
        possibly[..., :-1, 2].any(),
    )
    sees_earlier, sees_itself, sees_all_later, may_see_later = torch.stack(facts).tolist()
    if not (sees_earlier and sees_itself):
        return Pattern.OTHER
    return Pattern.FULL if sees_all_later else Pattern.OTHER if may_see_later else Pattern.CAUSAL


def can_cast(source: torch.dtype, dtype: torch.dtype) -> bool:
    return dtype == torch.bool or torch.promote_types(source, dtype) == dtype


def cast(x: Bounds, dtype: torch.dtype, device: torch.device) -> Bounds:
    # A tensor of no dimensions would have less say in the dtype of a result than its expansion has.
    low, high = map(torch.atleast_1d, _truth(x) if dtype == torch.bool else x)
    return Bounds(low.to(device, dtype), high.to(device, dtype))


def _before(values: Tensor, scan: Callable[..., Any]) -> Tensor:
    return scan(values, -1).values.roll(1, -1)


def _after(values: Tensor, scan: Callable[..., Any]) -> Tensor:
    return _before(values.flip(-1), scan).flip(-1)


def _bounds_of_matrix(matrix: Tensor) -> Bounds:
    """What is right of the diagonal in a row is above it in one of the later columns."""
    left, above = _before_the_diagonal(matrix, -1), _before_the_diagonal(matrix, -2)
    diagonal = matrix.diagonal(0, -2, -1)
    return Bounds(
        torch.stack([left.low, diagonal, _after(above.low, torch.cummin)], -1),
        torch.stack([left.high, diagonal, _after(above.high, torch.cummax)], -1),
    )


def _before_the_diagonal(matrix: Tensor, dim: int) -> Bounds:
    """If a line's first minimum is not before the diagonal, all that is there is at least one more."""
    diagonal = torch.arange(matrix.shape[dim], device=matrix.device)
    (low, first_low), (high, first_high) = matrix.min(dim), matrix.max(dim)
    # Booleans cannot be subtracted, and `~(~x + 1)` is `x - 1`.
    return Bounds(low + (first_low >= diagonal), ~(~high + (first_high >= diagonal)))


def _truth(x: Bounds) -> Bounds:
    if x.low.dtype == torch.bool:
        return x
    return Bounds((x.low > 0) | (x.high < 0), (x.low != 0) | (x.high != 0))


def _inverted(x: Bounds) -> Bounds:
    return Bounds(~x.high, ~x.low)


def _less(compare: Callable[..., Any], x: Bounds, y: Bounds) -> Bounds:
    return Bounds(compare(x.high, y.low), compare(x.low, y.high))


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return _bitwise(operator.and_, _less(operator.le, x, y), _less(operator.le, y, x))


def _bitwise(combine: Callable[..., Any], x: Bounds, y: Bounds) -> Bounds:
    """`&` and `|` rise with their arguments only as long as those are 0 or 1."""
    found = Bounds(combine(x.low, y.low), combine(x.high, y.high))
    if found.low.dtype == torch.bool:
        return found
    return _only_where((x.low >= 0) & (x.high <= 1) & (y.low >= 0) & (y.high <= 1), found)


def _sum(combine: Callable[..., Any], x: Bounds, y_for_low: Any, y_for_high: Any) -> Bounds:
    """Moving one argument at a time, the sum falls only if it has wrapped around."""
    found = Bounds(combine(x.low, y_for_low), combine(x.high, y_for_high))
    if found.low.dtype == torch.bool:
        return found
    middle = combine(x.high, y_for_low)
    return _only_where((found.low <= middle) & (middle <= found.high), found)


def _only_where(holds: Tensor, x: Bounds) -> Bounds:
    """Elsewhere it may be anything."""
    limits = torch.iinfo(x.low.dtype)
    return Bounds(x.low.where(holds, limits.min), x.high.where(holds, limits.max))


RULES: dict[str, Callable[..., Bounds]] = {
    "le": partial(_less, operator.le),
    "lt": partial(_less, operator.lt),
    "ge": lambda x, y: _less(operator.le, y, x),
    "gt": lambda x, y: _less(operator.lt, y, x),
    "eq": _equal,
    "ne": lambda x, y: _inverted(_equal(x, y)),
    "add": lambda x, y: _sum(operator.add, x, y.low, y.high),
    "sub": lambda x, y: _sum(operator.sub, x, y.high, y.low),
    "invert": _inverted,
    "logical_not": lambda x: _inverted(_truth(x)),
    "logical_and": lambda x, y: _bitwise(operator.and_, _truth(x), _truth(y)),
    "logical_or": lambda x, y: _bitwise(operator.or_, _truth(x), _truth(y)),
    **dict.fromkeys(("and", "and_", "bitwise_and"), partial(_bitwise, operator.and_)),
    **dict.fromkeys(("or", "or_", "bitwise_or"), partial(_bitwise, operator.or_)),
}
"""By the name of the op."""
