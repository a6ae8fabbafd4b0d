"""Groups a region's ops into loops over the tiles, with whatever needs a whole result between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import fx

from ..joint import aot, kinds, nodes, ops
from .region import Region
from .sizes import Scale


@dataclass
class Loop:
    body: list[fx.Node] = field(default_factory=list)
    after: list[fx.Node] = field(default_factory=list)
    """Nodes outside the region that wait for this loop, and come before the next."""


def span(order: list[fx.Node], region: Region) -> list[fx.Node]:
    """The part of `order` from the region's first node to its last."""
    places = [place for place, node in enumerate(order) if node in region]
    return order[places[0] : places[-1] + 1] if places else []


def pass_windows(order: list[fx.Node], position: dict[fx.Node, int], region: Region) -> list[list[fx.Node]]:
    """The stretch of the graph that the region covers in each pass that it is in."""
    members = [*region.slicings, *region.values()]
    places = ([position[n] for n in members if aot.is_forward(n) == forward] for forward in (True, False))
    return [order[min(each) : max(each) + 1] for each in places if each]


def loops(window: list[fx.Node], region: Region, scale: Scale) -> list[Loop]:
    """The loops that replace `window`. Its nodes that are in none of them come first."""
    waits = _earliest(window, region)
    _delay_growth(window, region, scale, waits)
    found = [Loop() for _ in range(max(waits.values(), default=-1) + 1)]
    for node in window:
        if node in region:
            found[waits[node]].body.append(node)
        elif waits[node]:
            found[waits[node] - 1].after.append(node)
    return [loop for loop in found if loop.body or loop.after]


def _waits_for_loop(reader: fx.Node, value: fx.Node, region: Region) -> bool:
    return value in region and not region.reads_tile(reader, value)


def _earliest(window: list[fx.Node], region: Region) -> dict[fx.Node, int]:
    """How many loops must end before each node."""
    waits: dict[fx.Node, int] = {}
    last_effect = 0
    for node in window:
        sources = (source for source in node.all_input_nodes if source in waits)
        waits[node] = max((waits[s] + _waits_for_loop(node, s, region) for s in sources), default=0)
        if not kinds.is_movable(node):  # Draws and effects keep their order.
            waits[node] = last_effect = max(waits[node], last_effect)
    return waits


def _delay_growth(window: list[fx.Node], region: Region, scale: Scale, waits: dict[fx.Node, int]) -> None:
    """A result no smaller than its inputs is better made in the loop that reads it than held until then."""
    for node in reversed(window):
        if not kinds.is_movable(node) or ops.is_element(node) or not nodes.is_tensor(node):
            continue
        grows = all(scale.elements(source) <= scale.elements(node) for source in node.all_input_nodes)
        if grows and node.users and all(user in waits for user in node.users):
            waits[node] = min(waits[user] - _waits_for_loop(user, node, region) for user in node.users)
