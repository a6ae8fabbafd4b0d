"""Limits on what a graph holds between its passes, PyTorch's own among them."""

from __future__ import annotations

from dataclasses import replace

from ..joint._torch import aot
from ..planner import Kind, Planner
from .frontier import Choice

MOST_OFF_THE_PEAK = 0.8
"""Of what is usually saved. One more forward gets about this far; the rest would take several."""


def holding(choice: Choice, peak: int, held: int, effort: float) -> Planner:
    """A planner that can meet `peak` only by holding no more than `held` between the passes."""
    problem = choice.lifted.problem
    ops, boundary = list(problem.ops), problem.ops[problem.boundary]
    ops[problem.boundary] = replace(boundary, scratch=max(peak - held - problem.size_of(boundary.writes), 0))
    return Planner(replace(problem, ops=tuple(ops)), effort)


def as_annotated(choice: Choice) -> Choice:
    """Honours `activation_memory_budget`, global or for a region: the share of the saved bytes to keep.

    The peak comes down by as much, or the backward could make everything again at once. It never goes up.
    """
    lifted, problem = choice.lifted, choice.lifted.problem
    shares = [aot.saved_share(node) for node in lifted.buffer_nodes]
    if min(shares, default=1) >= 1:
        return choice
    usual = choice.planner.classic
    held = choice.planner.kernel.simulate(usual.order).held_across(usual.order.index(problem.boundary))
    optional = (b for b in held if not problem.ops[problem.producers[b]].once)
    saved = {b: choice.planner.kernel.sizes[b] for b in optional if problem.buffers[b].kind is Kind.TEMPORARY}
    dropped = int(sum(size * (1 - shares[buffer]) for buffer, size in saved.items()))
    peak = min(usual.peak - min(dropped, int(MOST_OFF_THE_PEAK * sum(saved.values()))), choice.schedule.peak)
    if choice.schedule.peak <= peak and choice.schedule.held <= usual.held - dropped:
        return choice
    peak = min(max(peak, choice.planner.bound), choice.schedule.peak)
    found = choice.on(holding(choice, peak, usual.held - dropped, 1.0).within(peak))
    return found if found.schedule.peak <= choice.schedule.peak else choice
