"""Questions about one node of a joint graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ._torch import fakes as glue
from ._torch import ops, symbols
from ._torch.ops import named_arguments

Slot = tuple[str, int]
"""Where an op takes a tensor: the parameter's name, and the place in it if it is a list."""

FORWARD, BACKWARD = "is_forward", "is_backward"
STAYS_WHOLE = "ac_compile_stays_whole"
"""A key of `meta`, on nodes that no region may take."""
NEVER_STORED = "ac_compile_never_stored"
"""A key of `meta`, on nodes that the compiler folds into their readers."""


def name_of(node: fx.Node) -> str:
    return glue.op_name(node.target)


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), torch.Tensor)


def is_element(node: fx.Node) -> bool:
    """Whether it picks one result of an op that has several."""
    return node.target is operator.getitem


def producer(node: fx.Node) -> fx.Node:
    return node.args[0] if is_element(node) else node


def results(node: fx.Node) -> list[tuple[int, fx.Node]]:
    """The nodes that stand for an op's results, each with its index among them."""
    if isinstance(value_of(node), tuple | list):
        return [(user.args[1], user) for user in node.users if is_element(user)]
    return [(0, node)]


def returned_values(node: fx.Node) -> list[Any]:
    value = value_of(node)
    return list(value) if isinstance(value, tuple | list) else [value]


def is_constant(node: fx.Node) -> bool:
    """Whether it fills a contiguous tensor with one number."""
    return node.target is torch.ops.aten.full.default


def is_random(node: fx.Node) -> bool:
    if not name_of(node):
        return False
    if "scaled_dot_product" in name_of(node):  # Tagged random even without dropout.
        return bool(named_arguments(node).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in node.target.tags or "inductor_rand" in name_of(node)


def is_pure(node: fx.Node) -> bool:
    """Whether only its inputs decide its result, and running it has no other effect."""
    if symbols.binds_unbacked(node) or str(node.meta.get("partitioner_tag")).startswith("must_be"):
        return False
    if is_element(node) or symbols.is_symbolic(node):
        return True
    known = bool(name_of(node)) and value_of(node) is not None
    return node.op == "get_attr" or (known and not ops.is_mutating(node.target) and not is_random(node))


def is_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in (FORWARD, "must_be_in_forward")


def must_recompute(node: fx.Node) -> bool:
    return node.meta.get("recompute") == CheckpointPolicy.MUST_RECOMPUTE


def has_binding_tag(node: fx.Node) -> bool:
    return getattr(node.meta.get("recompute"), "name", "").startswith("MUST")


def entries(node: fx.Node) -> Iterator[tuple[Slot, Any]]:
    """Every argument, with lists spread out."""
    return _spread(named_arguments(node).items())


def operands(node: fx.Node) -> dict[Slot, fx.Node]:
    """The tensors among the arguments."""
    given = [*zip(ops.parameters(node.target), node.args, strict=False), *node.kwargs.items()]
    return {slot: entry for slot, entry in _spread(given) if is_tensor(entry)}


def _spread(given: Iterable[tuple[str, Any]]) -> Iterator[tuple[Slot, Any]]:
    for name, argument in given:
        if isinstance(argument, (list, tuple)):
            yield from (((name, place), entry) for place, entry in enumerate(argument))
        else:
            yield (name, 0), argument
