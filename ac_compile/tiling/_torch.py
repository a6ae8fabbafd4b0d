"""Copying a joint graph, which fx has no public way to do cheaply."""

from __future__ import annotations

import copy

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule


def copy_calling_convention(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    target._codegen = copy.copy(source._codegen)


def module_like(original: torch.fx.GraphModule, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A module whose Python code is written only if something runs it."""
    module = _LazyGraphModule(original, graph)
    module.meta.update(original.meta)
    return module


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased
