"""Follows the tiled rows through one node, from an operand or a result to all the others."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from ..joint import kinds, named_arguments, nodes, ops, symbols
from ..joint.nodes import Slot, op_of, value_of
from .rules import Way, Whole, ways
from .sizes import STAYS_WHOLE, Size, is_computable, is_dense, plain, quotient, shape_of

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
SLICES = ("slice", "slice_backward", "slice_scatter")
MOST_DROPPED_ROWS = 8
"""A slice may drop this many last rows, as a shifted loss does. The last tile makes up for them."""


@dataclass(frozen=True)
class Axis:
    """Where the rows are in a tensor: dimension `dim`, read as [outer, rows, whatever remains]."""

    dim: int
    outer: Size
    rows: Size


@dataclass(frozen=True)
class Slicing:
    """How one op runs on a tile."""

    inputs: dict[Slot, Axis]
    outputs: tuple[Axis | Whole, ...]
    is_mean: bool = False
    dropped_rows: int | None = None
    """For a slice along the rows, how many it leaves off the end."""
    is_padding: bool = False
    """It pads the end of the rows, which only the last tile does."""

    def axes(self) -> list[Axis]:
        return [*self.inputs.values(), *(part for part in self.outputs if isinstance(part, Axis))]


def slicing_at(node: fx.Node, place: Slot | int, axis: Axis) -> Slicing | None:
    """How `node` runs when the operand in this slot, or the result with this index, is tiled so."""
    if not can_tile(node):
        return None
    if is_reshape(node):
        return _reshape(node, place, axis)
    if op_of(node) in SLICES and named_arguments(node)["dim"] % value_of(node).dim() == axis.dim:
        return _shortening(node, place, axis)
    if op_of(node) == "constant_pad_nd" and any(_pads(node, axis)):
        return _lengthening(node, place, axis)
    if "group_norm" in op_of(node) and axis.outer != 1:  # Such a tile is a copy, in another layout.
        return None
    for way in ways(node):
        dim = way.outputs[place] if isinstance(place, int) else way.inputs.get(place)
        if dim == axis.dim and _is_usable(node, way):
            inputs = {slot: replace(axis, dim=dim) for slot, dim in way.inputs.items()}
            outputs = (out if isinstance(out, Whole) else replace(axis, dim=out) for out in way.outputs)
            return Slicing(inputs, tuple(outputs), way.is_mean)
    return None


def can_tile(node: fx.Node) -> bool:
    if not op_of(node) or not kinds.is_movable(node) or node.meta.get(STAYS_WHOLE):
        return False
    returned = [value for value in nodes.returned_values(node) if isinstance(value, torch.Tensor)]
    tensors = [*returned[:1], *(value_of(operand) for operand in nodes.operands(node).values())]
    return bool(returned) and all(map(_is_ordinary, tensors))


def _is_ordinary(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_complex():
        return False
    return all(isinstance(size, int) or is_computable(size) for size in tensor.shape)


def is_reshape(node: fx.Node) -> bool:
    """Whether it keeps the elements and their order."""
    if op_of(node) == "as_strided":  # Inductor's GroupNorm reshapes with it.
        source, result = value_of(node.args[0]), value_of(node)
        is_whole = not ops.is_view(node.args[0]) and not named_arguments(node)["storage_offset"]
        is_same = symbols.expression(source.numel()) == symbols.expression(result.numel())
        return (
            is_whole
            and is_same
            and node.args[0].op != "placeholder"
            and is_dense(source)
            and is_dense(result)
        )
    return op_of(node) in RESHAPES and node.target is not torch.ops.aten.view.dtype


def _is_usable(node: fx.Node, way: Way) -> bool:
    """The sliced dimensions must be one length, and the results must be able to be put together."""
    operands = nodes.operands(node)
    sliced = [(value_of(operands[slot]), dim) for slot, dim in way.inputs.items()]
    for index, result in nodes.results(node):
        value, output = value_of(result), way.outputs[index]
        if not isinstance(value, torch.Tensor) or output is Whole.SAME:
            continue
        if output is Whole.SUM and value.dtype == torch.bool:
            return False
        if isinstance(output, int):
            sliced.append((value, output))
    lengths = {plain(shape_of(value)[dim]) if dim < value.dim() else None for value, dim in sliced}
    return len(lengths) == 1 and None not in lengths


def _reshape(node: fx.Node, place: Slot | int, axis: Axis) -> Slicing | None:
    slot, source = next(iter(nodes.operands(node).items()))
    before, after = shape_of(value_of(source)), shape_of(value_of(node))
    if isinstance(place, int):
        found = _same_rows(axis, after, before)
        return Slicing({slot: found}, (axis,)) if found else None
    found = _same_rows(axis, before, after)
    return Slicing({slot: axis}, (found,)) if found else None


def _same_rows(axis: Axis, shape: list[Size], reshaped: list[Size]) -> Axis | None:
    """Where the rows go in a reshape, if they stay within one dimension."""
    if 0 in shape:
        return None
    ahead = math.prod(shape[: axis.dim]) * axis.outer
    for dim, size in enumerate(reshaped):
        outer = quotient(ahead, math.prod(reshaped[:dim]))
        if outer is not None and quotient(size, outer * axis.rows) is not None:
            return Axis(dim, outer, axis.rows)
    return None


def end_pad_index(rank: int, axis: Axis) -> int:
    """Where a padding's list has the amount that follows the rows."""
    return 2 * (rank - 1 - axis.dim) + 1


def _pads(node: fx.Node, axis: Axis) -> list[int | fx.Node]:
    end = end_pad_index(value_of(node).dim(), axis)
    return named_arguments(node)["pad"][end - 1 : end + 1]


def _lengthening(node: fx.Node, place: Slot | int, axis: Axis) -> Slicing | None:
    """On a GPU, Inductor pads the rows of a matmul to a multiple of 4 or 8."""
    before, after = _pads(node, axis)
    given, padded = (plain(shape_of(value_of(each))[axis.dim]) for each in (node.args[0], node))
    if before != 0 or not isinstance(after, int) or abs(after) > MOST_DROPPED_ROWS:
        return None
    if axis.rows != (padded if isinstance(place, int) else given):
        return None
    return Slicing({("self", 0): replace(axis, rows=given)}, (replace(axis, rows=padded),), is_padding=True)


def _shortening(node: fx.Node, place: Slot | int, axis: Axis) -> Slicing | None:
    given, operands = named_arguments(node), nodes.operands(node)
    tensors: dict[Slot | int, fx.Node] = {0: node}
    tensors.update(operands.items())
    lengths = {key: plain(shape_of(value_of(tensor))[axis.dim]) for key, tensor in tensors.items()}
    dropped = plain(lengths[0] - lengths[next(reversed(operands))])
    if given["start"] not in (0, None) or given["step"] != 1 or lengths[place] != axis.rows:
        return None
    if not isinstance(dropped, int) or abs(dropped) > MOST_DROPPED_ROWS:
        return None
    inputs = {slot: replace(axis, rows=lengths[slot]) for slot in operands}
    return Slicing(inputs, (replace(axis, rows=lengths[0]),), dropped_rows=abs(dropped))
