"""Attention masks that are built with nested `vmap`s, as Transformers 4 builds them.

Nothing can be cut or tested across a `vmap`'s levels. But a function of single numbers that is mapped over
the batch, the heads, the rows and the columns is the same function of four indices that broadcast. So it
becomes that.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import fx

from ..joint import ops
from ..segments import example_of
from ._torch import guards
from .mask_bounds import RULES

LEVELS = 4
_OPEN, _CLOSE = "_vmap_increment_nesting", "_vmap_decrement_nesting"
_ADD, _REMOVE = "_add_batch_dim", "_remove_batch_dim"
_PLUMBING = frozenset({_OPEN, _CLOSE, "lazy_load_decompositions"})
_BROADCASTING = RULES.keys() | {"to", "index", "new_ones", "new_zeros", "floordiv", "mod", "mul", "abs"}


def broadcast_vmapped_masks(module: fx.GraphModule) -> None:
    nests = [nest for nest in _nests(module.graph) if _is_of_single_numbers(nest)]
    for nest in nests:
        _broadcast(module.graph, nest)
    if nests:
        module.recompile()


def _nests(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    nest: list[fx.Node] = []
    depth = 0
    for node in graph.nodes:
        depth += _name(node) == _OPEN
        if depth or _name(node) in _PLUMBING:
            nest.append(node)
        if _name(node) == _CLOSE and not (depth := depth - 1):
            yield nest
            nest = []


def _is_of_single_numbers(nest: list[fx.Node]) -> bool:
    added, removed = ([node for node in nest if _name(node) == name] for name in (_ADD, _REMOVE))
    if not len(added) == len(removed) == sum(_name(node) == _OPEN for node in nest) == LEVELS:
        return False
    if any(example_of(node.args[0]).dim() != 1 for node in added) or any(node.args[3] for node in removed):
        return False
    computing = (node for node in nest if _name(node) not in {*_PLUMBING, _ADD, _REMOVE})
    tensors = (node for node in computing if isinstance(example_of(node), torch.Tensor))
    is_chain = all(outer.args[0] is inner for inner, outer in pairwise(removed))
    return is_chain and all(_name(node) in _BROADCASTING and not example_of(node).dim() for node in tensors)


def _broadcast(graph: fx.Graph, nest: list[fx.Node]) -> None:
    added, removed = ([node for node in nest if _name(node) == name] for name in (_ADD, _REMOVE))
    for level, node in enumerate(added):
        _take_out_of_place(indices := node.args[0])
        shape = [-1 if dim == level else 1 for dim in range(LEVELS)]
        node.op, node.target, node.args = "call_method", "view", (indices, *shape)
    mask, sizes = removed[-1], [node.args[2] for node in reversed(removed)]
    mask.op, mask.target, mask.args = "call_method", "expand", (removed[0].args[0], *sizes)
    for node in reversed(nest):
        if _name(node) in {*_PLUMBING, _REMOVE}:
            graph.erase_node(node)
            nest.remove(node)
    for node in nest:
        if isinstance(example_of(node), torch.Tensor):
            guards.run_on_examples(node)


def _take_out_of_place(indices: fx.Node) -> None:
    """`columns = arange(length); columns += offset`. A tensor that was written to cannot be made again."""
    if (
        indices.target is operator.iadd
        and _name(start := indices.args[0]) == "arange"
        and len(start.users) == 1
    ):
        indices.target = operator.add
        for node in (start, indices):
            guards.run_on_examples(node)


def _name(node: fx.Node) -> str:
    name = ops.name_of(node.target) if node.op.startswith("call") else ""
    return name.strip("_") if name.endswith("__") else name
