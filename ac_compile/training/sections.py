"""A deep model that is one graph, run as sections, of which the equal ones are planned and compiled once.

That starts far sooner. But only the whole graph can loop over the batch, so it takes the steps that sections
would not fit and a loop should. Where no loop would help, the sections go on as a chain, which can drop their
outputs too. Sizes that one of these ways has served stay with it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from ..budget import fits
from ..graph import Limits, Setup
from ._torch import cutting
from ._torch.cutting import Section
from ._torch.kept import Kept
from .assigning import GraphCall
from .chain import SLACK, sizes_of
from .chained import ChainGraph
from .cut import Compiled, Cut
from .graphs import Role
from .sharing import Surroundings, step_peak
from .step import Step, current

LEAST_SPARED = 600
"""Of Dynamo's nodes, or about nine Llama layers. Sections have several plans each, so fewer gain nothing."""
DEPTHS = (0, 1)
"""Blocks may stand in a list of their own, inside a stage that stands in another."""


class NeedsWholeGraph(Exception):
    """Raised before anything has run, so the call can be made again."""


def best_cut(module: fx.GraphModule) -> list[Section]:
    """Empty if there is none."""
    return max(
        (cutting.sections_of(module, depth) for depth in DEPTHS), key=lambda cut: (_spared(cut), bool(cut))
    )


def is_deep(sections: Sequence[Section]) -> bool:
    return _spared(sections) >= max(LEAST_SPARED, sum(len(each.nodes) for each in sections) / 2)


def worth_cutting(module: fx.GraphModule) -> list[Section]:
    sections = best_cut(module) if len(module.graph.nodes) >= LEAST_SPARED else []
    return sections if is_deep(sections) else []


def _spared(sections: Sequence[Section]) -> int:
    distinct = {section.form: section for section in sections}.values()
    return sum(len(each.nodes) for each in sections) - sum(len(each.nodes) for each in distinct)


class Sections:
    def __init__(
        self, kept: Kept, sections: list[Section], setup: Setup, compile_one: Callable[[Kept, Role], Compiled]
    ) -> None:
        given = dict(zip(kept.module.graph.find_nodes(op="placeholder"), kept.real_inputs or (), strict=True))
        forms: dict[Hashable, Compiled] = {}
        for section in sections:
            if section.form not in forms:
                module = section.as_graph(kept.module, is_last := section is sections[-1])
                forms[section.form] = compile_one(
                    Kept(module, section.examples(given)), Role.OTHER if is_last else Role.SECTION
                )
        self._cut = Cut(kept, sections, [forms[section.form] for section in sections])
        self._chain = ChainGraph(self._cut, setup)
        self._too_large: list[dict[Any, int]] = []
        """Sizes that needed the whole graph."""

    def __call__(self, *args: Any) -> Sequence[Any]:
        step = current.get()
        if step and step.limit_of and not step.calls and self._needs_a_chain(step, args):
            return step.run(self._chain, args)
        return self._cut.run(args, lambda place, inputs: self._cut.compiled[place].run(*inputs))

    def _needs_a_chain(self, step: Step, args: Sequence[Any]) -> bool:
        """Raises if neither that nor plain sections will do. The step keeps the routes that go its way."""
        chained = [route for route in step.routes if route.starts_with([self._chain])]
        plain = [route for route in step.routes if route.starts_with(self._cut.graphs)]
        whole = [route for route in step.routes if route not in (*chained, *plain)]
        for routes in (plain, chained):
            if routes and all(route.has_room for route in routes):
                step.follow_only(routes)
                return routes is chained
        sizes = self._cut.kept.values(args)
        is_too_large = any(all(sizes[s] >= size for s, size in then.items()) for then in self._too_large)
        if not is_too_large and not any(route.has_room for route in whole):
            step.follow_only([])
            if not plain and self._sections_fit(step, args):
                return False
            if not chained and self._suits_a_chain(step, args):
                return True
            self._too_large.append(sizes)
        step.follow_only(whole)
        raise NeedsWholeGraph

    def _sections_fit(self, step: Step, args: Sequence[Any]) -> bool:
        assert step.limit_of is not None
        calls = self._calls(args)
        return fits(self._lowest(args), step.limit_of(calls, Surroundings.level(len(calls), 0)))

    def _suits_a_chain(self, step: Step, args: Sequence[Any]) -> bool:
        """A loop repeats far less, so it comes first where it is forecast to fit."""
        data = (x for x in self._cut.kept.inputs if isinstance(x, torch.Tensor) and x.dim() > 1)
        rows = next((x.shape[0] for x in data if not isinstance(x, torch.nn.Parameter)), 1)
        if (
            isinstance(rows, int)
            and rows > 1
            and self._chain.has_loss
            and self._chain.compiled.setup.may_tile
        ):
            bytes_of = self._cut.measure_at(self._cut.kept.values(args))
            gradients = sum(sizes_of(self._cut.inputs, bytes_of, only_gradients=True))
            if fits(gradients + (self._lowest(args) - gradients) // rows, self._limit(step, args)):
                return False
        return self._chain_fits(step, args)

    def _chain_fits(self, step: Step, args: Sequence[Any]) -> bool:
        """Nothing is compiled unless the planner expects it to."""
        limit, caps, graph = self._limit(step, args), self._chain.caps_of(args), self._chain.compiled
        return fits(graph.floor(caps), limit) and fits(graph.within(Limits(limit), caps).cost.peak, limit)

    def _limit(self, step: Step, args: Sequence[Any]) -> int:
        assert step.limit_of is not None
        return step.limit_of([GraphCall(self._chain, self._chain.caps_of(args))], Surroundings.level(1))

    def _calls(self, args: Sequence[Any]) -> list[GraphCall]:
        sizes = self._cut.kept.values(args)
        return [GraphCall(graph, graph.caps_at(sizes)) for graph in self._cut.graphs if graph]

    def _lowest(self, args: Sequence[Any]) -> int:
        costs = [call.lowest().cost for call in self._calls(args)]
        return step_peak(costs, Surroundings.level(len(costs), self._outside(args)))

    def _outside(self, args: Sequence[Any]) -> int:
        """At most, of what a survey will find beside the plans. Gradients may be added up out of place."""
        cut, flowing, passing = self._cut, set[fx.Node](), 0
        bytes_of = cut.measure_at(cut.kept.values(args))
        gradients = sizes_of(cut.inputs, bytes_of, only_gradients=True)
        for section in cut.sections:
            flowing |= {*section.outputs}
            passing = max(passing, sum(sizes_of(flowing, bytes_of, only_gradients=True)))
            flowing -= {*cut.finished[section]}
        plain = (s for s, graph in zip(cut.sections, cut.graphs, strict=True) if not graph)
        others = sizes_of(
            [*(node for section in plain for node in section.nodes), *cut.kept.outputs], bytes_of
        )
        return sum(gradients) + max(gradients, default=0) + 2 * passing + sum(others) + SLACK
