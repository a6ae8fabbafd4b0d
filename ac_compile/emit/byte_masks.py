"""Boolean masks that Inductor stores on a CPU, kept as bytes of 0 and 1.

Its C++ writes and reads a bool in a scalar loop, which takes as long as some forty additions. By way of
float32, a byte is converted a vector at a time. The values and the memory are the same.
"""

from __future__ import annotations

import torch
from torch import fx

from ..joint import fakes, ops
from ..lift import Lifted

LEAST_ELEMENTS = 2**12
"""A smaller mask takes about as long as launching its kernel, in either type."""


def worth_converting(lifted: Lifted) -> set[fx.Node]:
    pairs = zip(lifted.op_nodes, lifted.problem.ops, strict=True)
    loops = {node: op.loop for node, op in pairs if node is not None and op.loop}
    fusible = lifted.derived | loops.keys()
    return {
        node
        for node, length in loops.items()
        if length >= LEAST_ELEMENTS
        and ops.is_pointwise(node.target)
        and [(tensor.dtype, tensor.device.type) for tensor in ops.tensors_of(node)] == [(torch.bool, "cpu")]
        and _is_only_read_in_loops(node, fusible)
    }


def as_bytes(graph: fx.Graph, mask: fx.Node) -> fx.Node:
    return _converted(graph, _converted(graph, mask, torch.float32), torch.uint8)


def as_mask(graph: fx.Graph, stored: fx.Node) -> fx.Node:
    return _call(graph, torch.ops.aten.ne.Scalar, _converted(graph, stored, torch.float32), 0)


def _is_only_read_in_loops(node: fx.Node, fusible: set[fx.Node]) -> bool:
    """Any other reader would need the real mask in memory, beside the bytes."""
    return all(
        ops.name_of(user.target) != "as_strided" and _is_only_read_in_loops(user, fusible)
        if ops.is_view(user)
        else user in fusible and ops.is_pointwise(user.target) and not ops.is_mutating(user.target)
        for user in node.users
    )


def _converted(graph: fx.Graph, source: fx.Node, dtype: torch.dtype) -> fx.Node:
    return _call(graph, torch.ops.prims.convert_element_type.default, source, dtype)


def _call(graph: fx.Graph, target: fx.node.Target, source: fx.Node, argument: object) -> fx.Node:
    node, value = graph.call_function(target, (source, argument)), source.meta["val"]
    with fakes.faking([value, *value.shape]):
        node.meta["val"] = target(value, argument)
    return node
