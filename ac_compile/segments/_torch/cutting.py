"""Cuts a Dynamo graph at the edges of its blocks, so that equal ones can share a graph.

Dynamo has traced and guarded every block, so two sections with the same nodes and the same kinds of input are
the same function. A graph with anything that could not cross a cut unchanged is left whole.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._dynamo.output_graph import GraphCompileReason
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from ...joint import aot, ops, symbols
from ...joint.names import dotted
from ...tiling.sizes import is_dense, stride_order
from .dynamo import id_in
from .kept import example_of

_SAYS_NOTHING_TO_LATER_NODES = (operator.setitem, torch._C._log_api_usage_once, torch._assert, torch._check)
_AFTER_SETTING_DATA = "_lower_version_count_by"
_STEERING = ("custom", "memory_budget", "tensor_dict", aot.SAFETY)
"""Keys of `meta` that change how a node is compiled."""
_BETWEEN: tuple[object, str] = (None, "")


@dataclass(eq=False)
class Section:
    nodes: list[fx.Node]
    autocasts: list[fx.Node]
    """Those that are open as it begins."""
    sizes: list[fx.Node]
    """The graph's symbolic sizes. Every section gets them all."""
    block: str = ""
    """The path of its module, unless it lies between blocks."""

    @cached_property
    def inputs(self) -> list[fx.Node]:
        own = {*self.nodes, *self.autocasts}
        read = (source for node in self.nodes for source in node.all_input_nodes if source not in own)
        return list(dict.fromkeys([*self.sizes, *read]))

    @cached_property
    def outputs(self) -> list[fx.Node]:
        own = set(self.nodes)
        return [n for n in self.nodes if n.target is not _enter_autocast and not own.issuperset(n.users)]

    @property
    def makes_its_outputs(self) -> bool:
        """They are tensors, and none is a view of an input."""
        given = _storages(self.inputs)
        made = map(example_of, self.outputs)
        return all(isinstance(value, torch.Tensor) and value.untyped_storage() not in given for value in made)

    @cached_property
    def form(self) -> Hashable:
        """Equal for sections that compute the same. One with a region or a constant equals no other."""
        nodes = [*self.inputs, *self.autocasts, *self.nodes]
        places = {node: place for place, node in enumerate(nodes)}
        storages = [getattr(example_of(node), "untyped_storage", object)() for node in self.inputs]
        given = (
            (_kind(example_of(node)), storages.index(storage), _steering(node))
            for node, storage in zip(self.inputs, storages, strict=True)
        )
        steps = (_step(node, places) for node in nodes[len(self.inputs) :])
        return (*given, *steps, *(places[node] for node in self.outputs))

    def grad_mode_after(self, before: bool) -> Any:
        modes = [node.args[0] for node in self.nodes if node.target is torch._C._set_grad_enabled]
        return [before, *modes][-1]

    def as_graph(self, whole: fx.GraphModule, ends_frame: bool) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for place, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"given_{place}")
            copies[node].meta = {key: value for key, value in node.meta.items() if key != "grapharg"}
            copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)
        for node in (*self.autocasts, *self.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        for node in reversed(_open_after(self.autocasts, self.nodes)):
            graph.call_function(_exit_autocast, (copies[node],))
        graph.output(tuple(copies[node] for node in self.outputs))
        module: Any = fx.GraphModule(whole, graph)
        module.meta, module._param_name_to_source = dict(whole.meta), whole._param_name_to_source
        module.compile_subgraph_reason = GraphCompileReason("a section ends", [], graph_break=not ends_frame)
        return module

    def examples(self, given: dict[fx.Node, Any]) -> list[Any]:
        """What Dynamo gave, and for what earlier sections compute, fake tensors of the backend's own mode."""
        return [given[node] if node in given else _like(example_of(node)) for node in self.inputs]


def divided(module: fx.GraphModule, blocks: Collection[int]) -> list[Section]:
    """At the edges of the modules with these ids, whether or not it could be cut there."""
    placeholders = module.graph.find_nodes(op="placeholder")
    sizes = [node for node in placeholders if isinstance(example_of(node), torch.SymInt)]
    sections, block = [Section([], [], sizes)], _BETWEEN
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            if (owner := _block_of(_enclosed(node), blocks)) != block and (last := sections[-1]).nodes:
                sections.append(Section([], _open_after(last.autocasts, last.nodes), sizes))
            sections[-1].nodes.append(node)
            sections[-1].block, block = owner[1], owner
    return sections


def sections_of(module: fx.GraphModule, blocks: Collection[int]) -> list[Section]:
    """Empty if the graph has fewer than two of those blocks, or cannot be cut at them."""
    if dict(module.named_children()).keys() - {node.target for node in module.graph.nodes}:
        return []  # They are saved-tensor hooks.
    if module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return []  # It runs back through all that came before it.
    sections, placeholders = divided(module, blocks), module.graph.find_nodes(op="placeholder")
    if sum(bool(section.block) for section in sections) < 2:
        return []
    crossing = (node for section in sections for node in section.inputs)
    if all(map(_can_cross, crossing)) and all(map(_leaves_no_state, sections)):
        _mark_private(sections, [*placeholders, *module.graph.output_node().all_input_nodes])
        return [section for section in sections if section.outputs or _does_anything(section)]
    return []


def cut_after(module: fx.GraphModule, outputs: Collection[fx.Node]) -> list[Section]:
    """After each of these nodes where it can be: not before a gradient that it takes, nor inside a mode."""
    (whole,) = divided(module, ())
    places = {node: place for place, node in enumerate(whole.nodes)}
    fixed = (node for node in whole.nodes if node.target is torch.autograd.grad or _switches_a_mode(node))
    earliest = max(map(places.__getitem__, fixed), default=0)
    sections = [Section([], [], whole.sizes)]
    is_due = False
    for node in whole.nodes:
        if is_due and node.target is not operator.getitem and _can_cut_before(whole.nodes[places[node] :]):
            last, is_due = sections[-1], False
            sections.append(Section([], _open_after(last.autocasts, last.nodes), whole.sizes))
        sections[-1].nodes.append(node)
        is_due |= node in outputs and places[node] >= earliest
    return sections


def forget_earlier_writes(module: fx.GraphModule, section: Section) -> None:
    """To a section's own graph, an input that was computed in place is as new."""
    for placeholder, node in zip(module.graph.find_nodes(op="placeholder"), section.inputs, strict=True):
        if node.op != "placeholder" and getattr(example_of(node), "_version", 0):
            placeholder.meta["example_value"] = _like(example_of(node))


def _can_cut_before(rest: list[fx.Node]) -> bool:
    crossing = [node for node in Section(rest, [], []).inputs if node.target is not _enter_autocast]
    made = [node for node in crossing if node.op != "placeholder"]
    if not all(_is_ordinary(example_of(node)) for node in made):
        return False
    # The next section would not know that a write to one of these reaches another.
    written = [node for node in crossing if getattr(example_of(node), "_version", 0)]
    return len(_storages(written)) == len(written)


def laid_out(value: Any, node: fx.Node) -> Any:
    """As it was traced. Dynamo would guard on that, and a compiler need not keep to it."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or (order := _dense_order(node)) is None:
        return value
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def seal_frozen_weights(module: fx.GraphModule) -> None:
    """Eager saves only what is cast, merged or looked up from one. To make that again, a plan would copy it.

    Not in a graph that writes to its own inputs, as int8 layers do, and so can repeat little.
    """
    given = {node: example_of(node) for node in module.graph.find_nodes(op="placeholder")}
    sets_data = any(_target(node) == _AFTER_SETTING_DATA for node in module.graph.nodes)
    if sets_data or any(getattr(value, "_version", 0) for value in given.values()):
        return
    for node, value in given.items():
        if isinstance(value, torch.nn.Parameter) and type(value) is FakeTensor and not value.requires_grad:
            aot.mark_input(node, aot.Safety.SEALED)


def _mark_private(sections: Sequence[Section], outside: Sequence[fx.Node]) -> None:
    """A plan copies an input with no gradient in case the caller changes it, but here we are the caller."""
    exposed = _storages(outside)
    for node in (node for section in sections for node in section.outputs):
        is_plain = isinstance(value := example_of(node), torch.Tensor) and not value.requires_grad
        if is_plain and value.untyped_storage() not in exposed:
            aot.mark_input(node, aot.Safety.PRIVATE)


def _storages(nodes: Sequence[fx.Node]) -> set[torch.UntypedStorage]:
    tensors = (x for x in map(example_of, nodes) if isinstance(x, torch.Tensor))
    return {x.untyped_storage() for x in tensors if x.layout is torch.strided}


def _dense_order(node: fx.Node) -> list[int] | None:
    """From the outermost dimension inwards. None for a view with gaps or repeats."""
    if "ac_compile_order" not in node.meta:
        order = stride_order(example := example_of(node))
        node.meta["ac_compile_order"] = order if is_dense(example, order) else None
    return node.meta["ac_compile_order"]


def _block_of(node: fx.Node, blocks: Collection[int]) -> tuple[object, str]:
    """Which call of a block it is in, and that block's path."""
    for call, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        if id_in(call) in blocks:
            return call, dotted(path) or kind.__name__
    return _BETWEEN


def _enclosed(node: fx.Node) -> fx.Node:
    """The two ends of a `no_grad` name no module, so they go with the nearest node between them."""
    if node.target is not torch._C._set_grad_enabled:
        return node
    is_end = node.args[0]
    while node.target is torch._C._set_grad_enabled:
        node = node.prev if is_end else node.next
    return node


def _open_after(before: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> list[fx.Node]:
    closed = {node.args[0] for node in nodes if node.target is _exit_autocast}
    return [node for node in (*before, *nodes) if node.target is _enter_autocast and node not in closed]


def _does_anything(section: Section) -> bool:
    return any(node.target not in (_enter_autocast, _exit_autocast) for node in section.nodes)


def _can_cross(node: fx.Node) -> bool:
    # A write to what was computed may be seen through an alias, which a section would not know of.
    is_written = node.op != "placeholder" and getattr(example_of(node), "_version", 0)
    return _is_ordinary(example_of(node)) and not is_written


def _is_ordinary(value: Any) -> bool:
    if isinstance(value, torch.SymInt):
        return not symbols.is_data_dependent(value)
    if type(value) is not FakeTensor or value.layout != torch.strided or value.is_conj() or value.is_neg():
        return False
    return not any(map(symbols.is_data_dependent, value.shape))


def _leaves_no_state(section: Section) -> bool:
    return not any(map(_switches_a_mode, section.nodes)) and section.grad_mode_after(True)


def _switches_a_mode(node: fx.Node) -> bool:
    """A node that gives nothing is there to switch something, as a choice of attention kernels is."""
    known = (*_SAYS_NOTHING_TO_LATER_NODES, _AFTER_SETTING_DATA, _exit_autocast, torch._C._set_grad_enabled)
    gives_nothing = node.op == "call_function" and not node.users and example_of(node) is None
    return gives_nothing and _target(node) not in known


def _target(node: fx.Node) -> Hashable:
    """Dynamo defines a new function for each `x.data = y`, as in bitsandbytes' int8 layers."""
    return _AFTER_SETTING_DATA if ops.name_of(node.target).startswith(_AFTER_SETTING_DATA) else node.target


def _step(node: fx.Node, places: dict[fx.Node, int]) -> Hashable:
    """A custom Function's two bodies count by what they do, and any other attribute by its name."""
    target = _target(node)
    if node.op == "placeholder":
        target = None
    elif node.op == "get_attr" and {ops.name_of(user.target) for user in node.users} == {
        "autograd_function_apply"
    }:
        body = getattr(node.graph.owning_module, str(node.target))
        if isinstance(body, fx.GraphModule) and not body.graph.find_nodes(op="get_attr", sort=False):
            inner = {each: place for place, each in enumerate(body.graph.nodes)}
            target = tuple(_step(each, inner) for each in inner)
    return node.op, target, repr(fx.map_arg((node.args, node.kwargs), lambda x: {places[x]})), _steering(node)


def _kind(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return symbols.expression(value)
    numbers = map(symbols.expression, (*value.shape, *value.stride(), value.storage_offset()))
    return *numbers, value.dtype, value.device, value.requires_grad, isinstance(value, torch.nn.Parameter)


def _steering(node: fx.Node) -> str:
    return repr([node.meta.get(key) for key in _STEERING])


def _like(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return made.requires_grad_(value.requires_grad)
