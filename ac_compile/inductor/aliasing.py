"""Keeps the parts of a concatenation out of the whole's memory, in graphs that others give to Inductor.

Inductor makes a part in its place in the whole. It may then write a later result over that part, and hand
the whole's memory out again while the result still lives there, which gives wrong values. Where we call
Inductor, `compile_inner` refuses that write. Elsewhere only the graph can: Inductor always copies a view.
"""

from __future__ import annotations

import torch
from torch import fx

from ..joint import ops

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default


def pass_parts_as_views(module: fx.GraphModule) -> None:
    """A pointwise part is still computed straight into the whole, as the copy fuses with it."""
    for inner in module.modules():
        if not isinstance(inner, fx.GraphModule):
            continue
        exposed = [
            (node, part) for node in inner.graph.nodes for part in _parts(node) if _may_be_shared(part)
        ]
        for node, part in exposed:
            with inner.graph.inserting_before(node):
                # Inductor removes `view` and `alias` where they change nothing, but never `permute`.
                view = inner.graph.call_function(
                    aten.permute.default, (part, [*range(part.meta["val"].dim())])
                )
            view.meta["val"] = part.meta["val"]
            node.replace_input_with(part, view)
        if exposed:
            inner.recompile()


def _parts(node: fx.Node) -> list[fx.Node]:
    is_pad = node.target is aten.constant_pad_nd.default  # On a GPU, Inductor may make it a concatenation.
    sources = node.all_input_nodes if is_pad or ops.is_concatenation(node.target) else []
    return [source for source in sources if any(x.layout == torch.strided for x in ops.tensors_of(source))]


def _may_be_shared(part: fx.Node) -> bool:
    """Even with one user: many ops, such as `clone`, can turn out to be their argument itself."""
    is_copied_anyway = part.op != "call_function" or part.target is aten.permute.default
    return not is_copied_anyway and not (part.target in _PRODUCTS and len(part.users) == 1)
