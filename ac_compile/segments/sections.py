"""A graph cut at the edges of its blocks. Each section is a segment, and equal ones are compiled once.

That starts far sooner. Autograd also gets each section's gradients as they are finished, and so can add them
to `.grad`, hand them to a hook or reduce them, as it does in eager. But only a whole graph can loop over the
batch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from ..graph import Setup
from ..inductor import calling
from ..step import Option
from ._torch import cutting
from ._torch.cutting import Section
from ._torch.kept import Kept
from .forecast import SLACK, Forecast, Link, links_of, sizes_of, without_backward
from .graphs import PlannedGraph, Role
from .tied import copy_first_share, tied_weights

LEAST_SHARED = 600
"""Of Dynamo's nodes, or about nine Llama layers. Sections have several plans each, so fewer save no wait."""
LEAST_SHARED_IF_DYNAMIC = 150
"""A whole graph is planned anew for each range of sizes, where a section's few plans serve them all."""


def is_deep(sections: Sequence[Section], least: int) -> bool:
    """Whether most of the graph need not be compiled, as it equals other sections."""
    total = sum(len(section.nodes) for section in sections)
    if total < least:
        return False
    distinct = {section.form: section for section in sections}.values()
    return total - sum(len(section.nodes) for section in distinct) >= max(least, total / 2)


class Sections:
    """One graph's sections in order, with a `PlannedGraph` for each that is unlike the others."""

    def __init__(self, kept: Kept, sections: list[Section], setup: Setup, name: str) -> None:
        """Call it while Dynamo waits. It compiles nothing."""
        self.kept, self.sections, self._setup = kept, sections, setup
        self.is_deep = is_deep(sections, LEAST_SHARED_IF_DYNAMIC if kept.has_dynamic_shapes else LEAST_SHARED)
        self._inputs = kept.module.graph.find_nodes(op="placeholder")
        given = dict(zip(self._inputs, kept.real_inputs or (), strict=True))
        forms: dict[Hashable, PlannedGraph] = {}
        for section in sections:
            if section.form not in forms:
                is_last = section is sections[-1]
                module = section.as_graph(kept.module, ends_frame=is_last and kept.ends_frame)
                role = Role.OTHER if is_last else Role.SECTION
                own = Kept(module, section.examples(given))
                own_name = section.block or f"a part of {name}"
                forms[section.form] = PlannedGraph(own, setup, True, role, own_name, bool(section.block))
        self.graphs = [forms[section.form] for section in sections]
        self._tied = tied_weights(sections)
        last_readers = {node: section for section in sections for node in section.inputs}
        self._finished: dict[Section, list[fx.Node]] = {section: [] for section in sections}
        for node in last_readers.keys() - set(kept.outputs):
            self._finished[last_readers[node]].append(node)

    def run(self, args: Sequence[Any], call: Callable[[int, list[Any]], Sequence[Any]]) -> Sequence[Any]:
        """`call` runs the section at a place."""
        values = dict(zip(self._inputs, args, strict=True))
        for place, section in enumerate(self.sections):
            made = call(place, [values[node] for node in section.inputs])
            for node in (node for node, last_reader in self._tied.items() if last_reader == place):
                copy_first_share(values[node], made)
            values.update(zip(section.outputs, self.laid_out(place, made), strict=True))
            del made
            for node in self._finished[section]:
                del values[node]
        return fx.map_arg(self.kept.module.graph.output_node().args[0], values.__getitem__)

    def laid_out(self, place: int, results: Sequence[Any]) -> list[Any]:
        return list(map(cutting.laid_out, results, self.sections[place].outputs))

    def can_be_remade(self, place: int) -> bool:
        """Only once it has been compiled. A CUDA graph's replay would overwrite what its earlier run left."""
        return self._hands_on[place] and self.graphs[place].can_run_twice and not self._has_cuda_graphs

    def place_of_earlier_output(self, place: int) -> int:
        """Among this section's inputs."""
        return self.sections[place].inputs.index(self.sections[place - 1].outputs[0])

    def forecast(
        self, args: Sequence[Any], sizes: dict[Any, int], freed: Collection[int], is_under_a_mode: bool
    ) -> Forecast:
        """`freed` has the ids of the parameters whose gradients do not stay. Modes add out of place."""
        nodes = {node for node, arg in zip(self._inputs, args, strict=True) if id(arg) in freed}
        return Forecast(partial(self._links_at, nodes, {} if is_under_a_mode else self._tied), sizes, SLACK)

    def gradient_bytes(self, sizes: dict[Any, int]) -> int:
        return sum(sizes_of(self._inputs, self.kept.measure_at(sizes), only_gradients=True))

    def output_bytes(self, sizes: dict[Any, int]) -> int:
        """Of all of its blocks, which is what checkpointing holds."""
        outputs = [node for section in self.sections if section.block for node in section.outputs]
        return sum(sizes_of(outputs, self.kept.measure_at(sizes)))

    @cached_property
    def _hands_on(self) -> list[bool]:
        return [link.handed_on > 0 for link in links_of(self.sections, self.kept.outputs, lambda _: 1)]

    @cached_property
    def _has_cuda_graphs(self) -> bool:
        return calling.uses_cuda_graphs(self._setup.options)

    def _links_at(
        self, freed: set[fx.Node], tied: dict[fx.Node, int], sizes: dict[Any, int]
    ) -> tuple[list[Link], list[Option]]:
        bytes_of = self.kept.measure_at(sizes)
        in_place = [node for node, last_reader in tied.items() if not self.graphs[last_reader].failure]
        links, plainly = links_of(self.sections, self.kept.outputs, bytes_of, freed, in_place), []
        for place, (graph, section) in enumerate(zip(self.graphs, self.sections, strict=True)):
            state = [
                *graph.kept_for_second_run(graph.kept.inputs),
                *[torch.get_rng_state()] * graph.is_random,
            ]
            handed_on = links[place].handed_on if self.can_be_remade(place) and not graph.failure else 0
            idle = 0 if graph.may_hold_outputs or self._has_cuda_graphs else links[place].idle
            links[place] = replace(
                links[place], handed_on=handed_on, idle=idle, state=sum(map(bytes_of, state))
            )
            if graph.failure:
                plainly.append(graph.uncompiled.at_best(sizes, are_freed=True))
            else:
                plainly.append(without_backward(section, bytes_of))
        return links, plainly
