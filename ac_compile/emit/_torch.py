"""What AOTAutograd expects back from a partitioner, and the wrappers that let a draw be repeated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch.fx._lazy_graph_module import _make_graph_module

from ..joint import aot, leaves, symbols

REREAD = "ac_compile_reread"
"""In the `meta` of a backward's placeholder: it is an input of the forward, and only repeats read it."""


def _saved_group(node: fx.Node) -> int:
    """The forward returns checked tensors, then unchecked ones, opaque objects and symbols."""
    if symbols.is_symbolic(node):
        return 3
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return 2
    return int(node.meta.get("saved_tensor_with_no_vc_check", False))


def saved_inputs(forward: fx.Graph, backward: fx.Graph, num_fwd_outputs: int) -> list[str]:
    """The backward's name for each value that the forward saves. There, symbols come first."""
    saved = aot.outputs_of(forward)[num_fwd_outputs:]
    in_order = [node.name for node in backward.nodes][: len(saved)]
    count = sum(map(symbols.is_symbolic, saved))
    return in_order[count:] + in_order[:count]


def reread_slots(forward: fx.Graph, backward: fx.Graph, num_fwd_outputs: int) -> dict[int, int]:
    """Of those marked `REREAD`: the place in `ctx.saved_tensors`, and the first place with that tensor."""
    saved = aot.outputs_of(forward)[num_fwd_outputs:]
    marked = {node.name for node in backward.nodes if REREAD in node.meta}
    names = saved_inputs(forward, backward, num_fwd_outputs)
    return {
        slot: saved.index(value)
        for slot, (value, name) in enumerate(zip(saved, names, strict=True))
        if name in marked and _saved_group(value) == 0
    }


def meta_when_saved(node: fx.Node) -> dict[str, Any]:
    """A placeholder is handed its sizes; only the op that computes one binds it."""
    return {key: value for key, value in node.meta.items() if key != "unbacked_bindings"}


def finish_graphs(
    joint: fx.GraphModule,
    forward: fx.Graph,
    backward: fx.Graph,
    outputs: Sequence[Any],
    gradients: Sequence[Any],
    saved: Sequence[tuple[fx.Node, fx.Node]],
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Adds the outputs and orders the backward's inputs. `saved` pairs a value with its placeholder."""
    saved = sorted(saved, key=lambda pair: _saved_group(pair[0]))
    first: Any = next(iter(backward.nodes), None)
    for _, placeholder in sorted(saved, key=lambda pair: not symbols.is_symbolic(pair[0])):
        if placeholder is first:
            first = first.next
        else:
            first.prepend(placeholder)
    descs = leaves(joint.graph.output_node().meta.get("desc")) or [None]
    descs += [None] * (len(outputs) + len(gradients) - len(descs))
    saved_descs = [descriptors.SavedForBackwardsAOTOutput(index) for index in range(len(saved))]
    _add_output(forward, [*outputs, *(value for value, _ in saved)], descs[: len(outputs)] + saved_descs)
    _add_output(backward, gradients, descs[len(outputs) :])
    for node in backward.nodes:
        if node.op in ("call_function", "get_attr"):
            node.meta["autograd_backward"] = True
    return _make_graph_module(joint, forward), _make_graph_module(joint, backward)


def _add_output(graph: fx.Graph, values: Sequence[Any], descs: list[Any]) -> None:
    traces = [value.meta.get("stack_trace") if isinstance(value, fx.Node) else None for value in values]
    graph.output(tuple(values)).meta.update(desc=descs, output_stack_traces=traces)
    graph.lint()
