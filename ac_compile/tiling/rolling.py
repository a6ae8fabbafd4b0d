"""Replaces a region's ops with a loop over equal tiles, whose body is written once.

The body takes its tile of each whole tensor by the number of the turn. It adds its terms of each sum to a
total, and writes its rows of each joined result into one. So the number of tiles costs no nodes.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from ..joint import aot, nodes, ops, symbols, turns
from ..joint.nodes import op_of, value_of
from .builder import Builder
from .loops import Loop, loops, span
from .region import Region
from .rules import Whole
from .sizes import STAYS_WHOLE, Scale, Size, is_computable, quotient, shape_of, stride_order
from .slicings import Axis
from .tiles import Tiles, with_size
from .unroll import PAIRED_BYTES, Unroller, wide_type

aten = torch.ops.aten


def can_roll(region: Region) -> bool:
    """Whether one body serves every tile, and all that leaves it is a total."""
    rows = {axis.rows for slicing in region.slicings.values() for axis in slicing.axes()}
    numbers = (value_of(n) for op in region.slicings for n in op.all_input_nodes if symbols.is_symbolic(n))
    sliced = (nodes.operands(op)[slot] for op, slicing in region.slicings.items() for slot in slicing.inputs)
    leaving = list(region.needed_whole())
    return (
        len(rows) == 1
        and isinstance(rows.pop(), int)
        and len({value_of(value).device for value in sliced}) == 1
        and all(isinstance(number, torch.SymInt) and is_computable(number) for number in numbers)
        and all(nodes.is_tensor(value) and region.part(value) is not Whole.SAME for value in leaving)
        # Each turn would add the bias.
        and not any(op_of(v) in ("addmm", "baddbmm") and region.part(v) is Whole.SUM for v in leaving)
    )


def roll(builder: Builder, region: Region, tiles: Tiles, scale: Scale, fused: bool) -> bool:
    """For a region that is all in the forward. False, with nothing changed, if it is not one loop."""
    window = span(list(builder.graph.nodes), region)
    region = region.bridged(window)
    found = loops(window, region, scale)
    if sum(bool(loop.body) for loop in found) != 1 or not can_roll(region):
        return False
    _Roller(builder, region, tiles, scale, fused).replace([window], [found])
    return True


class _Roller(Unroller):
    def __init__(self, builder: Builder, region: Region, tiles: Tiles, scale: Scale, fused: bool) -> None:
        super().__init__(builder, region, tiles, scale)
        self.fused = fused

    def run(self, loop: Loop) -> None:
        if not loop.body:
            return
        builder = self.builder
        leaving = [node for node in loop.body if node in self.needed and not ops.is_view(node)]
        shapes = [[1], *map(self._total_shape, leaving)]
        builder.imitate(loop.body[0], tagged=False)
        opened = builder.marker(turns.open_loop, self.tiles.count, [*map(builder.shape, shapes)])
        self.turn, *totals = self._totals(opened, leaving)
        total_of, additions = dict(zip(leaving, totals, strict=True)), []
        for node in loop.body:
            self.pieces[0][node] = self._piece(node, 0)
            if node in total_of:
                builder.imitate(node, tagged=False)
                additions.append(self._put(node, total_of[node]))
        results = builder.marker(turns.loop_results, builder.marker(turns.close_loop, additions))
        total_of = dict(zip(leaving, self._totals(results, leaving)[1:], strict=True))
        for node in loop.body:
            if node in self.needed:
                builder.imitate(node, tagged=False)
                is_total = node in total_of
                self.wholes[node] = (
                    self._restored(node, total_of[node]) if is_total else builder.copy(node, self.wholes)
                )

    def _totals(self, marker: fx.Node, leaving: list[fx.Node]) -> list[fx.Node]:
        sliced = next(nodes.operands(op)[slot] for op, s in self.region.slicings.items() for slot in s.inputs)
        values = [torch.empty(1, dtype=torch.int64, device=value_of(sliced).device)]
        for node in leaving:
            shape = fx.map_arg(self.builder.shape(self._total_shape(node)), value_of)
            dtype = wide_type(node) if self.region.part(node) is Whole.SUM else value_of(node).dtype
            values.append(torch.empty(shape, dtype=dtype, device=value_of(node).device))
        marker.meta["val"], elements = values, []
        for index, node in enumerate([marker, *leaving]):
            self.builder.imitate(node, tagged=False)
            elements.append(self.builder.marker(operator.getitem, marker, index))
            elements[-1].meta["val"] = values[index]
        return elements

    def _total_shape(self, node: fx.Node) -> list[Size]:
        value, part = value_of(node), self.region.part(node)
        order = stride_order(value)
        shape = [shape_of(value)[dim] for dim in order]
        return self._by_turns(shape, order.index(part.dim), part) if isinstance(part, Axis) else shape

    def _by_turns(self, shape: list[Size], dim: int, axis: Axis) -> list[Size]:
        """With the turns as a dimension, which comes after `dim`."""
        each = quotient(shape[dim], axis.outer * self.tiles.count)
        assert each is not None
        return with_size(shape, dim, axis.outer, self.tiles.count, each)

    def _cut(self, whole: fx.Node, axis: Axis, tile: int) -> fx.Node:
        builder, tensor = self.builder, value_of(whole)
        strides = [*map(symbols.expression, tensor.stride())]
        if nodes.is_constant(whole) or strides[axis.dim] == 0:  # Every tile is like the first.
            return super()._cut(whole, axis, tile)
        order = list(range(tensor.dim())) if 0 in strides else stride_order(tensor)
        dim, shape = order.index(axis.dim), [shape_of(tensor)[each] for each in order]
        unfolded = builder.reshape(builder.permute(whole, order), self._by_turns(shape, dim, axis))
        if self.fused:
            taken = builder.call(aten._unsafe_index.Tensor, unfolded, [*[None] * (dim + 1), self.turn])
        else:  # It copies whole rows, where indexing goes element by element.
            taken = builder.call(aten.index_select.default, unfolded, dim + 1, self.turn)
        taken.meta[STAYS_WHOLE] = True
        wanted = self.tiles.shape(tensor, axis, tile)
        return builder.unpermute(builder.reshape(taken, [wanted[each] for each in order]), order)

    def _add(self, node: fx.Node, term: fx.Node, tile: int) -> fx.Node:
        return term

    def _put(self, node: fx.Node, total: fx.Node) -> fx.Node:
        builder, part, order = self.builder, self.region.part(node), stride_order(value_of(node))
        piece = builder.permute(self.pieces[0][node], order)
        if not isinstance(part, Axis):
            return _addition(builder, aten.add.Tensor, total, piece)
        dim = order.index(part.dim) + 1
        rows = builder.reshape(piece, with_size(shape_of(value_of(total)), dim, 1))
        return _addition(builder, aten.index_put.default, total, [*[None] * dim, self.turn], rows)

    def _restored(self, node: fx.Node, total: fx.Node) -> fx.Node:
        """Later views, and the caller, rely on the strides that the original had."""
        value, order = value_of(node), stride_order(value_of(node))
        folded = self.builder.reshape(total, [shape_of(value)[dim] for dim in order])
        return self.builder.unpermute(self.builder.cast(folded, value.dtype), order)


def add_where_made(builder: Builder, scale: Scale) -> None:
    """Has matrix products go straight into their totals, so that none exists on its own."""
    for closed in builder.graph.find_nodes(op="call_function", target=turns.close_loop):
        additions = []
        for addition in closed.args[0]:
            is_sum = addition.target is aten.add.Tensor
            additions += _straight_into(builder, scale, *addition.args) if is_sum else [addition]
        unused = [addition for addition in closed.args[0] if addition not in additions]
        closed.args = (additions,)
        for addition in unused:
            builder.graph.erase_node(addition)


def _straight_into(builder: Builder, scale: Scale, total: fx.Node, whole_term: fx.Node) -> list[fx.Node]:
    """A tiled block inside the body has made its term a chain of terms."""
    additions, waiting = [], [whole_term]
    while waiting:
        term = waiting.pop()
        builder.place_before(term.next)
        builder.imitate(term, tagged=False, phase=aot.FORWARD)
        is_own = len(term.users) == 1 and not term.kwargs and _is_like(term, total)
        if is_own and term.target is aten.mm.default:
            additions.append(_addition(builder, aten.addmm.default, total, *term.args))
        elif is_own and term.target is aten.addmm.default and _is_like(term.args[0], total):
            additions.append(_addition(builder, aten.addmm.default, total, *term.args[1:]))
            waiting.append(term.args[0])
        elif is_own and term.target is aten.add.Tensor and scale.bytes(term) > PAIRED_BYTES:
            waiting += term.args
        else:
            additions.append(_addition(builder, aten.add.Tensor, total, term))
    return additions


def _is_like(term: fx.Node, total: fx.Node) -> bool:
    ours, theirs = value_of(term), value_of(total)
    return (shape_of(ours), ours.dtype) == (shape_of(theirs), theirs.dtype)


def _addition(builder: Builder, target: torch.fx.node.Target, total: fx.Node, *args: object) -> fx.Node:
    node = builder.call(target, total, *args)
    node.meta[turns.ADDS_TO_TOTAL] = True
    return node
