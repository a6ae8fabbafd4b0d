"""Inductor's cross-entropy backward builds one-hot rows and sums them, which is a whole pass too many."""

from __future__ import annotations

import torch
from torch import fx

from ..joint import named_arguments, nodes
from ..joint.nodes import op_of, value_of
from .builder import Builder
from .sizes import is_computable, shape_of

aten = torch.ops.aten


def sum_from_labels(builder: Builder, node: fx.Node) -> None:
    """The sum of each row of `where(labels == arange(classes), hit, 0) * scale` is its only entry."""
    given, total = named_arguments(node), value_of(node)
    is_by_row = total.dim() == 2 and given.get("keepdim") and given.get("dim") in ([1], [-1])
    if is_by_row and (entries := _only_entries(builder, given["self"], shape_of(total))):
        node.replace_all_uses_with(builder.cast(entries, total.dtype))


def _only_entries(builder: Builder, rows: fx.Node, column: list) -> fx.Node | None:
    is_scaled = rows.target is aten.mul.Tensor and _has_shape(rows.args[1], column)
    if is_scaled or op_of(rows) == "prims.convert_element_type":
        entries = _only_entries(builder, rows.args[0], column)
        return entries and builder.copy(rows, {rows.args[0]: entries})
    if (labels := _labels_of(rows, column)) is None:
        return None
    call, classes = builder.call, builder.size(shape_of(value_of(rows))[1])
    is_a_class = call(aten.ge.Scalar, labels, 0), call(aten.lt.Scalar, labels, classes)
    return builder.copy(rows, {rows.args[0]: call(aten.logical_and.default, *is_a_class)})


def _labels_of(rows: fx.Node, column: list) -> fx.Node | None:
    if rows.target is not aten.where.self or rows.args[0].target is not aten.eq.Tensor:
        return None
    (matches, hit, miss), classes = rows.args, shape_of(value_of(rows))[-1]
    labels, columns = matches.args
    if not (op_of(labels) == "expand" and op_of(columns) == "view" and _has_shape(columns, [1, classes])):
        return None
    labels, columns = labels.args[0], columns.args[0]
    is_one_hot = (
        miss.target is aten.scalar_tensor.default
        and miss.args[0] == 0
        and _has_shape(hit, [])
        and _has_shape(labels, column)
        and value_of(labels).dtype == value_of(columns).dtype == torch.int64
        and counts_up(columns, classes)
    )
    return labels if is_one_hot and is_computable(classes) else None


def counts_up(node: fx.Node, length: object) -> bool:
    """Whether it is `arange(length)`."""
    is_iota = op_of(node) == "prims.iota" and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return (is_iota or node.target is aten.arange.default) and _has_shape(node, [length])


def _has_shape(node: fx.Node, shape: list) -> bool:
    return nodes.is_tensor(node) and shape_of(value_of(node)) == shape
