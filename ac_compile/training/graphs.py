"""One Dynamo graph as steps call it: at changing sizes, and with some of its outputs spared a gradient.

Sparing an output changes the joint graph, so each set of spared outputs is a CompiledGraph of its own.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ..eager import dispatch
from ..graph import AS_TAGGED, LEAN, LEANEST, LOWEST, Caps, Code, CompiledGraph, Limits, Pick, Setup, Source
from ..graph.frontiers import Frontiers
from ..joint import rounded, symbols
from . import outputs
from ._torch import watching
from ._torch.kept import Kept, example_of
from .pending import Pending
from .spared import is_copied, run_sparing

# After this many lowest plans for exact sizes, further ones each serve a sixteenth of a doubling.
MOST_EXACT, FINE_RUNGS = 12, 16
SHORT = 32
"""A trace can be cut into no more tiles than its own rows fill, so one with fewer must not serve all."""


class Role(enum.Enum):
    """What a graph is to its step."""

    MODEL = enum.auto()
    BLOCK = enum.auto()
    SECTION = enum.auto()
    """Of a deep model's graph, and not the last."""
    OTHER = enum.auto()


class _CannotSpare(Exception):
    """The joint graph shows that it cannot run a second time."""


@dataclass(frozen=True)
class _Findings:
    """What only the joint graph shows."""

    symbols: frozenset[Any]
    draws: bool
    can_run_twice: bool
    remakes_choices: bool


class StepGraph:
    def __init__(
        self,
        kept: Kept,
        setup: Setup,
        has_budget: bool,
        role: Role,
        final: Callable[[StepGraph], Code | None],
    ) -> None:
        """Compiles `first` while Dynamo waits.

        `final` gives the code that this step will run, if that is not the lowest.
        """
        self.kept, self._setup = kept, setup
        self.has_loss = role not in (Role.BLOCK, Role.SECTION) and outputs.returns_loss(kept)
        self.is_whole = role is Role.MODEL and kept.ends_frame
        shapes = (value.shape for value in kept.inputs if isinstance(value, torch.Tensor))
        self._symbols = set(symbols.symbols_in([*map(list, shapes)]))
        # Dynamic sizes may never recur, and only Inductor's code can be judged at the next ones.
        is_steady = kept.hints().keys() <= (self._symbols if setup.target.fused else set())
        self.is_predictable = self.is_whole and self.has_loss and is_steady
        # The last graph of a step needs a low peak. Any other must also hold little while the rest run.
        least = LOWEST if self.has_loss or self.is_whole else LEAN if role is Role.SECTION else LEANEST
        self._least, self.is_block = least if has_budget else AS_TAGGED, role is Role.BLOCK
        self._spareable = outputs.spareable_outputs(kept)
        self._differentiated: set[int] = set()
        self._compiled: dict[frozenset[int], CompiledGraph] = {}
        self.draws = self.can_run_twice = False
        self._under_hooks: dict[Caps, tuple[Code, list[Pending]]] = {}
        given = [(place, x) for place, x in enumerate(kept.real_inputs or ()) if isinstance(x, torch.Tensor)]
        self.activations = [place for place, x in given if not isinstance(x, torch.nn.Parameter)]
        # The zeros that sparing saves have to outweigh the inputs that it copies.
        zeros = sum(outputs.traced_bytes(example_of(kept.outputs[index])) for index in self._spareable)
        if sum(x.nbytes for _, x in given if is_copied(x)) > zeros:
            self._spareable = frozenset()
        self.trained = [place for place, x in given if isinstance(x, torch.nn.Parameter) and x.requires_grad]
        self.trained_bytes: list[int] | None = None
        self._lowest: dict[tuple[Limits, Caps], Code] = {}
        try:
            self.first = self._first(final)
        except _CannotSpare:
            self.first = self._first(final)
        finally:
            kept.real_inputs = None

    @property
    def first_caps(self) -> Caps:
        return self.caps_at(self.kept.hints())

    @property
    def spared(self) -> frozenset[int]:
        """Until a backward has shown what is differentiated, a loss is taken to be the only such output."""
        is_known = self._differentiated or self.has_loss
        return self._spareable - self._differentiated if is_known else frozenset()

    @property
    def compiled(self) -> CompiledGraph:
        if (spared := self.spared) not in self._compiled:
            self._compiled[spared] = CompiledGraph(_Sparing(self, spared), self._setup)
        return self._compiled[spared]

    def kept_for_sparing(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Tensors like those that are held in case the graph has to run again."""
        if not self._spareable:
            return []
        return [*filter(is_copied, args), *[torch.get_rng_state()] * self.draws]

    def caps_of(self, args: Sequence[Any]) -> Caps:
        return self.caps_at(self.kept.values(args)) if self._symbols else ()

    def caps_at(self, values: dict[Any, int]) -> Caps:
        """An int argument that sizes no tensor needs no plan of its own."""
        return tuple((symbol, size) for symbol, size in values.items() if symbol in self._symbols)

    def is_current(self, code: Code) -> bool:
        return code.spared.isdisjoint(self._differentiated)

    def lowest(self, caps: Caps, holds_least: bool = False) -> Code:
        """The plan for a call whose surroundings are not known."""
        least = LEANEST if holds_least and self._least != LEAN else self._least
        if least == AS_TAGGED:
            caps = self.first_caps
        elif (least, caps) not in self._lowest and len(self._lowest) >= MOST_EXACT:
            caps = tuple((symbol, rounded(size, FINE_RUNGS)) for symbol, size in caps)
        if (least, caps) not in self._lowest or not self.is_current(self._lowest[least, caps]):
            self._lowest[least, caps] = self.compiled.within(least, caps)
        return self._lowest[least, caps]

    def repeatable(self, caps: Caps, wanted: Callable[[], Code]) -> Code:
        """Inside an eager checkpoint, the call in the backward must save what the first one did."""
        if watching.has_saved_tensor_hooks() and caps in self._under_hooks:
            code, forwards = self._under_hooks[caps]
            if any(forwards) or dispatch.backward_id() is not None:
                return code
        return wanted()

    def run(self, code: Code, args: Sequence[Any], on_rerun: Callable[[Code], None]) -> Sequence[Any]:
        if spared := code.spared:
            rerun = partial(self._rerun, on_rerun)
            results = run_sparing(code.run, rerun, args, spared, self.draws)
        else:
            results = code.run(*args)
        if watching.has_saved_tensor_hooks() and dispatch.backward_id() is None:
            earlier = self._under_hooks.get(caps := self.caps_of(args), (code, []))[1]
            self._under_hooks[caps] = code, [*filter(None, earlier), Pending(results, args)]
        if self._spareable and not self._differentiated:
            for index in (*self._spareable, *outputs.scalar_outputs(self.kept)):
                if results[index].grad_fn is not None:
                    results[index].register_hook(partial(self._note_gradient, index))
        return results

    def inspect(self, frontiers: Frontiers) -> _Findings:
        joint, lead = frontiers.joint.graph, frontiers.call.lead
        is_bitwise = self._setup.target.is_exact and not self._setup.may_tile
        found = _Findings(
            symbols=frozenset(dim.symbol for dim in frontiers.call.dims),
            draws=outputs.draws(joint),
            can_run_twice=outputs.can_run_twice(joint),
            remakes_choices=not is_bitwise and outputs.remakes_choices(frontiers),
        )
        self.learn(found)
        may_tile = self._setup.may_tile and self._least != AS_TAGGED
        if self.kept.real_inputs is not None and may_tile and lead and (lead.hint or 0) < SHORT:
            lead.guard(lead.lowest, SHORT)
        return found

    def learn(self, found: _Findings | None) -> None:
        """The first findings say all that is needed, and come while Dynamo still waits."""
        if self.kept.real_inputs is None or found is None:
            return
        self._symbols = set(found.symbols)
        self.draws, self.can_run_twice = found.draws, found.can_run_twice
        if self._spareable and (found.remakes_choices or not found.can_run_twice):
            was_spared, self._spareable = self.spared, frozenset()
            if was_spared:
                raise _CannotSpare

    def _first(self, final: Callable[[StepGraph], Code | None]) -> Code:
        if code := final(self):
            return code
        code = self.compiled.within(self._least, tuple((hints := self.kept.hints()).items()))
        self._lowest[self._least, self.caps_at(hints)] = code
        return code

    def _note_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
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


class _Sparing(Source):
    def __init__(self, graph: StepGraph, spared: frozenset[int]) -> None:
        self.graph, self.kept, self.spared = graph, graph.kept, spared

    def lower(self, work: Callable[[fx.GraphModule, Sequence[Any]], Any]) -> Any:
        return self.kept.reopened(lambda inputs: work(self.kept.detaching(self.spared), inputs))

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
        return replace(code, conditions=(*self.kept.late_guards(), *code.conditions), spared=self.spared)
