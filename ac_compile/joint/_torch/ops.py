"""What an FX node's op is, read from its schema and its tags."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims import rng_prims
from torch.utils._pytree import tree_leaves, tree_map_only

run_and_save_rng_state = rng_prims.run_and_save_rng_state
run_with_rng_state = rng_prims.run_with_rng_state

# These alias their input although their schemas do not say so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}


def name_of(target: Any) -> str:
    """The bare name of an op: "mm" for aten.mm.default."""
    return target._opname if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


_ON_FOUR_BITS = ("gemm_4bit", "dequantize_4bit", "dequantize_blockwise")
_ON_EIGHT_BITS = ("int8_vectorwise_quant", "int8_scaled_mm")
_ON_PACKED_WEIGHTS = frozenset(f"bitsandbytes::{name}" for name in (*_ON_FOUR_BITS, *_ON_EIGHT_BITS))
"""They only compute. If they were never repeated, QLoRA would have to save each layer's results."""


@cache
def known_name(target: Any) -> str:
    """Such as "mm" for any overload of ATen's, or "prims.fma"; "" for a target that may do anything."""
    if is_builtin(target) or (isinstance(target, OpOverload) and target.name() in _ON_PACKED_WEIGHTS):
        return target._schema.name.removeprefix("aten::").replace("::", ".")
    return ""


def operator_of(node: fx.Node) -> Any:
    """The op that a node runs, looking inside the wrappers that save and restore generators."""
    if is_higher_order(node.target) and "rng_state" in name_of(node.target):
        return next(arg for arg in node.args if callable(arg))
    return node.target


def is_operator(target: Any) -> bool:
    return isinstance(target, OpOverload)


@cache
def is_builtin(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims")


@cache
def is_collective(target: Any) -> bool:
    return isinstance(target, OpOverload) and ("c10d" in target.namespace or target.namespace == "_dtensor")


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def is_element(node: fx.Node) -> bool:
    """Whether it picks one result of an op that has several."""
    return node.target is operator.getitem


def results_of(node: fx.Node) -> Iterator[fx.Node]:
    """The node, or if it returns a tuple, the elements of it that are used."""
    if isinstance(node.meta.get("val"), (tuple, list)):
        for user in filter(is_element, node.users):
            yield from results_of(user)
    else:
        yield node


def is_concatenation(target: Any) -> bool:
    return target is torch.ops.aten.cat.default


@cache
def is_inductor_draw(target: Any) -> bool:
    """These are a function of their seed, so they repeat like any pure op."""
    return name_of(target) in ("inductor_random", "inductor_randint")


@cache
def is_pointwise(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags


@cache
def is_mutating(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


@cache
def _returns_view(target: OpOverload) -> bool:
    if target._schema.name in _UNDECLARED_VIEWS:
        return True
    # Some prims declare an alias that they do not make, and a custom op's view may hide anything.
    trusted = target.namespace == "aten" or name_of(target) == "broadcast_in_dim"
    return trusted and target.is_view and not target._schema.is_mutable


def is_view(node: fx.Node) -> bool:
    """Whether the node only gives another look at the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and _returns_view(node.target)


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the memory behind a view."""
    while is_view(node):
        node = node.args[0]
    return node


@cache
def parameters(target: OpOverload) -> dict[str, Any]:
    """Each parameter's name and default, in the schema's order."""
    return {argument.name: argument.default_value for argument in target._schema.arguments}


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator's call by name, with the defaults filled in."""
    defaults = parameters(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def written_arguments(node: fx.Node) -> list[fx.Node]:
    if not is_mutating(node.target):
        return []
    values = named_arguments(node)
    schema = node.target._schema.arguments
    written = [values[a.name] for a in schema if a.alias_info is not None and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, fx.Node)]


def subgraphs(node: fx.Node) -> Iterator[fx.GraphModule]:
    for argument in node.all_input_nodes if is_higher_order(node.target) else ():
        if argument.op == "get_attr":
            value = operator.attrgetter(argument.target)(node.graph.owning_module)
            if isinstance(value, fx.GraphModule):
                yield value


def has_results(target: OpOverload) -> bool:
    return bool(target._schema.returns)


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """A graph's nodes, and those of its subgraphs."""
    for node in graph.nodes:
        yield node
        for module in subgraphs(node):
            yield from all_nodes(module.graph)


def leaves(value: Any) -> list[Any]:
    return [value] if value is None or isinstance(value, torch.Tensor) else tree_leaves(value)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return tree_map_only(torch.Tensor, change, value)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that a node returns."""
    if isinstance(value := node.meta.get("val"), torch.Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
