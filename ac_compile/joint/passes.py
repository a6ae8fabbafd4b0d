"""Which pass a node belongs to. That goes by its origin, not by whether a gradient reaches it."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import takewhile

import torch
from torch import fx

from ._torch import aot, ops
from ._torch.ops import base_of


def settle_passes(graph: fx.Graph, num_fwd_outputs: int) -> None:
    """Gives every node a pass, and makes the forward's outputs the forward's own."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    after_forward = set(takewhile(lambda node: aot.traced_in_backward(node) is not False, reversed(calls)))
    for node in calls:
        if aot.traced_in_backward(node) is None:
            aot.set_pass(node, backward=node in after_forward and len(after_forward) < len(calls))

    returned = aot.outputs_of(graph)
    needs_tangent = descendants(graph.nodes, filter(aot.is_backward_input, graph.nodes))
    for position, output in enumerate(returned[:num_fwd_outputs]):
        if isinstance(output, fx.Node) and (output in needs_tangent or _is_rewritten_later(output)):
            returned[position] = _undo_backward_write(output, needs_tangent)
    graph.output_node().args = (tuple(returned),)


def backward_nodes(nodes: list[fx.Node], outputs: list[object]) -> set[fx.Node]:
    # Passes that rewrite the graph can leave a backward tag on a node that the forward needs.
    needed = ancestors(nodes, outputs)
    calls = (node for node in nodes if node.op == "call_function" and node.target is not operator.getitem)
    traced = {node for node in calls if aot.traced_in_backward(node)} - needed
    return descendants(nodes, traced.union(filter(aot.is_backward_input, nodes)))


def ancestors(nodes: list[fx.Node], values: Iterable[object]) -> set[fx.Node]:
    """The nodes among `values`, and all that they are computed from."""
    found = {value for value in values if isinstance(value, fx.Node)}
    for node in reversed(nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def descendants(nodes: Iterable[fx.Node], roots: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(roots)
    for node in nodes:
        if node in found:
            found.update(user for user in node.users if user.op != "output")
    return found


def written_bases(node: fx.Node) -> list[fx.Node]:
    bases = []
    for target in ops.written_arguments(node):
        while ops.is_mutating((target := base_of(target)).target):
            target = target.args[0]
        bases.append(target)
    return bases


def is_epilogue(write: fx.Node) -> bool:
    """AOTAutograd ends each pass by copying new values into inputs; nothing reads the results."""
    is_copy = write.target is torch.ops.aten.copy_.default
    is_unread = all(user.op == "output" or ops.is_mutating(user.target) for user in write.users)
    return is_copy and is_unread and all(base.op == "placeholder" for base in written_bases(write))


def _is_rewritten_later(output: fx.Node) -> bool:
    return bool(aot.traced_in_backward(output)) and (
        ops.is_mutating(output.target) or aot.was_written_in_place(output)
    )


def _undo_backward_write(output: fx.Node, needs_tangent: set[fx.Node]) -> fx.Node:
    """An output that the backward writes to is traced as its later value. Returns the earlier one.

    An in-place op is traced with the old value as its first argument, so that leads back to it.
    """
    old, is_write = output, False
    while isinstance(old, fx.Node) and old.args and (old in needs_tangent or aot.traced_in_backward(old)):
        is_write |= ops.is_mutating(old.target) or aot.was_written_in_place(old)
        old = old.args[0]
    candidates = (old, base_of(old)) if is_write and isinstance(old, fx.Node) else ()
    found = next(
        (node for node in candidates if node not in needs_tangent and _form(node) == _form(output)), None
    )
    if found is None:
        raise NotImplementedError(
            f"A backward pass overwrites an output of the compiled function (at node {output.name}), and the "
            "graph no longer says what the forward returned. Clone the tensor before writing to it."
        )
    if not ops.is_mutating(output.target):
        with output.graph.inserting_before(output.graph.output_node()):
            write = output.graph.call_function(torch.ops.aten.copy_.default, (found, output))
        write.meta["val"] = found.meta["val"]
        aot.set_pass(write, backward=True)
    return found


def _form(node: fx.Node) -> list[str]:
    return [f"{tensor.dtype}{tensor.shape}" for tensor in ops.tensors_of(node)]
