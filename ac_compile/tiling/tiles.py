"""Where the tiles begin and end, how one is cut from a tensor, and how they are joined again."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from ..joint import nodes
from .builder import Builder
from .sizes import Size, floor_divide, plain, quotient, shape_of
from .slicings import Axis

aten = torch.ops.aten


@dataclass(frozen=True)
class Tiles:
    count: int
    rows: Size
    """Of the shortest tensor. In a longer one the last tile takes the rest."""

    def start(self, tile: int) -> Size:
        if isinstance(self.rows, int):
            return tile * self.rows // self.count
        return tile * floor_divide(self.rows, self.count)  # One length for all but the last: fewer kernels.

    def length(self, axis: Axis, tile: int) -> Size:
        end = axis.rows if tile == self.count - 1 else self.start(tile + 1)
        return plain(end - self.start(tile))

    def shape(self, tensor: torch.Tensor, axis: Axis, tile: int) -> list[Size]:
        shape = shape_of(tensor)
        return with_size(shape, axis.dim, axis.outer * self.length(axis, tile) * _inner(shape, axis))

    def cut(
        self, builder: Builder, whole: fx.Node, axis: Axis, tile: int, *, copies: bool = False
    ) -> fx.Node:
        tensor = nodes.value_of(whole)
        shape, wanted = shape_of(tensor), self.shape(tensor, axis, tile)
        if nodes.is_constant(whole):
            return builder.full(wanted, whole.args[1], tensor)
        inner = _inner(shape, axis)
        start = self.start(tile) * inner
        bounds = builder.shape([start, start + self.length(axis, tile) * inner])
        take = aten.slice_copy.Tensor if copies else aten.slice.Tensor
        if axis.outer == 1:
            return builder.call(take, whole, axis.dim, *bounds)
        unfolded = builder.reshape(whole, _unfolded(shape, axis))
        return builder.reshape(builder.call(take, unfolded, axis.dim + 1, *bounds), wanted)

    def join(self, builder: Builder, pieces: list[fx.Node], axis: Axis, shape: list[Size]) -> fx.Node:
        if axis.outer == 1:
            return builder.call(aten.cat.default, pieces, axis.dim)
        unfolded = [builder.reshape(p, _unfolded(shape_of(nodes.value_of(p)), axis)) for p in pieces]
        return builder.reshape(builder.call(aten.cat.default, unfolded, axis.dim + 1), shape)


def with_size(shape: list[Size], dim: int, *sizes: Size) -> list[Size]:
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def _inner(shape: list[Size], axis: Axis) -> Size:
    return _exactly(shape[axis.dim], axis.outer * axis.rows)


def _unfolded(shape: list[Size], axis: Axis) -> list[Size]:
    return with_size(shape, axis.dim, axis.outer, _exactly(shape[axis.dim], axis.outer))


def _exactly(size: Size, divisor: Size) -> Size:
    found = quotient(size, divisor)
    assert found is not None, f"{divisor} does not divide {size}"
    return found
