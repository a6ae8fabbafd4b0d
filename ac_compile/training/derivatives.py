"""Runs a graph so that a gradient can be taken through it with `create_graph=True`.

That gradient is compiled like any other graph, and runs as one more segment of the step.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import second_order
from ..eager import dispatch
from ..graph import Code, with_own_cache
from ..inductor import calling
from ..joint import symbols
from ..second_order import Derivative, Gradients, GraphInputs, NotKept
from ..segments import Kept, dynamo, example_of
from ..segments.failures import CannotCompile, Failure
from ..segments.graphs import PlannedGraph
from .frames import GRADIENT_FRAME
from .step import Step, current

OVERWRITES = "it overwrites an input that has a gradient, and a gradient may be taken through it"


class Derivatives:
    """For one run."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        """Those of torch.compile."""
        self.were_met = False
        """A backward with `create_graph=True` has reached one of the run's graphs."""
        self.breaks: list[str] = []
        """The lines at which Dynamo has broken the run's graphs."""
        self._compiled: dict[tuple[Kept, Derivative], Callable[..., Gradients]] = {}
        self._has_warned = False

    @property
    def are_expected(self) -> bool:
        return self.options["backend"].takes_gradients

    def kept_for(self, graph: PlannedGraph, args: Sequence[Any]) -> list[Tensor]:
        """Tensors like the copies that a call holds. A generator has one state to go back to, and its own."""
        states = [torch.get_rng_state()] * 2 if graph.is_random and self.are_expected else []
        return [*states, *(args[place] for place in graph.written if self.are_expected)]

    def require_differentiable(self, graph: PlannedGraph, args: Sequence[Any]) -> None:
        is_written = any(args[place].requires_grad for place in graph.written)
        if self.are_expected and (is_written or graph.kept.writes_into_a_history):
            raise CannotCompile(Failure(graph.name, OVERWRITES))

    def warn_if_in_pieces(self, step: Step) -> None:
        """After a forward in which autograd itself made a graph of a gradient."""
        if step.recording.has_created_graph and self.breaks and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A gradient with create_graph=True could not be traced, because of the graph break at "
                f"{', '.join(self.breaks)}. It runs piece by piece, which is slower, and what runs in eager "
                "keeps all of its tensors. Both are counted. To trace it whole, remove the break or move "
                "it to after the gradient.",
                stacklevel=2,
            )

    def compute(
        self, kept: Kept, derivative: Derivative, args: list[Any], incoming: list[Tensor]
    ) -> Gradients:
        if (kept, derivative) not in self._compiled:
            self._compiled[kept, derivative] = self._compile(kept, derivative)
        traced = [*kept.inputs, *(example_of(kept.outputs[at]) for at, _ in derivative.outputs)]
        pairs = zip((*args, *incoming), traced, strict=True)
        varying = [(value, dim) for value, like in pairs for dim in _varying_dims(value, like)]
        with (
            kept.modes(),
            torch.enable_grad(),
            dynamo.settings(1, set(), False),
            dynamo.varying(varying),
            calling.eager_draws(),
        ):
            return self._compiled[kept, derivative](*kept.without_sizes(args), *incoming)

    def _compile(self, kept: Kept, derivative: Derivative) -> Callable[..., Gradients]:
        """It reads only its arguments, as Dynamo has guarded the rest. So Dynamo need not look inside."""
        count = len(kept.inputs)

        @torch.compiler.allow_in_graph
        @dispatch.runs_uncompiled  # If Dynamo refuses its arguments, as it does batched gradients.
        def gradients(*values: Any) -> Gradients:
            return derivative.of(kept.run_as_traced, kept.with_sizes(values[:count]), values[count:])

        options = self.options | {"dynamic": None, "fullgraph": False}
        return partial(torch.compile(with_own_cache(_enter, GRADIENT_FRAME), **options), gradients)


class DifferentiableCall:
    """One call of a graph's code. Its autograd node owns it, so it holds the step and the run weakly."""

    def __init__(self, step: Step, graph: PlannedGraph, code: Code, args: Sequence[Any]) -> None:
        self._step, self._run = weakref.ref(step), weakref.ref(step.run)
        self._derivatives, self._graph, self._code = step.run.derivatives, graph, code
        self._was_expected = self._derivatives.are_expected
        self.inputs = GraphInputs(args, self._was_expected, graph.is_random, code.written)

    def __call__(self, *args: Any) -> Sequence[Any]:
        results = self._code.run(*args)
        interior = self._graph.kept.interior if self._was_expected else []
        second_order.differentiable_backward(results, args, self, interior)
        return results

    def note_created_graph(self) -> None:
        self._derivatives.were_met = True
        if step := self._running_step():
            step.recording.has_created_graph = True

    def differentiate(self, derivative: Derivative, args: list[Any], incoming: list[Tensor]) -> Gradients:
        kept = self._graph.kept
        writes = self._code.written or kept.writes_into_a_history
        if not self._was_expected and (self._graph.is_random or writes or kept.has_custom_functions):
            raise NotKept
        for place in self._code.written:
            args[place] = args[place].clone()
        compute = partial(self._derivatives.compute, kept, derivative, args, incoming)
        if step := self._running_step():
            with ExitStack() as stack:  # The user's code may have handed the gradient to another thread.
                stack.callback(current.reset, current.set(step))
                return compute()
        if run := self._run():
            found = run.step(compute, (args, incoming), {}, earlier=(step := self._step()))
            if step and step.thread != threading.get_ident():
                second_order.renumber(found, (*args, *incoming), step.next_node)
            return found
        return derivative.of(kept.run_as_traced, args, incoming)

    def run_usual(self, backward: Callable[[], Gradients]) -> Gradients:
        """During the forward, as when forces are evaluated, it must not be taken for eager code."""
        if not ((step := self._running_step()) and step.is_watched):
            return backward()
        step.recording.hold_through_backward()
        found = step.recording.watcher.ignoring(backward)
        step.recording.opaque([], found, 0)
        return found

    def _running_step(self) -> Step | None:
        step = self._step()
        return step if step and step.is_running else None


def _enter(gradients: Callable[..., Gradients], *values: Any) -> Gradients:
    return gradients(*values)


def _varying_dims(value: Any, traced: Any) -> list[int]:
    if not isinstance(value, Tensor) or value.dim() != traced.dim():  # It may be the gradient of a base.
        return []
    return [dim for dim, size in enumerate(traced.shape) if not isinstance(symbols.expression(size), int)]
