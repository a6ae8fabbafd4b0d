"""AOTAutograd's conventions: what its joint graph's nodes mean, and what it expects back."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config
from torch._functorch._aot_autograd import descriptors
from torch._guards import CompileContext, TracingContext, detect_fake_mode
from torch._higher_order_ops.utils import redirect_to_mode
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.node import _side_effectful_functions
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from .ops import leaves, name_of
from .symbols import is_symbolic

PartitionerBase: Any = CustomPartitionerFn
Partition = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]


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
    tag = node.meta.get("partitioner_tag")
    return None if tag is None else tag.endswith("backward")


def set_pass(node: fx.Node, backward: bool) -> None:
    node.meta["partitioner_tag"] = "is_backward" if backward else "is_forward"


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


def saved_group(node: fx.Node) -> int:
    """The forward returns checked tensors, then unchecked ones, opaque objects and symbols."""
    if is_symbolic(node):
        return 3
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return 2
    return int(node.meta.get("saved_tensor_with_no_vc_check", False))


def saved_inputs(forward: fx.Graph, backward: fx.Graph, num_fwd_outputs: int) -> list[str]:
    """The backward's name for each value that the forward saves. There, symbols come first."""
    saved = outputs_of(forward)[num_fwd_outputs:]
    in_order = [node.name for node in backward.nodes][: len(saved)]
    count = sum(map(is_symbolic, saved))
    return in_order[count:] + in_order[:count]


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
    saved = sorted(saved, key=lambda pair: saved_group(pair[0]))
    first: Any = next(iter(backward.nodes), None)
    for _, placeholder in sorted(saved, key=lambda pair: not is_symbolic(pair[0])):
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


def generator_state(device: torch.device) -> torch.Tensor:
    with unset_fake_temporarily():
        return (
            torch.get_rng_state()
            if device.type == "cpu"
            else torch.get_device_module(device).get_rng_state(device)
        )


def fake_like(real: torch.Tensor, sibling: Any) -> torch.Tensor:
    """A new fake tensor, in the mode that the value `sibling` belongs to."""
    with detect_fake_mode(leaves(sibling)):
        return torch.empty(real.shape, dtype=real.dtype, device=real.device)


run_as_it_is = boxed_nop
"""A compiler that does nothing, but frees each input after its last use."""


def compile_eagerly(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    partition: Partition,
    no_backward: Callable[[], None] = lambda: None,
    **options: Any,
) -> Callable[..., Any]:
    """The "aot_eager" backend, with another partition. `options` are aot_autograd's."""

    def compile_pass(graph: fx.GraphModule, example: Sequence[Any]) -> Callable[..., Any]:
        withdraw_donations()  # Nothing here overwrites a saved tensor.
        return run_as_it_is(graph, example)

    def compile_inference(graph: fx.GraphModule, example: Sequence[Any]) -> Callable[..., Any]:
        no_backward()
        return options["fw_compiler"](graph, example)

    options = {"fw_compiler": compile_pass, "keep_inference_input_mutations": True} | options
    with cond_in_regions():
        return aot_autograd(partition_fn=partition, inference_compiler=compile_inference, **options)(
            module, inputs
        )


def uncached() -> AbstractContextManager[None]:
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def withdraw_donations() -> None:
    """AOTAutograd lets the backward overwrite saved tensors, and then refuses retain_graph."""
    context = TracingContext.try_get()
    if donated := context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        donated.clear()  # In place: with tensor subclasses, a second record shares this list.


@contextmanager
def cond_in_regions() -> Iterator[None]:
    """torch has no rule for tracing `cond` inside a checkpoint region. Lends it the usual one."""
    cond = torch.ops.higher_order.cond
    missing = [
        m for m in (_CachingTorchDispatchMode, _CachedTorchDispatchMode) if m not in cond.python_key_table
    ]
    for mode in missing:
        redirect_to_mode(cond, mode)
    try:
        yield
    finally:
        for mode in missing:
            del cond.python_key_table[mode]
        cond._dispatch_cache.clear()


def attach_to_cache_entry(value: object) -> None:
    """Pickles `value` into AOTAutograd's cache entry for the graph being partitioned.

    The entry keeps the graph's metadata, which a partitioner is not handed, but its caller holds.
    If no caller does, the entry goes without, and whoever loads it has to notice.
    """
    for frame, _ in traceback.walk_stack(None):
        if "fw_metadata" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            frame.f_locals["fw_metadata"].ac_compile = value
            return


def current_compile() -> object:
    """Tells one compilation of a frame from another."""
    return CompileContext.try_get()
