"""The autograd node of a compiled graph's call: finding it, and answering in its place."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...eager import dispatch

_INTERIOR = "ac_compile_interior"
Gradients = Sequence[Tensor | None]
Backward = Callable[[Any, list[Tensor | None], Callable[[], Gradients]], Gradients]
"""Is given the node, its incoming gradients, and a way to run its own backward on them."""


def node_of(results: Sequence[Any], args: Sequence[Any]) -> tuple[Any, dict[int, tuple[int, bool]]]:
    """Also, for each of the node's outputs, which result it is, and whether it is that result's base."""
    earlier = {getattr(arg, "grad_fn", None) for arg in args if not isinstance(arg, torch.nn.Parameter)}
    node, outputs = None, {}
    for place, result in enumerate(results):
        for value in (result._base, result) if isinstance(result, Tensor) else ():
            maker = getattr(value, "grad_fn", None)
            if type(maker).__name__ == "CompiledFunctionBackward" and maker not in earlier:
                node, outputs[value.output_nr] = maker, (place, value is not result)
    return node, outputs


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def answer_for(node: Any, backward: Backward) -> None:
    """The engine looks these methods up on the node itself. A box lets it free gradients as it goes."""
    reference, kind = weakref.ref(node), type(node)

    @dispatch.runs_uncompiled
    def apply(*gradients: Tensor | None) -> Gradients:
        own = reference()
        return backward(own, list(gradients), partial(kind.apply, own, *gradients))

    @dispatch.runs_uncompiled
    def apply_boxed(box: list[Tensor | None]) -> Gradients:
        own = reference()
        return backward(own, box, partial(kind.apply_boxed, own, box))

    node.apply, node.apply_boxed = apply, apply_boxed


def renumber(results: Iterable[Tensor | None], sources: Iterable[Any], number: int) -> None:
    """Gives the nodes between them a number from the forward's thread.

    The engine runs the ready node with the highest number, and a GPU's thread has a count of its own.
    """
    seen = {None, *(getattr(source, "grad_fn", None) for source in sources)}
    waiting = [result.grad_fn for result in results if result is not None]
    while waiting:
        if (node := waiting.pop()) not in seen and node.next_functions:
            seen.add(node)
            node._set_sequence_nr(number)
            waiting += (following for following, _ in node.next_functions)


def mark_interior(results: Iterable[Tensor]) -> None:
    for result in results:
        if result.grad_fn is not None:
            result.grad_fn.metadata.setdefault(_INTERIOR, set()).add(result.output_nr)


def require_not_interior(inputs: Iterable[Any]) -> None:
    """Of the tensors with respect to which a gradient is about to be taken."""
    for tensor in (each for each in inputs if getattr(each, "grad_fn", None)):
        if tensor.output_nr in tensor.grad_fn.metadata.get(_INTERIOR, ()):
            raise RuntimeError(
                f"A gradient with respect to a tensor of shape {list(tensor.shape)} would be incomplete, as "
                "one compiled graph both made and used it. Call torch._dynamo.graph_break() just after "
                "making that tensor."
            )


def wanted_edges(node: Any) -> dict[int, tuple[Any, int]]:
    """By the place of its gradient among the node's results, each edge that this backward goes on along."""
    places = [place for place, is_needed in enumerate(node.needs_input_grad) if is_needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return {place: edge for place, edge in zip(places, edges, strict=True) if _is_wanted(edge[0])}


def leads_to(edge: tuple[Any, int], tensor: Tensor) -> bool:
    return getattr(edge[0], "variable", None) is tensor or edge == (tensor.grad_fn, tensor.output_nr)


def _is_wanted(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` is to return.
        return True
