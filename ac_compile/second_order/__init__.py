"""Losses that hold a gradient, as in `torch.autograd.grad(energy, positions, create_graph=True)`.

Where Dynamo sees everything from `positions` to that call, the gradient is traced, and is only more ops of
the forward. Where a graph break lies between, autograd calls the backward of each compiled graph, and that
backward then runs as a graph of its own, which can be differentiated in turn.
"""

from ._torch.nodes import Gradients, renumber
from ._torch.tracing import assuming_new_leaves, breaks_so_far, lines_of_breaks, tracing_gradients
from .backward import (
    Derivative,
    Differentiator,
    GraphInputs,
    NotKept,
    differentiable_backward,
    refusing_another_backward,
    with_history,
)
from .interior import interior_among
from .source import Usage, usage_of

__all__ = [
    "Derivative",
    "Differentiator",
    "Gradients",
    "GraphInputs",
    "NotKept",
    "Usage",
    "assuming_new_leaves",
    "breaks_so_far",
    "differentiable_backward",
    "interior_among",
    "lines_of_breaks",
    "refusing_another_backward",
    "renumber",
    "tracing_gradients",
    "usage_of",
    "with_history",
]
