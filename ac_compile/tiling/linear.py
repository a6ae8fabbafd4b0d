"""Proves that a backward op is linear in the incoming gradient. A hook that clips gradients is not."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from ..joint import named_arguments, nodes, ops
from ..joint.nodes import op_of
from .rules import RULES

_SAFE_RANGE = (torch.float32, torch.float64, torch.bfloat16)
"""Not float16: its gradients underflow unless the loss scale is applied first."""

_KEEP_ZERO = """_to_copy prims.convert_element_type clone neg sum mean cumsum flip gather index _unsafe_index
    index_select"""
_TERMS = {
    name: [set(group.split()) for group in groups]
    for names, groups in {
        "add sub rsub where": ["self other"],
        "mul": ["self", "other"],
        "div": ["self"],
        "prims.fma": ["a c", "b c"],
        "mm bmm": ["self", "mat2"],
        "addmm": ["self mat1", "self mat2"],
        "baddbmm": ["self batch1", "self batch2"],
        "cat stack": ["tensors"],
        "copy": ["src"],
        "masked_fill constant_pad_nd": ["self value"],
        "scatter scatter_add slice_scatter select_scatter": ["self src value"],
        "index_put _unsafe_index_put": ["self values"],
        "index_add": ["self source"],
    }.items()
    for name in names.split()
}
"""Each op is linear in any one of its groups of parameters, taken together."""


def is_linear(node: fx.Node, scaled: Container[fx.Node]) -> bool:
    """Whether multiplying its `scaled` inputs by a number multiplies its results by that number."""
    if nodes.is_tensor(node) and nodes.value_of(node).dtype not in _SAFE_RANGE:
        return False
    if ops.is_element(node):
        return True
    if not op_of(node) or node.target is torch.ops.aten.view.dtype:
        return False
    given = named_arguments(node)
    if given.get("rounding_mode") or given.get("reduce"):
        return False
    entries = list(nodes.entries(node))
    carriers = {name for (name, _), entry in entries if isinstance(entry, fx.Node) and entry in scaled}
    return any(
        carriers <= group and all(_scales(entry, scaled) for (name, _), entry in entries if name in group)
        for group in _groups(node)
    )


def _groups(node: fx.Node) -> list[set[str]]:
    name = op_of(node)
    is_derivative = "_backward" in name and (name in RULES or torch.Tag.pointwise in node.target.tags)
    if is_derivative or ops.is_view(node) or name in _KEEP_ZERO.split():
        return [{next(iter(named_arguments(node)))}]
    return _TERMS.get(name, [])


def _scales(entry: Any, scaled: Container[fx.Node]) -> bool:
    """Zero is a multiple of anything."""
    if isinstance(entry, fx.Node) and entry in scaled:
        return True
    while isinstance(entry, fx.Node) and op_of(entry):
        if nodes.is_constant(entry):
            entry = entry.args[1]
        elif ops.is_view(entry) or op_of(entry) in ("scalar_tensor", *_KEEP_ZERO.split()):
            entry = entry.args[0]
        else:
            return op_of(entry) in ("zeros", "zeros_like", "new_zeros")
    return isinstance(entry, int | float) and entry == 0
