"""Removes dead and duplicate work from a joint graph. Only pure ops are touched."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from ._torch import aot, ops, symbols
from ._torch.ops import base_of
from .kinds import Nature, nature_of
from .passes import settle_passes


def clean(graph: fx.Graph, num_fwd_outputs: int) -> None:
    settle_passes(graph, num_fwd_outputs)
    _merge_duplicates(graph)
    _read_sizes_early(graph)
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and _is_optional(node):
            graph.erase_node(node)


def _is_optional(node: fx.Node) -> bool:
    # An unused draw still advances the generator, and a saved tensor may need a symbol's node.
    return nature_of(node) is Nature.PURE and not symbols.bound_symbols(node)


def _read_sizes_early(graph: fx.Graph) -> None:
    """Asking a tensor for its size must not be what keeps it until the backward."""
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in list(graph.nodes):
        if (
            ops.is_builtin(node.target)
            and ops.name_of(node.target).startswith("sym_")
            and symbols.is_symbolic(node)
        ):
            tensor = node.args[0]
            (last_input if tensor.op == "placeholder" else tensor).append(node)
            aot.set_pass(node, bool(aot.traced_in_backward(tensor)))


def _merge_duplicates(graph: fx.Graph) -> None:
    # Merging these would hand the caller one tensor where it expects two.
    returned = {base_of(node) for node in aot.outputs_of(graph) if isinstance(node, fx.Node)}
    written = {base_of(target) for node in graph.nodes for target in ops.written_arguments(node)}
    if any(node.op != "placeholder" and not ops.is_mutating(node.target) for node in written):
        return
    seen: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        is_element = node.target is operator.getitem
        if is_element or (_can_merge(node) and returned.isdisjoint((node, *ops.results_of(node)))):
            place = aot.traced_in_backward(node), *map(node.meta.get, aot.CHECKPOINT_TAGS)
            key = node.target, _frozen(node.args), _frozen(tuple(node.kwargs.items())), is_element or place
            if (first := seen.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _can_merge(node: fx.Node) -> bool:
    if not ops.is_builtin(node.target) or "empty" in ops.name_of(node.target):
        return False
    return nature_of(node) is Nature.PURE and not symbols.binds_unbacked(node)


def _frozen(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    # By text, since 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return value if isinstance(value, fx.Node) else repr(value)
