"""One graph as steps call it: at changing sizes, on any plan, and with some of its outputs detached.

A compiled backward is handed dense zeros for each output that nobody differentiates, so such outputs are
compiled as detached. That changes the joint graph, and each set of them is a CompiledGraph of its own.

Nothing is compiled until it is asked for. Code that is compiled while Dynamo still waits serves every call
that Dynamo sends, since Dynamo takes its guards. Later code brings its own conditions.
"""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import fx

from ..eager import dispatch
from ..graph import AS_TAGGED, LEANEST, LOWEST, Caps, Code, CompiledGraph, Limits, Pick, Setup, Source
from ..graph.frontiers import Frontiers
from ..joint import symbols
from ..rounding import rounded
from ..second_order import Differentiator
from ..watch import Pending, watching
from . import outputs
from ._torch import dynamo
from ._torch.kept import Kept, example_of
from .failures import CannotCompile, Failure
from .inference import InferenceGraph
from .menus import Menu
from .second_run import is_copied, run_detaching
from .uncompiled import UncompiledGraph

T = TypeVar("T")
# After this many lowest plans for exact sizes, further ones each serve a sixteenth of a doubling.
MOST_EXACT, FINE_RUNGS = 12, 16
FURTHEST_TILED = 2
"""Times the sizes that it was made for, up to which a lowest plan counts as the lowest."""
SHORT = 32
"""A trace can be cut into no more tiles than its own rows fill, so one with fewer must not serve all."""


class Role(enum.Enum):
    """What a graph is to its step."""

    MODEL = enum.auto()
    BLOCK = enum.auto()
    SECTION = enum.auto()
    """Of a larger graph, and not the last."""
    OTHER = enum.auto()


class _CannotDetach(Exception):
    """The joint graph shows that it cannot run a second time."""


@dataclass(frozen=True)
class _Findings:
    """What only the joint graph shows."""

    symbols: frozenset[Any]
    is_random: bool
    can_run_twice: bool
    remakes_choices: bool
    reads_outputs: bool


class PlannedGraph:
    """All the code that has been compiled for one graph or section, and what steps have shown of it."""

    def __init__(
        self, kept: Kept, setup: Setup, has_budget: bool, role: Role, name: str, is_block: bool
    ) -> None:
        """Call it while Dynamo waits. `name` is for messages."""
        self.kept, self.setup, self.role, self.name, self.is_block = kept, setup, role, name, is_block
        self.has_loss = role not in (Role.BLOCK, Role.SECTION) and outputs.returns_loss(kept)
        self.is_whole_step = role is Role.MODEL and kept.ends_frame
        shapes = (value.shape for value in kept.inputs if isinstance(value, torch.Tensor))
        in_shapes = set(symbols.symbols_in([*map(list, shapes)]))
        # Code can be judged at a tensor's next sizes, but not at the next value of an int.
        is_steady = kept.hints().keys() <= in_shapes
        self.is_predictable = self.is_whole_step and self.has_loss and is_steady
        # The last graph of a step needs a low peak. Any other must also hold little while the rest run.
        least = LOWEST if self.has_loss or self.is_whole_step else LEANEST
        self.least = least if has_budget else AS_TAGGED
        given = [(place, x) for place, x in enumerate(kept.real_inputs or ()) if isinstance(x, torch.Tensor)]
        self.activations = [place for place, x in given if not isinstance(x, torch.nn.Parameter)]
        self.trained = [place for place, x in given if isinstance(x, torch.nn.Parameter) and x.requires_grad]
        self.trained_bytes: list[int] | None = None
        self.written: tuple[int, ...] = ()
        """The places of the inputs that it overwrites, once it has been compiled."""
        self.first: Code | None = None
        """It was compiled while Dynamo waited."""
        self.failure: Failure | None = None
        """After one, nothing more is compiled but the lowest plans."""
        self._detachable = outputs.detachable_outputs(kept)
        # The zeros that detaching saves have to outweigh the inputs that it copies.
        zeros = sum(outputs.traced_bytes(example_of(kept.outputs[index])) for index in self._detachable)
        if sum(x.nbytes for _, x in given if is_copied(x)) > zeros:
            self._detachable = frozenset()
        self._findings: _Findings | None = None
        self._without_backward: Code | None = None
        self._differentiated: set[int] = set()
        self._compiled: dict[frozenset[int], CompiledGraph] = {}
        self._under_hooks: dict[Caps, tuple[Code, list[Pending]]] = {}
        self._extremes: dict[tuple[Limits, Caps], Code] = {}
        self._failed: set[tuple[Limits, Caps]] = set()
        self._menus: dict[frozenset[int], Menu] = {}

    @property
    def has_backward(self) -> bool:
        """It is taken to have one until it has been compiled."""
        return self._without_backward is None

    @property
    def is_random(self) -> bool:
        return bool(self._findings and self._findings.is_random)

    @property
    def can_run_twice(self) -> bool:
        return bool(self._findings and self._findings.can_run_twice)

    @property
    def may_hold_outputs(self) -> bool:
        return self._findings is None or self._findings.reads_outputs or self.failure is not None

    @property
    def detached(self) -> frozenset[int]:
        """Until a backward has shown what is differentiated, a loss is taken to be the only such output."""
        is_known = self._differentiated or self.has_loss
        return self._detachable - self._differentiated if is_known else frozenset()

    @property
    def menu(self) -> Menu:
        return self._menus.setdefault(self.detached, Menu())

    @cached_property
    def uncompiled(self) -> UncompiledGraph:
        return UncompiledGraph.of_one(self.kept, self.is_block)

    @cached_property
    def inference(self) -> InferenceGraph:
        """If it turns out to have no backward."""
        return InferenceGraph(self.kept, self.setup.target.fused)

    def caps_of(self, args: Sequence[Any]) -> Caps:
        is_static = self._findings is not None and not self._findings.symbols
        return () if is_static else self.caps_at(self.kept.values(args))

    def caps_at(self, values: dict[Any, int]) -> Caps:
        """An int argument that sizes no tensor needs no plan of its own."""
        found = self._findings
        return tuple(item for item in values.items() if found is None or item[0] in found.symbols)

    def ask(self, question: Callable[[CompiledGraph], T]) -> T:
        """Anything that traces, searches or compiles goes through here, one thread at a time."""
        try:
            with dynamo.compile_lock:
                with suppress(_CannotDetach):
                    return question(self._compiled_graph())
                return question(self._compiled_graph())
        except (*dynamo.STEERING_ERRORS, Warning):
            raise
        except Exception as error:
            self.failure = Failure.of(self.name, error)
            raise CannotCompile(self.failure) from error

    def within(self, limits: Limits, caps: Caps, negligible: float = 0.0) -> Code:
        code = self.ask(lambda compiled: compiled.within(limits, caps, negligible))
        self.written = code.written
        if self.kept.real_inputs is not None and not (self.first and self.is_current(self.first)):
            self.first = code
        if code.has_backward:
            self.menu.add(limits, caps, code)
        else:
            self._without_backward = code
        return code

    def extreme(self, limits: Limits, caps: Caps) -> Code:
        """The lowest or the leanest plan, for a call whose surroundings are not known."""
        if self._without_backward:
            return self._without_backward
        if self.least == AS_TAGGED:
            limits, caps = AS_TAGGED, self.caps_at(self.kept.hints())
        elif (limits, caps) not in self._extremes and len(self._extremes) >= MOST_EXACT:
            caps = tuple((symbol, rounded(size, FINE_RUNGS)) for symbol, size in caps)
        if (code := self._extremes.get((limits, caps))) and self.is_current(code):
            return code
        if code := self._extreme_for_other_sizes(limits, caps):
            return code
        has_compiled = bool(self.first or self._extremes)
        if self.failure and (not has_compiled or (limits, caps) in self._failed):
            raise CannotCompile(self.failure)
        try:
            code = self.within(limits, caps)
        except CannotCompile:
            self._failed.add((limits, caps))
            raise
        self._extremes[limits, self.caps_at(dict(caps))] = code
        return code

    def at(self, code: Code, caps: Caps) -> Code | None:
        return self.ask(lambda _: code.at(caps))

    def lowest(self, caps: Caps) -> Code:
        return self.extreme(self.least, caps)

    def is_current(self, code: Code) -> bool:
        """False once an output that it detaches has been differentiated."""
        return code.detached.isdisjoint(self._differentiated)

    def ready(self, args: Sequence[Any], wanted: Callable[[], Code]) -> Code:
        """That code, with its kernels, or what has to run in its place."""
        code = self._as_first_run(args) or wanted()
        if not self.kept.satisfies(args, code.conditions):
            code = self._for_other_sizes(args, code)
        if not code.has_kernels:
            self.ask(lambda _: code.complete())
        return code

    def kept_for_second_run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Tensors like those that are held in case a detached output gets a gradient."""
        if not self._detachable:
            return []
        return [*filter(is_copied, args), *[torch.get_rng_state()] * self.is_random]

    def run(
        self,
        code: Code,
        args: Sequence[Any],
        on_rerun: Callable[[Code], None],
        call: Differentiator | None,
    ) -> Sequence[Any]:
        """Outside a step there is no `call`, and the code is run as it is."""
        run_code = call or code.run
        results: Sequence[Any]
        if code.detached:
            rerun = partial(self._rerun, on_rerun)
            results = run_detaching(run_code, rerun, call, args, code.detached, self.is_random)
        else:
            results = run_code(*args)
        if watching.has_saved_tensor_hooks() and dispatch.backward_id() is None:
            earlier = self._under_hooks.get(caps := self.caps_of(args), (code, []))[1]
            self._under_hooks[caps] = code, [*filter(None, earlier), Pending(results, args)]
        if self._detachable and not self._differentiated:
            for index in (*self._detachable, *outputs.scalar_outputs(self.kept)):
                if (node := results[index].grad_fn) is not None:  # Dynamo may guard on a tensor's own hooks.
                    node.register_prehook(partial(self._note_gradient, index, results[index].output_nr))
        return results

    def inspect(self, frontiers: Frontiers) -> _Findings:
        joint, lead = frontiers.joint.graph, frontiers.call.lead
        is_bitwise = self.setup.target.is_exact and not self.setup.may_tile
        found = _Findings(
            symbols=frozenset(dim.symbol for dim in frontiers.call.dims),
            is_random=outputs.has_random_ops(joint),
            can_run_twice=outputs.can_run_twice(joint),
            remakes_choices=not is_bitwise and outputs.remakes_choices(frontiers),
            reads_outputs=outputs.reads_outputs(frontiers),
        )
        self.learn(found)
        may_tile = self.setup.may_tile and self.least != AS_TAGGED
        if self.kept.real_inputs is not None and may_tile and lead and (lead.hint or 0) < SHORT:
            lead.guard(lead.lowest, SHORT)
        return found

    def learn(self, found: _Findings | None) -> None:
        """The first findings say all that is needed."""
        if self._findings is not None or found is None:
            return
        self._findings = found
        if self._detachable and (found.remakes_choices or not found.can_run_twice):
            was_detached, self._detachable = self.detached, frozenset()
            if was_detached:
                raise _CannotDetach

    def _extreme_for_other_sizes(self, limits: Limits, caps: Caps) -> Code | None:
        """Larger sizes can be cut into more tiles, so a tiled plan serves only up to a point."""
        for (asked, made_for), code in self._extremes.items():
            sizes = dict(made_for)
            is_near = all(size <= FURTHEST_TILED * sizes.get(symbol, size) for symbol, size in caps)
            is_alike = asked == limits and self.is_current(code)
            if is_alike and (is_near or limits not in (LOWEST, LEANEST)) and (found := self.at(code, caps)):
                return found
        return None

    def _compiled_graph(self) -> CompiledGraph:
        if (detached := self.detached) not in self._compiled:
            self._compiled[detached] = CompiledGraph(_Detaching(self, detached), self.setup)
        return self._compiled[detached]

    def _as_first_run(self, args: Sequence[Any]) -> Code | None:
        """Inside an eager checkpoint, the call in the backward must save what the first one did."""
        if not self._under_hooks or not watching.has_saved_tensor_hooks():
            return None
        code, forwards = self._under_hooks.get(self.caps_of(args), (None, []))
        return code if any(forwards) or dispatch.backward_id() is not None else None

    def _for_other_sizes(self, args: Sequence[Any], unfit: Code) -> Code:
        if self.first is None:
            raise CannotCompile(Failure(self.name, "its code was made for other sizes than this call's"))
        traced = self.kept.hints()
        if all(size <= traced[symbol] for symbol, size in self.caps_of(args)):
            return self.first
        warnings.warn(
            f"The plan for {self.name} does not cover this call's sizes, so its first plan runs, and may "
            "pass the budget. Pass dynamic=False to compile for each size.",
            stacklevel=2,
        )
        return replace(self.first, cost=unfit.cost)

    def _note_gradient(self, index: int, number: int, gradients: Sequence[torch.Tensor | None]) -> None:
        if gradients[number] is not None:
            self._differentiated.add(index)

    def _rerun(
        self, on_rerun: Callable[[Code], None], args: Sequence[Any], needed: set[int]
    ) -> Sequence[Any]:
        self._differentiated |= needed
        code = self.lowest(self.caps_of(args))
        if not self.kept.satisfies(args, code.conditions):
            raise RuntimeError(
                "An output that had not been differentiated before got a gradient, and the backward for it "
                "does not serve these sizes. Differentiate it in the first step too, or pass dynamic=False."
            )
        on_rerun(code)
        return code.run(*args)


class _Detaching(Source):
    def __init__(self, graph: PlannedGraph, detached: frozenset[int]) -> None:
        self.graph, self.kept, self.detached = graph, graph.kept, detached

    def lower(self, work: Callable[[fx.GraphModule, Sequence[Any]], Any]) -> Any:
        return self.kept.reopened(lambda inputs: work(self.kept.detaching(self.detached), inputs))

    def search(self, work: Callable[[], Any]) -> Any:
        return self.kept.reopened(lambda _: work())

    def key(self) -> object:
        return self.kept.real_inputs is None, self.graph.has_loss

    def inspect(self, frontiers: Frontiers) -> object:
        return self.graph.inspect(frontiers)

    def notes(self, pick: Pick) -> Sequence[str]:
        return outputs.returned_notes(pick) if self.graph.has_loss else ()

    def require(self, conditions: Sequence[Any]) -> tuple[Any, ...]:
        if self.kept.real_inputs is not None:
            return super().require(conditions)
        return tuple(symbols.as_sympy(each) for each in conditions if isinstance(each, torch.SymBool))

    def finish(self, code: Code) -> Code:
        self.graph.learn(code.findings)
        conditions = (*self.kept.late_guards(), *code.conditions)
        return replace(code, conditions=conditions, detached=self.detached)
