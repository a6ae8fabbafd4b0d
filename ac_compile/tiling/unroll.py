"""Replaces a region's ops with a copy for each tile, and joins the results that are needed whole."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ..joint import named_arguments, nodes, ops
from ..joint.nodes import op_of, value_of
from .builder import Builder
from .loops import Loop, loops, pass_windows
from .region import Region
from .rules import Whole
from .sizes import Scale, Size, is_dense, shape_of, stride_order
from .slicings import Axis, Slicing, end_pad_index, is_reshape
from .tiles import Tiles, with_size

aten = torch.ops.aten
_RESULT_SHAPES = ("size", "input_sizes")
"""Parameters that spell out the shape of the result."""
_STATISTICS = ("mean", "rstd", "logsumexp")
"""What a backward kernel has from its own forward. It takes that layout for granted, and ignores strides."""
_PRODUCTS = {2: (aten.mm.default, aten.addmm.default), 3: (aten.bmm.default, aten.baddbmm.default)}
_MATMULS = ("mm", "bmm", "addmm", "baddbmm")
_MANY_TILES = 4
"""With fewer, a kernel for each tile costs less than copying its inputs."""
_SMALL = 16
"""An input is small if the loop's largest result is this many times its size."""
PAIRED_BYTES = 2**16
"""Adding in pairs holds a few terms at once, so larger ones are added in a chain."""
_TO_THE_END = 2**63 - 1


def unroll(builder: Builder, region: Region, tiles: Tiles, scale: Scale) -> None:
    order = list(builder.graph.nodes)
    windows = pass_windows(order, {node: place for place, node in enumerate(order)}, region)
    for window in windows:
        region = region.bridged(window)
    Unroller(builder, region, tiles, scale).replace(windows, [loops(each, region, scale) for each in windows])


class Unroller:
    def __init__(self, builder: Builder, region: Region, tiles: Tiles, scale: Scale) -> None:
        self.builder, self.region, self.tiles, self.scale = builder, region, tiles, scale
        self.needed = region.needed_whole()
        self.wholes: dict[fx.Node, fx.Node] = {}
        self.pieces: list[dict[fx.Node, fx.Node]] = [{} for _ in range(tiles.count)]
        self.totals: dict[fx.Node, list[fx.Node]] = {}
        self.slices: dict[tuple[fx.Node, Axis], fx.Node] = {}

    def replace(self, windows: list[list[fx.Node]], loops_of_each: list[list[Loop]]) -> None:
        originals = [node for window in windows for node in window if node in self.region]
        for window, found in zip(windows, loops_of_each, strict=True):
            self.builder.place_before(anchor := window[-1].next)
            for loop in found:
                self.run(loop)
                for node in loop.after:
                    anchor.prepend(node)
        for value, whole in self.wholes.items():
            value.replace_all_uses_with(whole)
        for node in reversed(originals):
            self.builder.graph.erase_node(node)

    def run(self, loop: Loop) -> None:
        copied = self._worth_copying(loop)
        for tile in range(self.tiles.count):
            self.slices = {}
            for (value, axis), reader in copied.items():
                self.builder.imitate(reader, tagged=False)
                self.slices[value, axis] = self.tiles.cut(self.builder, value, axis, tile, copies=True)
            for node in loop.body:
                self.pieces[tile][node] = self._piece(node, tile)
        for node in loop.body:
            if node in self.needed:
                self.builder.imitate(node)
                self.wholes[node] = self._whole(node)

    def _worth_copying(self, loop: Loop) -> dict[tuple[fx.Node, Axis], fx.Node]:
        """Small inputs such as labels, each with its first reader.

        Inductor writes a view's offset into the kernel, so each tile would compile its own. With a
        copy they all share one.
        """
        small = max(map(self.scale.computed_bytes, loop.body), default=0) / _SMALL
        copied: dict[tuple[fx.Node, Axis], fx.Node] = {}
        if self.tiles.count < _MANY_TILES:
            return copied
        for op in (
            node for node in loop.body if node in self.region.slicings and op_of(node) not in _MATMULS
        ):
            operands = nodes.operands(op)
            for slot, axis in self.region.slicings[op].inputs.items():
                value = operands[slot]
                if (
                    value not in self.region
                    and self.scale.bytes(value) <= small
                    and is_dense(value_of(value))
                ):
                    copied.setdefault((value, axis), op)
        return copied

    def _piece(self, node: fx.Node, tile: int) -> fx.Node:
        slicing = self.region.slicings[nodes.producer(node)]
        if ops.is_element(node):
            self.builder.imitate(node)
            piece = self.builder.element(self.pieces[tile][node.args[0]], node.args[1])
        else:
            self.builder.imitate(node, tagged=False)
            changes = self._operands(node, slicing, tile)
            self.builder.imitate(node)
            if node in self.totals and op_of(node) in _MATMULS:
                return self._add_product(node, changes)
            piece = self._apply(node, slicing, changes, tile)
        if not nodes.is_tensor(node):
            return piece
        if slicing.is_mean:
            piece = self._weighted(piece, node, next(iter(slicing.inputs.values())), tile)
        return self._add(node, piece, tile) if self.region.part(node) is Whole.SUM else piece

    def _operands(self, node: fx.Node, slicing: Slicing, tile: int) -> dict[str, Any]:
        given = named_arguments(node)
        changes: dict[str, Any] = {}
        for (name, place), operand in nodes.operands(node).items():
            piece = self._read(operand, slicing.inputs.get((name, place)), tile)
            if name in _STATISTICS:
                piece = self.builder.dense(piece, stride_order(value_of(operand)))
            if isinstance(given[name], list | tuple):
                changes.setdefault(name, list(given[name]))[place] = piece
            else:
                changes[name] = piece
        return changes

    def _read(self, value: fx.Node, axis: Axis | None, tile: int) -> fx.Node:
        part = self.region.part(value) if value in self.region else None
        if part is not None and part == axis:
            return self.pieces[tile][value]
        whole = self.pieces[tile][value] if part is Whole.SAME else self.wholes.get(value, value)
        if axis is None:
            return whole
        if (whole, axis) not in self.slices:
            self.slices[whole, axis] = self._cut(whole, axis, tile)
        return self.slices[whole, axis]

    def _cut(self, whole: fx.Node, axis: Axis, tile: int) -> fx.Node:
        return self.tiles.cut(self.builder, whole, axis, tile)

    def _apply(self, node: fx.Node, slicing: Slicing, changes: dict[str, Any], tile: int) -> fx.Node:
        given = named_arguments(node)
        if is_reshape(node):
            return self.builder.reshape(next(iter(changes.values())), self._shape(node, tile))
        for name in given:
            if name in _RESULT_SHAPES or (name == "input_size" and op_of(node).startswith("upsample")):
                changes[name] = self.builder.shape(self._shape(node, tile))
            elif isinstance(given[name], fx.Node) and given[name] in self.region and name not in changes:
                changes[name] = self.pieces[tile][given[name]]  # An attention's longest sequence.
        if "HxW" in given:  # GroupNorm is told its batch size.
            changes["N"] = self.builder.size(shape_of(value_of(changes["input"]))[0])
        if slicing.dropped_rows is not None:
            is_shortened = slicing.dropped_rows and tile == self.tiles.count - 1
            changes["end"] = -slicing.dropped_rows if is_shortened else _TO_THE_END
        if slicing.is_padding and tile < self.tiles.count - 1:
            changes["pad"] = list(given["pad"])
            changes["pad"][end_pad_index(value_of(node).dim(), slicing.inputs["self", 0])] = 0
        return self.builder.call_like(node, changes)

    def _shape(self, node: fx.Node, tile: int) -> list[Size]:
        axis = self.region.part(node)
        assert isinstance(axis, Axis)
        return self.tiles.shape(value_of(node), axis, tile)

    def _weighted(self, piece: fx.Node, node: fx.Node, axis: Axis, tile: int) -> fx.Node:
        call, rows = self.builder.call, self.tiles.length(axis, tile)
        if self.region.part(node) is Whole.SUM:
            piece = self.builder.cast(piece, wide_type(node))
        if isinstance(rows, int) and isinstance(axis.rows, int):
            return call(aten.mul.Tensor, piece, rows / axis.rows)
        wide = call(aten.mul.Tensor, self.builder.cast(piece, wide_type(node)), self.builder.size(rows))
        return self.builder.cast(
            call(aten.div.Tensor, wide, self.builder.size(axis.rows)), value_of(piece).dtype
        )

    def _add(self, node: fx.Node, term: fx.Node, tile: int) -> fx.Node:
        """Small terms are added in pairs, as `sum` does: a long chain would round more."""
        in_pairs = op_of(node) not in _MATMULS and self.scale.bytes(node) <= PAIRED_BYTES
        waiting = self.totals.setdefault(node, [])
        if in_pairs or not waiting:
            term = self.builder.cast(term, wide_type(node))
        done = tile + 1
        while waiting and (not in_pairs or done % 2 == 0 or tile == self.tiles.count - 1):
            term, done = self.builder.call(aten.add.Tensor, waiting.pop(), term), done // 2
        waiting.append(term)
        return term

    def _add_product(self, node: fx.Node, changes: dict[str, Any]) -> fx.Node:
        """A later term of a matmul along the rows. The first one has brought the bias."""
        *_, left, right = changes.values()
        product, accumulate = _PRODUCTS[value_of(node).dim()]
        alpha = named_arguments(node).get("alpha", 1)
        options = {} if alpha == 1 else {"alpha": alpha}
        if value_of(left).dtype == wide_type(node):
            total = self.builder.call(accumulate, self.totals[node][0], left, right, **options)
        else:
            term = self.builder.call(product, left, right)
            total = self.builder.call(aten.add.Tensor, self.totals[node][0], term, **options)
        self.totals[node] = [total]
        return total

    def _whole(self, node: fx.Node) -> fx.Node:
        if ops.is_view(node):
            return self.builder.copy(node, self.wholes)
        part, value = self.region.part(node), value_of(node)
        if part is Whole.SAME or value is None:
            return self.pieces[0][node]
        order = stride_order(value)
        if isinstance(part, Axis):
            pieces = [self.builder.permute(pieces[node], order) for pieces in self.pieces]
            axis = Axis(order.index(part.dim), part.outer, part.rows)
            length = shape_of(value)[part.dim]
            shape = with_size(shape_of(value_of(pieces[0])), axis.dim, length)
            joined = self.builder.contiguous(self.tiles.join(self.builder, pieces, axis, shape))
            # Later views, and the caller, rely on the strides that the original had.
            return self.builder.unpermute(joined, order)
        return self.builder.dense(self.builder.cast(self.totals[node][0], value.dtype), order)


def wide_type(node: fx.Node) -> torch.dtype:
    """The type in which the tiles' terms are added."""
    dtype = value_of(node).dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
