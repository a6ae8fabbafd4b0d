"""Each op's call as it will really be made, when every op runs its own kernel.

Fake tensors sometimes get a kernel's strides wrong, and then the next kernel makes a copy that
nobody planned for. So the layouts that the probes see are carried forward instead.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from ..cost.calls import Call, Layout
from ..cost.scratch import probe, results_on_meta
from ..joint import Sizes, ops


def real_layouts(nodes: list[fx.Node], sizes: Sizes, device: torch.device) -> dict[fx.Node, Any]:
    """A Layout, or a tuple of them, for the nodes whose real results are known."""
    known: dict[fx.Node, Any] = {}
    differing: set[fx.Node] = set()
    for node in nodes:
        found = None
        if node.target is operator.getitem:
            found = known[node.args[0]][node.args[1]] if node.args[0] in known else None
        elif not ops.is_view(node):
            found = (
                probe(Call.of(node, sizes, known), device).results if ops.is_builtin(node.target) else None
            )
        elif node.args[0] in differing:
            with suppress(RuntimeError):
                found = results_on_meta(Call.of(node, sizes, known))
        if found is not None:
            known[node] = found
            if not isinstance(found, Layout) or found != Layout.of(node.meta["val"], sizes):
                differing.add(node)
    return known
