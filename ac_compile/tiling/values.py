"""The fake values of new nodes.

Making one takes longer than all else that a rewrite does, and tiles and layers make the same calls
again and again. So equal calls share a value, which is enough to price a graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ..joint import fakes, nodes, ops, symbols
from ..joint.nodes import value_of

SHARED = "ac_compile_shares_value"


class SharedValues:
    """Use it inside `fakes.faking`."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._forms: dict[Any, int] = {}
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}
        """By id. The tensor is kept so that its id is not used again."""

    def assign(self, node: fx.Node) -> None:
        key = node.target, self._key(node.args), self._key(tuple(node.kwargs.items()))
        if key not in self._results:
            self._results[key] = evaluate(node)
        node.meta |= {"val": self._results[key], SHARED: True}

    def _key(self, argument: Any) -> Any:
        value = value_of(argument) if isinstance(argument, fx.Node) else argument
        if isinstance(value, torch.Tensor):
            return self._form(value)
        if isinstance(value, (list, tuple)):
            return tuple(map(self._key, value))
        return repr(value)  # By text, since 1, 1.0 and True are equal, and comparing symbols adds guards.

    def _form(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._seen:
            form: Any = id(tensor)
            if tensor.layout == torch.strided:
                sizes = map(symbols.expression, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))
                form = *sizes, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
            self._seen[id(tensor)] = tensor, self._forms.setdefault(form, len(self._forms))
        return self._seen[id(tensor)][1]


def evaluate(node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)


def input_values(graph: fx.Graph) -> list[object]:
    return [value_of(node) for node in graph.find_nodes(op="placeholder")]


def separate_values(graph: fx.Graph) -> None:
    """Call it before a rewritten graph is compiled: compilers read aliasing from the values' storages."""
    with fakes.faking(input_values(graph)):
        for node in graph.nodes:
            if node.meta.pop(SHARED, False) or _is_stale_view(node):
                node.meta["val"] = evaluate(node)


def _is_stale_view(node: fx.Node) -> bool:
    if node.op != "call_function" or not ops.is_view(node):
        return False
    source = value_of(nodes.producer(node).args[0])
    return not all(fakes.share_storage(value, source) for value in nodes.returned_values(node))
