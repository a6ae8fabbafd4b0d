"""Applies one choice of tiling and packing to a copy of a joint graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import fx

from ..joint import fakes, nodes, turns
from ..rounding import rounded
from . import _torch, masks, prepare, survey
from .builder import Builder
from .early import EarlyGradients, find_early_gradients, move_early
from .region import Region
from .rolling import add_where_made, roll
from .sizes import Scale
from .tiles import Tiles
from .unroll import unroll
from .values import SharedValues, input_values

MOST_UNROLLED_STEPS = 4


@dataclass(frozen=True)
class Recipe:
    """How far to go. Unrolled tiles spend nodes, and so planning and compile time."""

    step_tiles: int
    """Tiles of the region that spans the step. Blocks are then tiled within each."""
    most_tiles: int
    """Into how many parts the largest tensor is cut, both levels together."""
    growth: float
    """The nodes that tiles may add, over those of the original."""
    spare_nodes: int
    """More new nodes, so that a small graph can still have many tiles."""
    packs: bool
    rolls: bool = False
    """The step's tiles are the turns of a loop."""

    def new_nodes(self, joint: fx.GraphModule) -> float:
        return self.growth * len(joint.graph.nodes) + self.spare_nodes


def tile_counts(sites: list[survey.Site], most_tiles: int, new_nodes: float, least_bytes: int) -> list[int]:
    """Halve the largest tensors together, for as long as the new nodes allow."""
    sizes = [len(site.region.values()) for site in sites]
    largest = max((site.largest_bytes for site in sites), default=0)
    counts, parts = [1] * len(sites), 2
    while parts <= most_tiles and largest / parts >= least_bytes / 4:
        finer = [_tiles_for(site, largest / parts) for site in sites]
        if sum((count - 1) * size for count, size in zip(finer, sizes, strict=True)) > new_nodes:
            break
        counts, parts = finer, 2 * parts
    return counts


def _tiles_for(site: survey.Site, tile_bytes: float) -> int:
    """A power of two, which divides the usual sizes and so gives tiles of one shape."""
    parts = round(site.largest_bytes / max(tile_bytes, site.edge_bytes / 2))
    return min(rounded(max(parts, 1), 1), site.most_tiles)


@dataclass
class Rewritten:
    module: fx.GraphModule
    regions: tuple[str, ...]
    conditions: tuple[torch.SymBool, ...]
    block_tiles: int
    """The most that any block has."""


@dataclass
class Draft:
    """A working copy. Make and change it inside `faking`."""

    builder: Builder
    scale: Scale
    fused: bool
    regions: Counter[str] = field(default_factory=Counter)
    conditions: list[torch.SymBool] = field(default_factory=list)
    block_tiles: int = 1

    @property
    def graph(self) -> fx.Graph:
        return self.builder.graph

    def pack(self, least_bytes: int, *, for_forward: bool) -> None:
        for mask in masks.saved_masks(self.graph, self.scale, least_bytes):
            masks.pack(self.builder, mask, for_forward=for_forward, fused=self.fused)
            self.regions[f"mask {self._shape(mask)} at one bit an element"] += 1

    def tile(
        self, site: survey.Site, early: EarlyGradients | None, count: int, name: str, *, rolls: bool = False
    ) -> None:
        region = move_early(self.builder, site.region, early) if early else site.region
        if rolls and early and roll(self.builder, region, Tiles(count, site.rows), self.scale, self.fused):
            kind = "turns of a loop"
        else:
            count, kind = min(count, MOST_UNROLLED_STEPS) if rolls else count, "tiles"
            unroll(self.builder, region, Tiles(count, site.rows), self.scale)
        if not isinstance(site.rows, int):
            self.conditions.append(nodes.value_of(self.builder.size(site.rows)) >= 2 * count)
        timing = ", with its gradients in the forward" if early else ""
        self.regions[f"{name} {self._shape(site.seed)} in {count} {kind} along dim {site.dim}{timing}"] += 1

    def tile_blocks(self, most_tiles: int, new_nodes: float, least_bytes: int) -> None:
        """With a loop, only those in its body: no region may reach across a marker."""
        among = turns.loop_body(self.graph.nodes) or list(self.graph.nodes)
        largest = max(self.scale.computed_bytes(node) for node in among if not turns.is_total(node))
        blocks = survey.find_blocks(among, self.scale, max(least_bytes, largest // most_tiles))
        for site, count in zip(blocks, tile_counts(blocks, most_tiles, new_nodes, least_bytes), strict=True):
            # Tiling another block may have taken some of its ops.
            left = Region({op: each for op, each in site.region.slicings.items() if not _torch.is_erased(op)})
            if count > 1 and left.slicings:
                early = find_early_gradients(self.graph, left, self.scale)
                self.tile(replace(site, region=left), early, count, "the block around")
                self.block_tiles = max(self.block_tiles, count)

    def _shape(self, node: fx.Node) -> list[int]:
        return [*map(self.scale.size_of, nodes.value_of(node).shape)]


@dataclass(frozen=True)
class Start:
    """A draft with no tiles yet. Finding its step is slow, so recipes that begin alike each copy one."""

    draft: Draft
    least_bytes: int

    @cached_property
    def step(self) -> survey.Site | None:
        return survey.find_step(self.draft.graph, self.draft.scale, self.least_bytes)

    @cached_property
    def early(self) -> EarlyGradients | None:
        if self.step is None:
            return None
        return find_early_gradients(self.draft.graph, self.step.region, self.draft.scale)

    def with_step_in(self, count: int, rolls: bool) -> Draft:
        builder, copies = self.draft.builder.on_a_copy()
        draft = replace(self.draft, builder=builder, regions=Counter(self.draft.regions), conditions=[])
        if count > 1 and self.step:
            site = replace(self.step, region=self.step.region.among(copies), seed=copies[self.step.seed])
            early = self.early and self.early.among(copies)
            draft.tile(site, early, min(count, site.most_tiles), "the step around", rolls=rolls)
        return draft


@dataclass(frozen=True)
class Original:
    """What every rewrite of one joint graph starts from. Use it inside `faking`."""

    joint: fx.GraphModule
    num_fwd_outputs: int
    scale: Scale
    fused: bool
    """Inductor will compile the result."""
    least_bytes: int
    values: SharedValues = field(default_factory=SharedValues)
    _starts: dict[tuple[bool, ...], Start] = field(default_factory=dict)

    def start(self, *, draws_apart: bool, packs: bool = False, for_forward: bool = False) -> Start:
        if (key := (draws_apart, packs, packs and for_forward)) not in self._starts:
            builder = Builder(prepare.copy_in_passes(self.joint.graph, self.num_fwd_outputs), self.values)
            prepare.respell(builder)
            draft = Draft(builder, self.scale, self.fused)
            if draws_apart:
                masks.draw_masks_apart(builder)
            if packs:
                draft.pack(self.least_bytes // masks.LEAST_SHARE, for_forward=for_forward)
            self._starts[key] = Start(draft, self.least_bytes)
        return self._starts[key]


def apply(recipe: Recipe, original: Original) -> Rewritten:
    joint, tiles_step = original.joint, recipe.step_tiles > 1
    with fakes.faking(input_values(joint.graph)):
        draws_apart = recipe.packs or recipe.rolls
        start = original.start(draws_apart=draws_apart, packs=recipe.packs, for_forward=tiles_step)
        draft = start.with_step_in(recipe.step_tiles, recipe.rolls)
        spent = 0 if recipe.rolls else len(draft.graph.nodes) - len(start.draft.graph.nodes)
        block_tiles, new_nodes = recipe.most_tiles // recipe.step_tiles, recipe.new_nodes(joint) - spent
        if block_tiles > 1 and new_nodes > 0:
            draft.tile_blocks(block_tiles, new_nodes, original.least_bytes)
        add_where_made(draft.builder, draft.scale)
        prepare.remove_unused(draft.graph)
    draft.graph.lint()
    module = _torch.module_like(joint, draft.graph)
    regions = tuple(
        text if times == 1 else f"{text} ({times} times)" for text, times in draft.regions.items()
    )
    return Rewritten(module, regions, tuple(draft.conditions), draft.block_tiles)
