"""AOTAutograd's conventions: what the nodes of its joint graph mean."""

from __future__ import annotations

import enum
from typing import Any

from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd import descriptors
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.node import _side_effectful_functions

from .ops import leaves, name_of

PASS, FORWARD, BACKWARD = "partitioner_tag", "is_forward", "is_backward"
CHECKPOINT_TAGS = "recompute", "ac_graph_id"
"""Keys of `meta`: a node's checkpoint policy, and the outermost region that it is in."""
SAFETY = "ac_compile_safety"


class Safety(enum.Enum):
    """Why a repeat needs no copy of an input that the caller might otherwise change."""

    PRIVATE = enum.auto()
    """No code of the user's can reach its memory."""
    SEALED = enum.auto()
    """torch owns its memory, so a snapshot copies it only if it is overwritten."""


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in node.target


def is_backward_input(node: fx.Node) -> bool:
    """Tangents, and the generator's seed and offset if random ops were made functional."""
    return is_tangent(node) or (
        node.op == "placeholder" and node.target.startswith(("bwd_seed", "bwd_base_offset"))
    )


def is_backward_state(node: fx.Node) -> bool:
    return node.op == "placeholder" and isinstance(node.meta.get("val"), BackwardState)


def traced_in_backward(node: fx.Node) -> bool | None:
    """None in a custom Function's backward, and for some nodes that later passes made."""
    tag = node.meta.get(PASS)
    return None if tag is None else tag.endswith("backward")


def is_forward(node: fx.Node) -> bool:
    return traced_in_backward(node) is False


def is_bound_to_its_pass(node: fx.Node) -> bool:
    return str(node.meta.get(PASS)).startswith("must_be")


def set_pass(node: fx.Node, backward: bool) -> None:
    node.meta[PASS] = BACKWARD if backward else FORWARD


def was_written_in_place(node: fx.Node) -> bool:
    """Whether the user's code behind this node was an in-place op, such as `add_` or `+=`."""
    name, function = (node.meta.get("source_fn_stack") or [("", "")])[-1]
    name = function if isinstance(function, str) else getattr(function, "__name__", name)
    return name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv", "setitem")


def called_name(node: fx.Node) -> str:
    """The op that the model called, not the piece that it was decomposed into."""
    return name_of(node.meta.get("original_aten") or node.target)


def inner_checkpoint(node: fx.Node) -> object:
    """Tells apart the checkpoints inside another, which all carry the outer one's id. Otherwise None."""
    calls = [function for _, function in node.meta.get("source_fn_stack") or ()]
    depth = sum(name_of(function) == "tag_activation_checkpoint" for function in calls)
    origins = node.meta.get("from_node")
    return origins[0].graph_id if depth > 1 and origins else None


def saved_share(node: fx.Node) -> float:
    """How much of what it would save for this op PyTorch's own partitioner has been told to keep."""
    annotated = (node.meta.get("custom") or {}).get("_region_activation_memory_budget")
    return node.meta.get("memory_budget", config.activation_memory_budget) if annotated is None else annotated


def has_side_effect(node: fx.Node) -> bool:
    return node.target in _side_effectful_functions


def outputs_of(graph: fx.Graph) -> list[Any]:
    """The forward's outputs, then the gradients."""
    return leaves(graph.output_node().args)


def is_nested_region(graph: fx.Graph) -> bool:
    """Whether this is the body of a nested_compile_region, which is partitioned before its caller."""
    return "desc" not in graph.output_node().meta and next(iter(graph.nodes)).name == "primals_0"


def inputs_written_after_forward(graph: fx.Graph) -> list[fx.Node]:
    """Inputs whose new value the forward returns, for AOTAutograd to copy in."""
    mutated = []
    for desc in leaves(graph.output_node().meta.get("desc", ())):
        while isinstance(desc, descriptors.SubclassGetAttrAOTOutput):
            desc = desc.base
        if isinstance(desc, descriptors.InputMutationAOTOutput):
            mutated.append(desc.mutated_input)
    return [node for node in graph.find_nodes(op="placeholder") if _user_input(node) in mutated]


def input_position(node: fx.Node) -> int | None:
    """Which input of Dynamo's graph a placeholder stands for."""
    desc = _user_input(node)
    return desc.idx if isinstance(desc, descriptors.PlainAOTInput) else None


def _user_input(node: fx.Node) -> Any:
    desc = node.meta.get("desc")
    while isinstance(desc, descriptors.SubclassGetAttrAOTInput):
        desc = desc.base
    return desc


def differentiated_inputs(graph: fx.Graph, num_fwd_outputs: int) -> dict[fx.Node, fx.Node]:
    """Each input that gets a gradient, with that gradient."""
    inputs = [
        node
        for node in graph.find_nodes(op="placeholder")
        if not is_backward_input(node) and "Token" not in type(node.meta.get("desc")).__name__
    ]
    pairs = zip(inputs, outputs_of(graph)[num_fwd_outputs:], strict=False)
    return {node: gradient for node, gradient in pairs if isinstance(gradient, fx.Node)}


def mark_input(node: fx.Node, safety: Safety) -> None:
    """In Dynamo's graph or the joint one."""
    node.meta[SAFETY] = safety


def safety_of(node: fx.Node) -> Safety | None:
    return node.meta.get(SAFETY)
