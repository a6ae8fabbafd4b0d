"""Dynamo's checkpoint tags, as one wish for each op of the forward."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Iterable

from torch import fx

from ._torch import ops
from ._torch.ops import base_of

_REPEATABLE = "ac_compile_repeatable"


class Tags(enum.Enum):
    BINDING = enum.auto()
    """With no budget, a region is recomputed as its author asked."""
    HINTS = enum.auto()
    """With a budget, PREFER_* only breaks ties."""
    IGNORED = enum.auto()


class Wish(enum.Enum):
    NONE = enum.auto()
    MUST_SAVE = enum.auto()
    PREFER_SAVE = enum.auto()
    MUST_RECOMPUTE = enum.auto()
    PREFER_RECOMPUTE = enum.auto()

    @property
    def recomputes(self) -> bool:
        return self in (Wish.MUST_RECOMPUTE, Wish.PREFER_RECOMPUTE)


def wishes(forward: list[fx.Node], tags: Tags) -> dict[fx.Node, Wish]:
    """Nodes that no tag concerns are left out."""
    if tags is Tags.IGNORED:
        return {}
    found = {node: _wish(node, tags) for node in forward if node.op == "call_function" and _policy(node)}
    for node, wish in list(found.items()):
        if wish is Wish.MUST_SAVE and ops.is_view(node):
            found[base_of(node)] = wish  # A view has no memory of its own to save.
    return found


def are_in(graph: fx.Graph) -> bool:
    return any(map(_policy, graph.nodes))


def warn_of_offloading(nodes: Iterable[fx.Node]) -> None:
    if any("OFFLOAD" in _policy(node) for node in nodes):
        warnings.warn(
            "Tensors with a CPU_OFFLOAD policy are saved on their device, and count towards the budget. To "
            'offload, use ac_compile.compile(..., offload="64GiB") and a SAVE or RECOMPUTE policy.',
            stacklevel=2,
        )


def insists_on_recomputing(node: fx.Node) -> bool:
    """Whether the user's own policy is MUST_RECOMPUTE, and not only the wish that no budget makes of it."""
    return _policy(node) == "MUST_RECOMPUTE"


def permit_repeats(node: fx.Node) -> None:
    """On a node of Dynamo's graph. AOTAutograd carries this key to the joint graph."""
    node.meta["custom"] = (node.meta.get("custom") or {}) | {_REPEATABLE: True}


def permits_repeats(node: fx.Node) -> bool:
    return _REPEATABLE in (node.meta.get("custom") or {})


def is_binding(node: fx.Node) -> bool:
    """Whether its policy holds under a budget too."""
    return _policy(node).startswith("MUST")


def _policy(node: fx.Node) -> str:
    return getattr(node.meta.get("recompute"), "name", "")


def _wish(node: fx.Node, tags: Tags) -> Wish:
    name = _policy(node).replace("CPU_OFFLOAD", "SAVE")
    return Wish[name.replace("PREFER", "MUST") if tags is Tags.BINDING else name]
