"""Repeating a random op with the draw that it made the first time.

The first run also returns the generator's state from before it. That state is a saved tensor like
any other, so it belongs to the call and survives `retain_graph`. A repeat sets the state, runs, and
puts back what it found.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from ..inductor import calling
from ..joint import fakes, ops


def record(draw: fx.Node, device: torch.device) -> tuple[fx.Node, fx.Node]:
    """Rewrites the graph's last node as a first run. Returns its result and the state."""
    graph, meta = draw.graph, draw.meta
    state_value = fakes.fake_like(fakes.generator_state(device), meta["val"])
    _wrap(draw, ops.run_and_save_rng_state)
    draw.meta = {"val": (state_value, meta["val"])}
    state = graph.create_node("call_function", operator.getitem, (draw, 0), name=f"{draw.name}_rng_state")
    result = graph.create_node("call_function", operator.getitem, (draw, 1), name=f"{draw.name}_result")
    state.meta["val"], result.meta = state_value, meta
    return result, state


def replay(draw: fx.Node, state: fx.Node) -> None:
    _wrap(draw, ops.run_with_rng_state, state)


def _wrap(draw: fx.Node, wrapper: object, *leading: fx.Node) -> None:
    if not ops.is_builtin(draw.target):
        # Inside the wrapper, Inductor no longer sees that a custom op needs its inputs' strides.
        for source in draw.all_input_nodes:
            calling.keep_strides(source)
    draw.meta.pop("eager_input_vals", None)
    draw.target, draw.args = wrapper, (*leading, draw.target, *draw.args)
