"""Finds the regions worth tiling, and the dimension along which each is best tiled."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from ..joint import kinds, nodes, symbols
from ..joint.nodes import value_of
from .loops import pass_windows
from .region import Region, grown_from
from .rules import Whole
from .sizes import STAYS_WHOLE, Scale, Size, is_computable, plain
from .slicings import Axis, can_tile, is_reshape

_WIDE = 0.45
"""A block spreads through tensors with this share of its largest's elements: just under a gate's half."""
_MOST_JOINED = 1 / 8
"""Of its bytes, how many a region that spans the step may have to put together again."""
_LEAST_COVERED = 3 / 4
"""Of the graph's bytes, how many a region must compute to count as the whole step."""
_MOST_TALLIED = 1 / 64
"""Of the graph's bytes, how many may be computed whole, so that the tiles need not wait for their sum."""
_ENOUGH_TILES = 16
"""When dimensions are compared, rows beyond this many are no advantage."""
_TRIES_FOR_STEP = 6
"""Each try grows a region over the whole graph."""
_HEAD_NODES, _COARSE = 150, 64
"""A graph this small is tried along a second dimension, if a row takes this many times the least to tile."""
_NEAR = 32
"""How many nodes after a seed are searched for its other shapes."""


@dataclass
class Site:
    """A region, with what decides its number of tiles."""

    region: Region
    seed: fx.Node
    """Its largest tensor, in the shape that has the rows as a dimension."""
    dim: int
    rows: Size
    most_tiles: int
    largest_bytes: int
    hidden_bytes: int
    """Of all the results that never exist whole."""
    edge_bytes: int
    """Of the largest result that does. Tiles far smaller than this save little more."""


def find_blocks(order: list[fx.Node], scale: Scale, least_bytes: int) -> list[Site]:
    """Regions among these nodes around the largest tensors, which end where the tensors get small."""
    position = {node: place for place, node in enumerate(order)}
    sites: list[Site] = []
    taken = set(order[0].graph.nodes) - position.keys()
    tried: set[fx.Node] = set()
    stays_whole = 0  # The size of what passes between the blocks. Tiling such tensors gains nothing.
    attention = _lone_attention(order)
    for seed in sorted(_seeds(order, scale, least_bytes), key=lambda n: nodes.producer(n) is not attention):
        if nodes.producer(seed) in tried or scale.bytes(seed) <= stays_whole:
            continue
        is_wide, axes = _at_least(scale, _WIDE * scale.elements(seed)), _axes(_reshapes_near(seed, scale))
        options = []
        for value, axis in _heads(seed, scale) if nodes.producer(seed) is attention else axes:
            region = grown_from(value, axis, down=is_wide, up=is_wide, taken=taken)
            tried.update(op for op in region.slicings if any(is_wide(v) for _, v in nodes.results(op)))
            region.drop_whole(is_wide)
            region.drop_idle_views(position)
            options.append(_site(region, value, axis, scale))
        best = _best([site for site in options if site.largest_bytes >= least_bytes], scale)
        if best:
            for window in pass_windows(order, position, best.region):
                best.region = best.region.bridged([node for node in window if node not in taken])
            sites.append(best)
            stays_whole = max(stays_whole, _joined_bytes(best.region, scale, max))
            taken.update(best.region.slicings)
            tried.update(best.region.slicings)
    return sites


def _lone_attention(order: list[fx.Node]) -> fx.Node | None:
    """The backward of a block's attention over one sample, where no tile of the batch could cut it.

    It needs eight tensors at once that are each as large as what passes between blocks.
    """
    found = [node for node in order if re.fullmatch(r"_scaled_dot_product\w+backward", nodes.op_of(node))]
    return (
        found[0] if len(found) == 1 and symbols.expression(value_of(found[0].args[0]).shape[0]) == 1 else None
    )


def _heads(gradient: fx.Node, scale: Scale) -> Iterator[tuple[fx.Node, Axis]]:
    """Of an attention's gradients. Heads that share their keys can be cut in groups too."""
    length = symbols.expression(value_of(gradient).shape[-2])
    shapes = [near for each in nodes.producer(gradient).users for near in _reshapes_near(each, scale)]
    return ((value, axis) for value, axis in _axes(shapes) if axis.dim == 1 and axis.rows != length)


def find_step(graph: fx.Graph, scale: Scale, least_bytes: int) -> Site | None:
    """A region that takes in nearly all of both passes, as the batch allows when no op mixes samples."""
    position = {node: place for place, node in enumerate(graph.nodes)}
    total = sum(scale.computed_bytes(node) for node in graph.nodes if _may_be_tiled(node))
    # Not back into the labels and positions: they are small, and slicing them costs one node.
    is_worth_it = _at_least(scale, least_bytes / 64)

    def is_cheap(chain: list[fx.Node]) -> bool:
        return sum(map(scale.computed_bytes, chain)) <= _MOST_TALLIED * total

    def site_along(value: fx.Node, axis: Axis) -> Site | None:
        region = grown_from(value, axis, down=lambda _: True, up=is_worth_it, taken=())
        region.drop_idle_views(position)
        covered = sum(map(scale.computed_bytes, region.values()))
        joined = _joined_bytes(region, scale, sum)
        if covered < _LEAST_COVERED * total or joined > _MOST_JOINED * covered:
            return None
        region.drop_tallies(list(position), is_cheap)
        return _site(region, value, axis, scale)

    axes = _leading_axes(_seeds(list(position), scale, least_bytes), scale)
    sites = (site for value, axis in axes if (site := site_along(value, axis)) and site.most_tiles > 1)
    first = next(sites, None)
    if first and len(position) <= _HEAD_NODES and _is_coarse(first, least_bytes):
        finer = (site for site in sites if isinstance(site.rows, int) and site.most_tiles >= _ENOUGH_TILES)
        return next((site for site in finer if site.hidden_bytes >= first.hidden_bytes), first)
    return first


def _is_coarse(site: Site, least_bytes: int) -> bool:
    """A loss head over a few long rows is better looped along them, as a loop adds to its totals in place."""
    return site.most_tiles < _ENOUGH_TILES and site.largest_bytes >= site.most_tiles * _COARSE * least_bytes


def _leading_axes(seeds: list[fx.Node], scale: Scale) -> list[tuple[fx.Node, Axis]]:
    """One for each length of a seed's first or second dimension. The batch is usually the shortest."""
    found: dict[Size, tuple[fx.Node, Axis]] = {}
    for seed in seeds:
        for value, axis in _axes([seed]):
            if axis.dim < 2:
                found.setdefault(axis.rows, (value, axis))
    by_length = sorted(
        found.values(), key=lambda f: (f[1].dim, scale.size_of(value_of(f[0]).shape[f[1].dim]))
    )
    return by_length[:_TRIES_FOR_STEP]


def _joined_bytes(region: Region, scale: Scale, combine: Callable[[list[int]], int]) -> int:
    joined = (value for value in region.needed_whole() if region.part(value) is not Whole.SUM)
    return combine([0, *map(scale.computed_bytes, joined)])


def _may_be_tiled(node: fx.Node) -> bool:
    return not kinds.is_random(nodes.producer(node)) and not node.meta.get(STAYS_WHOLE)


def _at_least(scale: Scale, elements: float) -> Callable[[fx.Node], bool]:
    return lambda node: scale.elements(node) >= elements


def _seeds(order: list[fx.Node], scale: Scale, least_bytes: int) -> list[fx.Node]:
    large = (node for node in order if scale.computed_bytes(node) >= least_bytes)
    return sorted((node for node in large if can_tile(nodes.producer(node))), key=lambda n: -scale.bytes(n))


def _reshapes_near(seed: fx.Node, scale: Scale) -> list[fx.Node]:
    """The seed in its other shapes: [batch * tokens] may only split along one of the two."""
    near = [seed]
    for node in near:
        if len(near) < _NEAR:
            near += [u for u in node.users if scale.elements(u) == scale.elements(seed) and u not in near]
    return [seed, *(node for node in near if nodes.op_of(node) and is_reshape(node))]


def _axes(values: list[fx.Node]) -> Iterator[tuple[fx.Node, Axis]]:
    """Each dimension of these tensors, but only once if a reshape keeps it."""
    seen = set()
    for value in values:
        ahead: Size = 1
        for dim, size in enumerate(value_of(value).shape):
            rows = plain(symbols.expression(size))
            if rows != 1 and is_computable(size) and (ahead, rows) not in seen:
                seen.add((ahead, rows))
                yield value, Axis(dim, 1, rows)
            ahead = plain(ahead * rows)


def _site(region: Region, seed: fx.Node, axis: Axis, scale: Scale) -> Site:
    needed = region.needed_whole()
    tiled = (value for value in region.values() if isinstance(region.part(value), Axis))
    hidden = [scale.computed_bytes(value) for value in tiled if value not in needed]
    rows = region.shortest() if region.slicings else axis.rows
    shortfall = plain(axis.rows - rows)
    most_tiles = _most_tiles(value_of(seed).shape[axis.dim], shortfall, scale)
    edge = max(map(scale.computed_bytes, needed), default=0)
    return Site(region, seed, axis.dim, rows, most_tiles, max(hidden, default=0), sum(hidden), edge)


def _most_tiles(length: int | torch.SymInt, shortfall: int, scale: Scale) -> int:
    if isinstance(symbols.expression(length), int):
        return symbols.traced_value(length) - shortfall
    # torch specialises sizes 0 and 1, so a tile of dynamic length has two rows or more.
    return (min(scale.size_of(length), scale.least_of(length)) - shortfall) // 2


def _best(options: list[Site], scale: Scale) -> Site | None:
    def gain(site: Site) -> float:
        tiles = min(site.most_tiles, _ENOUGH_TILES)
        region = site.region
        summed = sum(scale.bytes(value) for value in region.values() if region.part(value) is Whole.SUM)
        return site.hidden_bytes * (1 - 1 / tiles) - summed

    usable = [site for site in options if site.most_tiles > 1 and gain(site) > 0]
    best = max(map(gain, usable), default=0.0)
    # Among near equals a static length is better: it needs no guard.
    near = [site for site in usable if gain(site) >= 0.9 * best]
    return max(near, key=lambda site: (isinstance(site.rows, int), gain(site)), default=None)
