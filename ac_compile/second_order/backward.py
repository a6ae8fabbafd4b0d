"""A compiled graph's backward, in a form that can be differentiated.

What a compiled forward saves has no history. So under `create_graph=True` its backward runs the graph again
from its inputs, and takes the gradient of that. Together the two are one more graph with a plan of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ..eager import dispatch, generators, snapshot, tensors
from ._torch import nodes
from ._torch.nodes import Gradients

NOT_KEPT = (
    "A double backward has reached a compiled graph that did not keep its inputs, as nothing in the code had "
    "shown that a gradient would be taken with create_graph=True. Later calls keep them, so run the step "
    "again, or take the gradient inside the function that you pass to ac_compile.compile."
)


class NotKept(Exception):
    """The graph cannot run again as it first did."""


@dataclass(frozen=True)
class Derivative:
    """Which gradient of a graph is meant."""

    outputs: tuple[tuple[int, bool], ...]
    """The place of each that has a gradient, and whether that is the gradient of its base."""
    sources: tuple[tuple[int, ...], ...]
    """For each tensor whose gradient is wanted, its places among the arguments."""

    def of(self, graph: Callable[..., Any], args: Sequence[Any], incoming: Sequence[Tensor]) -> Gradients:
        # One input may have been computed from another. A view of each stops the gradient there.
        args, views = list(args), [args[places[0]].view_as(args[places[0]]) for places in self.sources]
        for places, view in zip(self.sources, views, strict=True):
            for place in places:
                args[place] = view
        results = graph(*args)
        outputs = [nodes.base_of(results[at]) if is_base else results[at] for at, is_base in self.outputs]
        return torch.autograd.grad(outputs, views, incoming, create_graph=True, allow_unused=True)


class GraphInputs:
    """What one call of a graph was given. Make it just before that call."""

    def __init__(self, args: Sequence[Any], is_kept: bool, is_random: bool, written: Collection[int]) -> None:
        """Unless they are kept, they serve only while something else holds them and nothing changes them."""
        self._references = [weakref.ref(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self._versions = [tensors.version(arg) if isinstance(arg, Tensor) else None for arg in args]
        self._kept: dict[int, tuple[Tensor, Tensor, Callable[[], Tensor]]] = {}
        self.states = generators.states_for(args) if is_kept and is_random else []
        if is_kept:
            with snapshot.watched:
                self._kept = {
                    at: _keep(arg, at in written) for at, arg in enumerate(args) if isinstance(arg, Tensor)
                }

    def release(self) -> None:
        self._kept, self.states = {}, []

    def alive(self) -> list[Tensor]:
        found = (each() for each in self._references if isinstance(each, weakref.ref))
        return [tensor for tensor in found if tensor is not None]

    def places_of(self, edge: tuple[Any, int]) -> tuple[int, ...]:
        """Of the argument that this edge of the graph's node leads to."""
        for at, reference in enumerate(self._references):
            tensor = reference() if isinstance(reference, weakref.ref) else None
            tie = self._kept[at][1] if at in self._kept else tensor
            is_tied = tie is not tensor and tie is not None and tie.grad_fn.next_functions[0] == edge
            if tensor is not None and (is_tied or nodes.leads_to(edge, tensor)):
                return tuple(place for place, each in enumerate(self._references) if each is reference)
        raise NotKept

    def as_they_were(self) -> list[Any]:
        return [self._as_it_was(at) for at in range(len(self._references))]

    def _as_it_was(self, place: int) -> Any:
        if self._versions[place] is None:
            return self._references[place]
        tensor = self._references[place]()
        is_unwritten = tensor is not None and tensors.version(tensor) == self._versions[place]
        if place not in self._kept:
            if not is_unwritten:
                raise NotKept
            return tensor
        _, tie, read = self._kept[place]
        return with_history(tensor if is_unwritten else tie, read())


def with_history(tensor: Any, value: Any) -> Any:
    """`value` is a snapshot of `tensor`."""
    if not isinstance(tensor, Tensor) or value.layout is not torch.strided:
        return tensor
    if value.untyped_storage() is tensor.untyped_storage():
        return tensor
    return _Tied.apply(tensor, value) if tensor.requires_grad else value


def _keep(tensor: Tensor, is_written: bool) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    """The tensor, another with its history as of now, and its value as of now."""
    tie = tensor if tensor.is_leaf else _Tied.apply(tensor, tensor.detach())
    return tensor, tie, tensor.detach().clone().detach if is_written else snapshot.value_for_replay(tensor)


class Differentiator(Protocol):
    """One call of a graph's code, and its backward in either form."""

    inputs: GraphInputs

    def __call__(self, *args: Any) -> Sequence[Any]: ...

    def differentiate(self, derivative: Derivative, args: list[Any], incoming: list[Tensor]) -> Gradients:
        """May raise NotKept."""

    def run_usual(self, backward: Callable[[], Gradients]) -> Gradients: ...

    def note_created_graph(self) -> None: ...


def differentiable_backward(
    results: Sequence[Any], args: Sequence[Any], call: Differentiator, interior: Collection[int]
) -> None:
    """After a compiled graph's call. `interior` has the places of results that others are computed from."""
    node, outputs = nodes.node_of(results, args)
    if node is not None:
        nodes.answer_for(node, partial(_backward, call, outputs))
        nodes.mark_interior(results[place] for place in interior)


def _backward(
    call: Differentiator,
    outputs: dict[int, tuple[int, bool]],
    node: Any,
    incoming: list[Tensor | None],
    usual: Callable[[], Gradients],
) -> Gradients:
    if not torch.is_grad_enabled():
        if not dispatch.backward_retains_graph():
            call.inputs.release()
        return call.run_usual(usual)
    call.note_created_graph()
    given = {number: gradient for number, gradient in enumerate(incoming) if gradient is not None}
    try:
        return _with_a_graph(call, outputs, node, given)
    except NotKept:
        with torch.no_grad():
            found = call.run_usual(usual)
        return refusing_another_backward(found, [*call.inputs.alive(), *given.values()])


def _with_a_graph(
    call: Differentiator, outputs: dict[int, tuple[int, bool]], node: Any, incoming: dict[int, Tensor]
) -> Gradients:
    inputs = call.inputs
    known = {number: gradient for number, gradient in incoming.items() if number in outputs}
    # Autograd may fill in zeros for an output that cannot be differentiated. Nothing else may be left out.
    if any(incoming[number].any() for number in incoming.keys() - known.keys()):
        raise NotKept
    slots: dict[tuple[int, ...], int] = {}
    for slot, edge in nodes.wanted_edges(node).items():
        slots.setdefault(inputs.places_of(edge), slot)
    derivative = Derivative(tuple(outputs[number] for number in known), tuple(slots))
    with generators.rewound(inputs.states):
        found = call.differentiate(derivative, inputs.as_they_were(), list(known.values()))
    by_slot = dict(zip(slots.values(), found, strict=True))
    return tuple(map(by_slot.get, range(len(node.needs_input_grad))))


def refusing_another_backward(gradients: Gradients, sources: Sequence[Tensor]) -> Gradients:
    """Ties them to all that they depend on. Otherwise a double backward would take them as constants."""
    anything = torch.empty(0, requires_grad=True)
    return _Once.apply(tuple(gradients), anything, *(x for x in sources if x.requires_grad))


class _Tied(torch.autograd.Function):
    """The value of one tensor, with the history of another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor | None, ...], *_: Tensor) -> tuple[Tensor | None, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(NOT_KEPT)
