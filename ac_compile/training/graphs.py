"""One Dynamo graph, compiled on as many plans as its calls need."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ..budget import Budget
from ..graph.compiled import compile_graph
from ..graph.describe import describe
from ..graph.menu import AS_TAGGED, FASTEST, LEANEST, LOWEST, Aim, Menu
from ..graph.planning import Decision, Request, decide
from ..graph.ranges import Shapes
from ..joint import clean
from ..joint._torch import aot
from ..joint._torch.symbols import dimensions
from ..joint.tags import warn_of_offloading
from ..plan import Plan
from . import outputs
from ._torch.dynamo import Source
from .inputs import round_up
from .sharing import Cost
from .spared import run_sparing

Caps = tuple[tuple[Any, int], ...]
"""The largest value of each symbolic size."""
# After this many lowest plans for exact sizes, further ones serve a few sizes each.
MOST_EXACT, FINE_STEPS = 12, 16
SHORT = 32


@dataclass(frozen=True, eq=False)
class Variant:
    run: Callable[..., Any]
    plan: Plan
    cost: Cost
    caps: Caps
    spared: frozenset[int]
    """The outputs that its backward takes no gradient for."""
    guard_count: int
    conditions: tuple[Any, ...]
    """What its tiles ask of the sizes."""


class _TracingStopped(Exception):
    """The joint graph was all that was wanted, or showed that no output can be spared."""


class Graph:
    """`first` is compiled while Dynamo waits, and is None for a graph with no backward."""

    def __init__(self, source: Source, request: Request, settings: dict[str, Any], role: str) -> None:
        """`role` is "model" for the model's own frame, "block" for a block's, and else empty."""
        self.source, self._request, self._settings = source, replace(request, budget=Budget()), settings
        self.has_loss = role != "block" and outputs.returns_loss(source)
        self.is_whole = role == "model" and source.ends_frame
        self._spareable = outputs.spareable_outputs(source)
        self._differentiated: set[int] = set()
        self._joints: dict[frozenset[int], tuple[fx.GraphModule, int]] = {}
        self._menus: dict[tuple[frozenset[int], Caps], Menu] = {}
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._lowest: list[Variant] = []
        self._symbols: set[Any] = set()
        self._draws = False
        # The last graph of a step needs a low peak. Any other must also hold little while the rest run.
        self.lowest_aim = (
            AS_TAGGED if not request.budget else LOWEST if self.has_loss or self.is_whole else LEANEST
        )
        self.first: Variant | None = None

    def compile_first(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        with self.source.lowering():
            try:
                return self._compile_first(inputs)
            except _TracingStopped:
                return self._compile_first(inputs)

    @property
    def spared(self) -> frozenset[int]:
        """Until a backward has shown what is differentiated, a loss is taken to be the only such output."""
        return (
            self._spareable - self._differentiated if self._differentiated or self.has_loss else frozenset()
        )

    def caps_of(self, args: Sequence[Any]) -> Caps:
        return self._caps(self.source.values(args)) if self._symbols else ()

    def admits(self, variant: Variant, args: Sequence[Any]) -> bool:
        return variant is self.first or self.source.admits(args, variant.guard_count, variant.conditions)

    def is_current(self, variant: Variant) -> bool:
        return variant.spared.isdisjoint(self._differentiated)

    def lowest(self, caps: Caps) -> Variant:
        """The plan for a call whose surroundings are not known."""
        if self.lowest_aim == AS_TAGGED and self.first is not None:
            caps = self.first.caps
        coarse = tuple((symbol, round_up(size, FINE_STEPS)) for symbol, size in caps)
        wanted = (caps, coarse) if len(self._lowest) >= MOST_EXACT else (caps,)
        found = (variant for variant in self._lowest if variant.caps in wanted and self.is_current(variant))
        if (variant := next(found, None)) is None:
            self._lowest.append(variant := self.variant(wanted[-1], self.lowest_aim))
        return variant

    def aims(self, caps: Caps, is_last: bool) -> list[Aim]:
        return self.source.reopened(lambda: self._menu(caps).aims(is_last))

    def estimate(self, caps: Caps, aim: Aim) -> tuple[Cost, Variant | None]:
        """The planner's figures, and the variant if it has been compiled."""
        schedule = self.source.reopened(lambda: self._menu(caps).choose(aim)).schedule
        cost = Cost(schedule.peak + self.state_bytes(), schedule.held + self.state_bytes(), schedule.seconds)
        return cost, self._variants.get(self._key(caps, aim))

    def variant(self, caps: Caps, aim: Aim) -> Variant:
        def find() -> Variant:
            if self.spared not in self._joints or self._key(caps, aim) not in self._variants:
                self._compile(self.source.inputs, caps, aim)
            return self._variants[self._key(caps, aim)]

        return self.source.reopened(find)

    def run(
        self, variant: Variant, args: Sequence[Any], on_rerun: Callable[[Variant], None]
    ) -> Sequence[Any]:
        if variant.spared:
            results = run_sparing(
                variant.run, partial(self._rerun, on_rerun), args, variant.spared, self._draws
            )
        else:
            results = variant.run(*args)
        if self._spareable and not self._differentiated:
            for index in (*self._spareable, *outputs.scalar_outputs(self.source)):
                if results[index].grad_fn is not None:
                    results[index].register_hook(partial(self._note_gradient, index))
        return results

    def _note_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._differentiated.add(index)

    def _rerun(
        self, on_rerun: Callable[[Variant], None], args: Sequence[Any], needed: set[int]
    ) -> Sequence[Any]:
        self._differentiated |= needed
        variant = self.lowest(self.caps_of(args))
        if not self.admits(variant, args):
            raise RuntimeError(
                "An output that had not been differentiated before got a gradient, and the backward for it "
                "does not serve these sizes. Differentiate it in the first step too, or pass dynamic=False."
            )
        on_rerun(variant)
        return variant.run(*args)

    def _compile_first(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        run, self.first = self._compile(inputs, None, self.lowest_aim)
        self._lowest += filter(None, [self.first])
        return run

    def _compile(
        self, inputs: Sequence[Any], caps: Caps | None, aim: Aim | None
    ) -> tuple[Callable[..., Any], Variant | None]:
        """With no caps, plans for the sizes that Dynamo traced. With no aim, only traces."""
        spared, decisions = self.spared, []

        def plan(joint: fx.GraphModule, num_fwd_outputs: int, request: Request) -> Decision:
            if aot.is_nested_region(joint.graph):
                return decide(joint, num_fwd_outputs, request)
            self._adopt(joint, num_fwd_outputs)
            if aim is None or self.spared != spared:
                raise _TracingStopped
            decisions.append(self._decide(self._caps(self.source.hints()) if caps is None else caps, aim))
            if caps is None:  # Dynamo is still listening.
                decisions[-1].choice.guard()
                self._guard_if_short(joint)
            return decisions[-1]

        compiled = compile_graph(self.source.detaching(spared), inputs, self._request, self._settings, plan)
        if compiled.outcome is None or aim is None:
            return compiled.run, None
        caps = self._caps(self.source.hints()) if caps is None else caps
        outcome, state = compiled.outcome, self.state_bytes()
        cost = Cost(outcome.plan.peak + state, outcome.held + state, decisions[-1].choice.schedule.seconds)
        variant = Variant(
            compiled.run,
            replace(outcome.plan, peak=cost.peak),
            cost,
            caps,
            spared,
            self.source.guard_count(),
            decisions[-1].choice.conditions,
        )
        self._variants[self._key(caps, aim)] = variant
        return compiled.run, variant

    def _guard_if_short(self, joint: fx.GraphModule) -> None:
        """A trace can be cut into no more tiles than its own rows fill, so a tiny one must not serve all."""
        lead = Shapes.of_call(joint.graph).lead
        if self._request.tiling and self.lowest_aim != AS_TAGGED and lead and (lead.hint or 0) < SHORT:
            lead.guard(lead.lowest, SHORT)

    def _adopt(self, joint: fx.GraphModule, num_fwd_outputs: int) -> None:
        """Keeps the searches made on an earlier trace, if this one is the same."""
        clean(joint.graph, num_fwd_outputs)
        dims = dimensions(joint.graph)
        if not self._joints:
            warn_of_offloading(joint.graph.nodes)
            self._symbols, self._draws = {dim.symbol for dim in dims}, outputs.draws(joint.graph)
            if self._spareable and not outputs.can_run_twice(joint.graph):
                was_spared, self._spareable = self.spared, frozenset()
                if was_spared:
                    raise _TracingStopped
        earlier = self._joints.get(self.spared)
        # Each trace gives a data-dependent size a new symbol.
        if not earlier or any(dim.hint is None for dim in dims) or str(earlier[0].graph) != str(joint.graph):
            self._joints[self.spared] = joint, num_fwd_outputs
            self._menus = {key: menu for key, menu in self._menus.items() if key[0] != self.spared}

    def _decide(self, caps: Caps, aim: Aim) -> Decision:
        start, menu = time.perf_counter(), self._menu(caps)
        choice = menu.choose(aim)
        notes = [*menu.notes, *(outputs.returned_notes(choice) if self.has_loss else ())]
        fastest = None if aim == AS_TAGGED else menu.choose(FASTEST).schedule.seconds
        plan = replace(describe(choice, None, notes, fastest), solve_seconds=time.perf_counter() - start)
        return Decision(choice, plan, is_lowest=True)

    def _menu(self, caps: Caps) -> Menu:
        if self.spared not in self._joints:
            with suppress(_TracingStopped):
                self._compile(self.source.inputs, caps, None)
        if (key := (self.spared, caps)) not in self._menus:
            self._menus[key] = Menu(*self._joints[self.spared], dict(caps), self._request)
        return self._menus[key]

    def _key(self, caps: Caps, aim: Aim) -> tuple[Any, ...]:
        """Two aims often lead to one schedule."""
        choice = self._menu(caps).choose(aim)
        return self.spared, caps, aim.tags, choice.tiled, choice.notes, choice.schedule

    def _caps(self, values: dict[Any, int]) -> Caps:
        return tuple((symbol, size) for symbol, size in values.items() if symbol in self._symbols)

    def state_bytes(self) -> int:
        """Sparing keeps the generators' states, on the CPU."""
        if not (self.spared and self._draws):
            return 0
        on_cpu = all(
            value.device.type == "cpu" for value in self.source.inputs if isinstance(value, torch.Tensor)
        )
        return aot.generator_state(torch.device("cpu")).nbytes * on_cpu
