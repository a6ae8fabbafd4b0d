"""Moves a scheduled loop's body into a graph of its own, and leaves one call that repeats it."""

from __future__ import annotations

import torch
from torch import fx

from ..joint import nodes, turns

BODY = "loop_body"


def extract_body(graph: fx.Graph, owner: fx.GraphModule) -> None:
    """`owner` is the module that the graph's attributes will be looked up in."""
    if not (inside := turns.loop_body(graph.nodes)):
        return
    opened, closed = (_only(graph, marker) for marker in (turns.open_loop, turns.close_loop))
    totals = [element for _, element in sorted(nodes.results(opened))]
    # A constant stays outside, so that the body's code is all that there is to it.
    moved = dict.fromkeys(node for node in inside if node.op != "get_attr" and node not in opened.users)
    read = dict.fromkeys(s for node in moved for s in node.all_input_nodes if s not in moved)
    inputs = graph.find_nodes(op="placeholder")
    sizes = [n for n in dict.fromkeys([*inputs, *read]) if isinstance(nodes.value_of(n), torch.SymInt)]
    tensors = [node for node in read if nodes.is_tensor(node) and node not in opened.users]

    body, copies = fx.Graph(), {}
    for index, node in enumerate([*sizes, *totals, *tensors]):
        copies[node] = body.placeholder(f"given_{index}")
        copies[node].meta["val"] = nodes.value_of(node)
    for node in moved:
        copies[node] = copy = body.node_copy(node, copies.__getitem__)
        if turns.adds_to_total(node):
            copy.target, copy.meta["val"] = turns.IN_PLACE[node.target], nodes.value_of(node.args[0])
    body.output(())
    setattr(owner, BODY, fx.GraphModule(torch.nn.Module(), body))

    call = _only(graph, turns.loop_results)
    with graph.inserting_before(call):
        callee = graph.create_node("get_attr", BODY)
    count, shapes = opened.args
    lengths = [length for shape in shapes for length in shape]
    call.target = turns.repeat
    call.args = callee, count, turns.kinds_of(nodes.value_of(call)), lengths, sizes, tensors
    for node in (closed, *reversed(moved), *totals, opened):
        graph.erase_node(node)


def _only(graph: fx.Graph, marker: object) -> fx.Node:
    (node,) = (node for node in graph.nodes if node.target is marker)
    return node
