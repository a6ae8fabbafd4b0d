"""Ops that turn numbers into a choice that steers data.

A repeated op may round differently, as Inductor fuses it with other neighbours. That is harmless for a
value, but a repeated `topk` can then pick another expert, and the backward differentiates a step that the
forward never ran. So a choice runs once, and is saved.

Ops go by the name that the model called. The comparisons inside a continuous function, such as
`leaky_relu`, change nothing at the point where they flip, and are no choices.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from ._torch import aot, ops
from .kinds import is_random
from .nodes import producer
from .passes import ancestors

SELECTIONS = frozenset({
    "topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian", "mode",
    "cummax", "cummin", "searchsorted", "bucketize", "multinomial",
})  # fmt: skip
EXTREMES = frozenset({
    "amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm", "scatter_reduce",
})  # fmt: skip
CASTS = frozenset({"_to_copy", "convert_element_type", "copy"})
ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "heaviside"})
THRESHOLDS = ROUNDINGS | CASTS | {"gt", "ge", "lt", "le", "eq", "ne", "bernoulli"}


def choices(nodes: list[fx.Node], outputs: list[object], is_exact: bool) -> set[fx.Node]:
    """Masks and rounded values are as large as their input, so if repeats are exact they are left out."""
    steering = ancestors(nodes, outputs)
    found = set()
    for node in _reading_computed_numbers(nodes):
        results = [result for result in ops.results_of(node) if result.users]
        name, kinds = aot.called_name(node), [t.dtype for r in results for t in ops.tensors_of(r)]
        if name in SELECTIONS and any(map(_is_discrete, kinds)):
            found.add(node)
        elif ops.is_higher_order(node.target) and any(ops.subgraphs(node)):
            graphs = (module.graph for module in ops.subgraphs(node))
            if any(_has_choices(graph, is_exact) for graph in graphs):
                found.add(node)
        elif any(_steers(result, name, is_exact) for result in results if result in steering):
            found.add(node)
    return found


def compared_with_extremes(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    """The backward of `amax` looks for the elements that equal its result, and divides by their number.

    If one side were made again and rounded otherwise there would be none, so both are saved.
    """
    for node in nodes:
        if ops.name_of(node.target) == "eq" and len(node.all_input_nodes) == 2:
            sides = list(map(_unchanged_source, node.all_input_nodes))
            if all(map(_has_numbers, sides)) and not EXTREMES.isdisjoint(map(aot.called_name, sides)):
                yield from (side for side in sides if side.op == "call_function")


def _unchanged_source(node: fx.Node) -> fx.Node:
    while ops.is_view(node) or ops.is_element(node) or ops.name_of(node.target) in ("abs", "gather"):
        node = node.args[0]
    return node


def _has_choices(graph: fx.Graph, is_exact: bool) -> bool:
    """What a subgraph is given was computed by its caller, so any selection in it counts."""
    selects = any(aot.called_name(node) in SELECTIONS - {"max", "min"} for node in graph.nodes)
    return selects or bool(choices(list(graph.nodes), aot.outputs_of(graph), is_exact))


def _steers(result: fx.Node, name: str, is_exact: bool) -> bool:
    if not (tensors := ops.tensors_of(result)):
        return False
    if not _is_discrete(dtype := tensors[0].dtype):
        return not is_exact and name in ROUNDINGS and ops.name_of(result.target) in ROUNDINGS
    # bitsandbytes' int8 values go straight into a product, as a rounding, and steer nothing.
    makes_codes = name in CASTS or "max_pool" in name or not ops.known_name(producer(result).target)
    return (makes_codes and dtype != torch.bool) or (not is_exact and (makes_codes or name in THRESHOLDS))


def _reading_computed_numbers(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    """A choice made straight from an input or a draw, as a dropout's mask is, comes out the same again."""
    numbers = {node for node in nodes if node.op == "placeholder" and _has_numbers(node)}
    computed: set[fx.Node] = set()
    for node in nodes:
        name = ops.name_of(node.target)
        sources = [] if name.endswith("_like") or name.startswith("new_") else node.all_input_nodes
        is_alias = ops.is_view(node) or ops.is_element(node)
        reads_computed = not computed.isdisjoint(sources)
        if reads_computed and not is_alias:
            yield node
        if _has_numbers(node) and (not numbers.isdisjoint(sources) or is_random(node)):
            numbers.add(node)
            if reads_computed or (not is_alias and not is_random(node)):
                computed.add(node)


def _has_numbers(node: fx.Node) -> bool:
    return not all(_is_discrete(tensor.dtype) for tensor in ops.tensors_of(node))


def _is_discrete(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex
