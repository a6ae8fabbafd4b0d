"""Where checkpoint regions begin and end.

Eager checkpointing repeats one region at a time, because whatever crosses a region's edge is saved by its
reader. Tags only say that an op may be repeated. If a value on the edge were repeated too, its first reader
in the backward would run the whole region behind it, whose results would then wait for their own turn.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from ._torch import aot, ops, symbols
from ._torch.ops import base_of
from .tags import Wish


def region_edges(
    forward: list[fx.Node], backward: list[fx.Node], wished: dict[fx.Node, Wish]
) -> set[fx.Node]:
    """Values that are saved if the backward needs them, whatever their tag and however cheap they are."""
    position = {node: place for place, node in enumerate(forward)}
    spans: dict[object, tuple[int, int]] = {}
    for node in filter(wished.__contains__, forward):
        spans[_region(node)] = spans.get(_region(node), (position[node],))[0], position[node]

    def starts(node: fx.Node) -> int:
        return spans[_region(node)][0] if node in wished else position[node]

    edges: set[fx.Node] = set()
    ends: dict[fx.Node, int] = {}
    """For each value that leaves its region, where that region ends."""
    for reader in filter(_reads_values, forward):
        for source in map(base_of, reader.all_input_nodes):
            # Nested regions overlap, and the outer one recomputes what passes between them.
            leaves = source in wished and spans[_region(source)][1] < starts(reader)
            if reader in wished and (leaves or source not in wished):
                edges.add(source)
            elif leaves and wished[source] is Wish.MUST_RECOMPUTE:
                edges.add(reader)
                ends[source] = spans[_region(source)][1]
    return edges.union(_read_too_early(ends, backward, position))


def inner_regions(wished: dict[fx.Node, Wish]) -> dict[fx.Node, int]:
    """A number from 1 for each recomputed op of a region that lies inside another."""
    numbers: dict[object, int] = {}
    bodies = ((node, aot.inner_checkpoint(node)) for node in wished if wished[node] is Wish.MUST_RECOMPUTE)
    return {node: numbers.setdefault(body, len(numbers) + 1) for node, body in bodies if body is not None}


def _read_too_early(
    ends: dict[fx.Node, int], backward: list[fx.Node], position: dict[fx.Node, int]
) -> Iterator[fx.Node]:
    """Results that the backward reads while it still has work that came after their region."""
    newest = -1
    for reader in filter(_reads_values, reversed(backward)):
        sources = [s for s in map(base_of, reader.all_input_nodes) if s in position]
        yield from (source for source in sources if newest > ends.get(source, newest))
        # A constant or a number may be read from anywhere, and is no sign of work to come.
        activations = (s for s in sources if s.all_input_nodes and any(t.dim() for t in ops.tensors_of(s)))
        newest = max([newest, *map(position.__getitem__, activations)])


def _reads_values(node: fx.Node) -> bool:
    return not ops.is_view(node) and not symbols.is_symbolic(node) and not ops.is_element(node)


def _region(node: fx.Node) -> object:
    return node.meta.get("ac_graph_id")
