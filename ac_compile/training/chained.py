"""A graph's sections as one graph of a step, whose code runs them all as a `Chain` has arranged it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..graph import FASTEST, LOWEST, Caps, Code, CompiledGraph, Cost, Limits, Reach, Setup, Source
from ..inductor import calling
from ..plan import NOTHING, Plan, together
from .assigning import admitted
from .chain import SLACK, Arrangement, Chain, Offers, costs_in, links_of, offers_of, plain_cost
from .cut import Cut
from .graphs import Role, StepGraph
from .remaking import Row
from .step import current

FORWARD_SHARE = 0.4
"""Of a section's time: a third if its weights are trained, and half if they are frozen. A stored offer has
no schedule that would tell."""
_Codes = list[Code | None]


class ChainGraph(StepGraph):
    """Its sections spare their own outputs."""

    def __init__(self, cut: Cut, setup: Setup) -> None:
        self._compiled_chain = _CompiledChain(cut, setup)
        super().__init__(cut.kept, setup, True, Role.MODEL, lambda _: Code(has_backward=True))
        self._spareable = frozenset()
        self._symbols |= {symbol for graph in cut.graphs if graph for symbol, _ in graph.first_caps}

    @property
    def compiled(self) -> _CompiledChain:
        return self._compiled_chain

    def is_current(self, code: Code) -> bool:
        return self.compiled.is_current(code)


class _CompiledChain(CompiledGraph):
    def __init__(self, cut: Cut, setup: Setup) -> None:
        super().__init__(Source(cut.kept.module, cut.kept.inputs), setup, is_quiet=True)
        self._cut, self._graphs = cut, cut.graphs
        self._parts: dict[Code, _Codes] = {}
        self._offered: dict[tuple[CompiledGraph, Caps], Offers] = {}

    def is_current(self, code: Code) -> bool:
        pairs = zip(self._graphs, self._parts[code], strict=True)
        return all(graph.is_current(part) for graph, part in pairs if graph and part)

    def within(self, limits: Limits, cover: Reach | Caps, negligible: float = 0.0) -> Code:
        assert not isinstance(cover, Reach)
        if (known := self._answers.get((limits, cover))) is None or not self.is_current(known):
            known = self._answers[limits, cover] = self._build(limits, cover)
        return known

    def floor(self, caps: Caps) -> int:
        return self._chain(caps).floor(self._offers(caps)).cost.peak

    def costs(self, caps: Caps, *asked: Limits) -> list[Cost]:
        chain, offers = self._chain(caps), self._offers(caps)
        return [self._arranged(chain, offers, limits).cost for limits in asked]

    def spread(self, caps: Caps, is_last: bool) -> list[Cost]:
        return self.costs(caps, FASTEST, LOWEST)

    def unbudgeted(self, cover: Reach | Caps) -> Cost:
        assert not isinstance(cover, Reach)
        cut, bytes_of = self._cut, self._cut.measure_at(values := dict(cover))
        costs = [
            graph.compiled.unbudgeted(graph.caps_at(values)) if graph else plain_cost(section, bytes_of)
            for graph, section in zip(self._graphs, cut.sections, strict=True)
        ]
        return Chain(links_of(cut.sections, cut.kept.outputs, bytes_of), SLACK).cost(costs, None)

    def _chain(self, caps: Caps) -> Chain:
        cut, bytes_of = self._cut, self._cut.measure_at(dict(caps))
        links = links_of(cut.sections, cut.kept.outputs, bytes_of)
        for place, graph in enumerate(self._graphs):
            # A CUDA graph's replay would overwrite what its earlier run left.
            can_rerun = bool(graph and graph.can_run_twice) and not calling.uses_cuda_graphs(
                self.setup.options
            )
            link = links[place] = replace(links[place], handed_on=links[place].handed_on * can_rerun)
            if graph:
                state = [*graph.kept_for_sparing(graph.kept.inputs), *[torch.get_rng_state()] * graph.draws]
                seconds = self._offers_of(graph, caps)[FASTEST].seconds
                links[place] = replace(
                    link, state=sum(map(bytes_of, state)), forward_seconds=FORWARD_SHARE * seconds
                )
        return Chain(links, SLACK)

    def _offers(self, caps: Caps) -> list[Offers]:
        bytes_of = self._cut.measure_at(dict(caps))
        return [
            self._offers_of(graph, caps) if graph else {FASTEST: plain_cost(section, bytes_of)}
            for graph, section in zip(self._graphs, self._cut.sections, strict=True)
        ]

    def _offers_of(self, graph: StepGraph, caps: Caps) -> Offers:
        key = graph.compiled, graph.caps_at(dict(caps))
        if key not in self._offered:
            self._offered[key] = offers_of(
                partial(graph.compiled.costs, key[1]), graph not in self._graphs[:-1]
            )
        return self._offered[key]

    def _arranged(self, chain: Chain, offers: Sequence[Offers], limits: Limits) -> Arrangement:
        return chain.within(offers, limits) or chain.lowest(offers)

    def _build(self, limits: Limits, caps: Caps) -> Code:
        """Each code's read-back replaces its offer, until those that are chosen have all been compiled."""
        chain, offers = self._chain(caps), self._offers(caps)
        while True:
            wanted = self._arranged(chain, offers, limits)
            codes = [
                graph.compiled.within(asked, graph.caps_at(dict(caps))) if graph else None
                for graph, asked in zip(self._graphs, wanted.asked, strict=True)
            ]
            for offered, asked, part in zip(offers, wanted.asked, codes, strict=True):
                offered[asked] = part.cost if part else offered[asked]
            built = chain.arranged(offers, wanted.asked, wanted.slots)
            if built == wanted or limits.admit(built.cost):
                break
        plan = _plan(chain, built, offers, [part.plan if part else NOTHING for part in codes])
        run = partial(self._run, chain.row if built.slots else range(0), built.slots or 0, codes)
        code = Code(plan, built.cost, wanted.cost, not limits.admit(built.cost), has_backward=True, run=run)
        self._parts[code] = codes
        return code

    def _run(self, places: range, slots: int, codes: _Codes, *args: Any) -> Sequence[Any]:
        cut, row, step = self._cut, Row(len(places), slots), current.get()
        assert step is not None

        def call(place: int, inputs: list[Any]) -> Sequence[Any]:
            if not (graph := self._graphs[place]) or not (code := codes[place]):
                return cut.compiled[place].unwatched(*inputs)
            code = admitted(graph, code, inputs)
            if place not in places:
                return graph.run(code, inputs, partial(step.on_rerun, len(step.calls)))
            run = (code if code.has_kernels else code.complete()).run
            earlier = cut.sections[place - 1].outputs[0] if place > places[0] else None
            handed = earlier and cut.sections[place].inputs.index(earlier)
            return [row.run(lambda given: cut.laid_out(place, run(*given))[0], inputs, handed, graph.draws)]

        return cut.run(args, call)


def _plan(chain: Chain, built: Arrangement, offers: Sequence[Offers], plans: Sequence[Plan]) -> Plan:
    """Equal sections name the first layer that they serve."""
    place = chain.peak_place(costs_in(offers, built.asked), built.slots)
    fastest = sum(offered[FASTEST].seconds for offered in offers) or 1.0
    at_peak = *(tensor for plan in plans[:place] for tensor in plan.saved), *plans[place].at_peak
    plan = together(plans, built.cost.peak, built.cost.seconds / fastest, at_peak)
    return replace(plan, notes=(*plan.notes, *chain.notes(built.slots)))
