"""From Dynamo's graph of a step to the joint graphs that are planned: the whole, or its sections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..cost.devices import main_device
from ..cost.hardware import Hardware
from ..graph import CompiledGraph, Setup, Source
from ..joint import aot, leaves, ops
from ..lift import Target
from ..segments import cutting, outputs
from ..segments.blocks import traced_stacks
from ..segments.forecast import Link, links_of, without_backward
from ..segments.sections import is_deep
from ..segments.tied import tied_weights
from . import _torch as tracing
from .layers import Layers, NotRepeated, Place, places_of
from .stages import Part, Stage


class Parts:
    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        weights: Sequence[Tensor],
        hardware: Hardware,
        shortened: Sequence[Layers],
        least_shared: int,
    ) -> None:
        self._module, self._inputs, self._hardware = module, inputs, hardware
        self._weights = set(map(id, weights))
        cutting.seal_frozen_weights(module)
        self._sections = cutting.sections_of(module, traced_stacks())
        returned = leaves(module.graph.output_node().args)
        tied = tied_weights(self._sections)
        self._links, self._doubled = (
            links_of(self._sections, returned, partial(self._bytes, scale), tied=tied) for scale in (1, 2)
        )
        self._places = places_of(self._sections, self._links, shortened)
        self.is_deep = is_deep([self._sections[place.like] for place in self._places], least_shared)
        if shortened and not self.is_deep:
            raise NotRepeated

    def whole(self) -> Part:
        return self._traced(self._module, self._inputs, "", True) or tracing.no_backward()

    def cut(self) -> list[Stage]:
        given = dict(zip(self._module.graph.find_nodes(op="placeholder"), self._inputs, strict=True))
        firsts: dict[object, cutting.Section] = {}

        @cache
        def part_of(section: cutting.Section) -> Part | None:
            module = section.as_graph(self._module, is_last := section is self._sections[-1])
            return self._traced(module, section.examples(given), section.block, is_last)

        @cache
        def repeats(part: Part | None) -> tuple[bool, int]:
            """Whether it can run again, and what is kept for that."""
            if part is None:
                return False, 0
            joint = part.frontiers.joint.graph
            return outputs.can_run_twice(joint), outputs.has_random_ops(joint) * self._bytes(
                1, torch.get_rng_state()
            )

        def stage(place: Place) -> Stage:
            section = self._sections[place.like]
            can_run_twice, state = repeats(part := part_of(firsts.setdefault(section.form, section)))

            is_output_idle = part is not None and not outputs.reads_outputs(part.frontiers)

            def link(links: Sequence[Link]) -> Link:
                like = links[place.like]
                passing = max(like.passing, links[place.own].passing)
                handed_on, idle = like.handed_on * can_run_twice, like.idle * is_output_idle
                copied = max(each.copied for each in links) if place is self._places[-2] else 0
                return replace(
                    like, passing=passing, copied=copied, handed_on=handed_on, idle=idle, state=state
                )

            plainly = without_backward(section, partial(self._bytes, 1))
            return Stage(part, place.block, link(self._links), link(self._doubled), plainly)

        stages = list(map(stage, self._places)) if any(place.block for place in self._places) else []
        if stages and not any(each.part for each in stages):
            tracing.no_backward()
        return stages

    def _traced(
        self, module: fx.GraphModule, inputs: Sequence[Any], block: str, is_last: bool
    ) -> Part | None:
        hardware = self._hardware
        target = Target(fused=True, profile=hardware.profile, probes=hardware.is_present)
        graph = CompiledGraph(Source(module, inputs), Setup(target, True), is_quiet=True)
        if not (frontiers := graph.frontiers()):
            return None
        found = main_device(tensor for node in frontiers.joint.graph.nodes for tensor in ops.tensors_of(node))
        if found.type != hardware.traced_on.type:
            raise ValueError(
                f"The step runs on {found}, through tensors that cannot be stood in for on "
                f"{hardware.name}. Pass the nn.Module itself as the model, or among the arguments."
            )
        places = {place for place, value in enumerate(inputs) if id(value) in self._weights}
        placeholders = frontiers.joint.graph.find_nodes(op="placeholder")
        return Part(
            graph, frontiers, tuple(aot.input_position(n) in places for n in placeholders), block, is_last
        )

    def _bytes(self, scale: int, tensor: Tensor) -> int:
        """With a batch so many times as large. A size that depends on data never crosses a cut."""
        count = tensor.numel() if isinstance(tensor.numel(), int) else 0
        grown = 1 if isinstance(tensor, nn.Parameter) else scale
        return self._hardware.profile.allocated(grown * count * tensor.element_size())
