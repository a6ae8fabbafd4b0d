"""Holds Inductor to the order and the buffers of the graphs that it is given."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor import config, ir
from torch._inductor import graph as graph_lowering
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import _maybe_layout_constraints
from torch._inductor.pattern_matcher import GraphPatternEntry, LoweringPatternEntry
from torch._inductor.scheduler import Scheduler

from ..stages import NEGLIGIBLE, Kernel, stage_starts
from .calling import KeyedPartitioner, wrapped

_BUFFER, _COPYING = "ac_compile_buffer", "ac_compile_copying"


def mark_buffer(node: fx.Node, always: bool) -> None:
    """The plan computes this value here, and not where it is read. `always`: even by the next kernel."""
    node.meta[_BUFFER] = always


def mark_copying(concatenation: fx.Node) -> None:
    """The parts that exist by then keep memory of their own, and are copied into the result."""
    concatenation.meta[_COPYING] = True


def marks_of(graph: fx.Graph) -> bytes:
    return bytes(node.meta.get(_BUFFER, -1) + 1 + 4 * (_COPYING in node.meta) for node in graph.nodes)


@contextmanager
def holding_order(
    key: str, is_library_call: Callable[[fx.Node], bool], channels_last: bool, saved: Collection[str]
) -> Iterator[None]:
    """Left alone, Inductor defers elementwise work, fuses it with distant twins, and reorders.

    `saved` names the inputs that are freed after their last use.
    """
    outliving: dict[fx.Graph, set[fx.Node]] = {}
    stages: dict[Any, list[int]] = {}

    def run_node(original: Callable[..., Any], lowering: Any, node: fx.Node) -> Any:
        if node.graph not in outliving:
            outliving[node.graph] = _outliving_their_stage(node.graph, is_library_call)
        for part in node.all_input_nodes if _COPYING in node.meta else ():
            _settle_layout(lowering.env[part])
        result = original(lowering, node)
        # A max pool stores its input, which would be held for as long as either of its results is put off.
        has_many = _BUFFER in node.meta and isinstance(result, (tuple, list))
        if has_many or node.meta.get(_BUFFER) or node in outliving[node.graph]:
            _store(result)
        return result

    def fuse_nodes(original: Callable[..., Any], scheduler: Any, nodes: list[Any]) -> Any:
        breaks = [0] * (1 + max((node.max_order for node in nodes), default=0))
        in_order = sorted(nodes, key=operator.attrgetter("min_order"))
        for node, is_first in zip(in_order, stage_starts(_kernels_of(in_order, saved)), strict=True):
            breaks[node.min_order] = is_first
        stages[scheduler] = list(accumulate(breaks))
        return original(scheduler, nodes)

    def can_fuse(
        original: Callable[..., Any], scheduler: Any, a: Any, b: Any, *args: Any, **kwargs: Any
    ) -> bool:
        early, late = sorted((a, b), key=operator.attrgetter("min_order"))
        stage = stages.get(scheduler)
        is_near = stage is None or stage[early.min_order] == stage[late.min_order]
        if not is_near and not _can_run_early(scheduler, early, late):
            return False
        return bool(original(scheduler, a, b, *args, **kwargs))

    def apply_pattern(
        original: Callable[..., Any], entry: Any, match: Any, graph: fx.Graph, node: fx.Node
    ) -> None:
        if not _delays_library_call(match.nodes, node, is_library_call):
            original(entry, match, graph, node)

    with (
        # A pattern would move a matmul down to a far `add`. Its checks cannot be added to from outside.
        wrapped(GraphPatternEntry, "apply", apply_pattern),
        wrapped(LoweringPatternEntry, "apply", apply_pattern),
        config.patch(custom_partitioner_fn=KeyedPartitioner(key), reorder_for_peak_memory=False),
        # Inductor would decide for each pass by the convolutions in it, and copy between the layouts.
        config.patch(layout_optimization=channels_last, force_layout_optimization=channels_last),
        _sharing_convolution_inputs() if channels_last else nullcontext(),
        # An elementwise value would be computed by its last reader, which holds its inputs until then.
        wrapped(GraphLowering, "run_node", run_node),
        # A repeat would fuse with a twin far earlier. `V.choices.can_fuse` is the hook for this, but fusions
        # of foreach, mix-order and nested reductions never ask it.
        wrapped(Scheduler, "fuse_nodes", fuse_nodes),
        wrapped(Scheduler, "can_fuse", can_fuse),
        # C++ loops that share one call hold all their buffers until the last of them ends.
        wrapped(CppScheduling, "ready_to_flush", lambda _, scheduling: True),
    ):
        yield


def storing_only_as_planned() -> AbstractContextManager[None]:
    """Inductor stores a value that has many inputs, however small. In a norm's backward, those are float32.

    On a GPU that put a ResNet in bfloat16 29% above its plan, and a tiled layer with LoRA 25% further.
    """
    return config.patch(
        realize_reads_threshold=32, realize_acc_reads_threshold=32, realize_opcount_threshold=100
    )


@contextmanager
def _sharing_convolution_inputs() -> Iterator[None]:
    """Inductor lays out what a convolution's backward reads as it was traced, and then copies it."""
    backward = torch.ops.aten.convolution_backward.default
    needing_layouts = graph_lowering.needs_realized_inputs - {backward}
    with ExitStack() as stack:
        stack.enter_context(patch.object(graph_lowering, "needs_realized_inputs", needing_layouts))
        usual = _maybe_layout_constraints[backward]
        stack.callback(_maybe_layout_constraints.update, {backward: usual})
        _maybe_layout_constraints[backward] = partial(_channels_last, usual)
        yield


def _channels_last(usual: Any, node: fx.Node, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    if node.args[0].meta["val"].dim() != 4:
        return usual(node, *args, **kwargs)
    return (*map(ir.ExternKernel.require_channels_last, args[:3]), *args[3:]), kwargs


def _store(result: Any) -> None:
    for each in ir.pytree.tree_leaves(result):
        if isinstance(each, ir.TensorBox):
            each.realize()


def _settle_layout(value: Any) -> None:
    """Inductor moves a buffer into a concatenation's memory only while its layout is still open."""
    while isinstance(value, ir.MutableBox):
        value = value.data
    if isinstance(value, ir.Buffer):
        value.decide_layout()


def _delays_library_call(
    matched: list[fx.Node], last: fx.Node, is_library_call: Callable[[fx.Node], bool]
) -> bool:
    """A rewrite lands on its last node: `mm` and a far `add`, as one `addmm`, would hold mm's inputs."""
    waiting = {node for node in matched if is_library_call(node)} - {last}
    while waiting and (last := last.prev).op != "root":
        if last not in waiting and is_library_call(last):
            return True
        waiting.discard(last)
    return False


def _outliving_their_stage(graph: fx.Graph, is_library_call: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The planned buffers that are still read after the next library call."""
    nodes = list(graph.nodes)
    stage = dict(zip(nodes, accumulate(map(is_library_call, nodes), initial=0), strict=False))
    last_read: dict[fx.Node, int] = {}
    for node in reversed(nodes):
        reads = (stage[user] if _BUFFER in user.meta else last_read[user] for user in node.users)
        last_read[node] = max(stage[node], max(reads, default=0))
    return {node for node in nodes if _BUFFER in node.meta and last_read[node] > stage[node]}


def _kernels_of(nodes: list[Any], saved: Collection[str]) -> list[Kernel]:
    graph = ir.V.graph
    made = {buffer.get_name(): buffer.node for node in nodes for buffer in node.get_outputs()}
    given = {name: value for name, value in graph.graph_inputs_original.items() if name in saved}
    sizes = _owned_bytes(given | made)
    last_readers = {read.name: node for node in nodes for read in node.read_writes.reads}
    returned = set(graph.get_output_names())
    kernels, recent_readers, allocated = [], defaultdict[str, set[str]](set), set[str]()
    for node in nodes:
        new = {_allocation_of(buffer.node).get_name() for buffer in node.get_outputs()} - allocated
        allocated |= new
        names = {read.name for read in node.read_writes.reads}
        freed = [name for name in names - returned if last_readers[name] is node]
        # In one kernel, Inductor writes over a buffer only if this op depends on all its other readers.
        shared = [name for name in freed if not recent_readers[name] <= set(node.ancestors)]
        is_library_call = node.is_extern() or node.is_template()
        totals = (sum(sizes[name] for name in each) for each in (new, freed, shared))
        kernels.append(Kernel(is_library_call, *totals))
        for name in names:
            recent_readers[name].add(node.get_name())
        if is_library_call:
            recent_readers.clear()
    return kernels


def _owned_bytes(buffers: dict[str, Any]) -> Counter[str]:
    """A write in place takes over its target's bytes. A loop's totals are the caller's, and have none."""
    sizes: Counter[str] = Counter()
    for name, buffer in buffers.items():
        is_borrowed = any(target not in sizes for target in buffer.get_mutation_names())
        if not (is_borrowed or buffer.get_inputs_that_alias_output()):
            sizes[name] = _size_hint(buffer)
    return sizes


def _can_run_early(scheduler: Any, early: Any, late: Any) -> bool:
    """Whether `late` can join `early` without dragging others along or holding more memory."""
    for dependency in late.unmet_dependencies:
        maker = scheduler.name_to_fused_node[scheduler.name_to_buf[dependency.name].defining_op_name()]
        if maker.min_order > early.min_order and maker is not late:
            return False
    both = early.get_operation_names() | late.get_operation_names()

    def is_inside(buffer: Any, names: Any) -> bool:
        return all(use.node.get_name() in names for use in buffer.users)

    names = {dependency.name for dependency in late.read_writes.reads}
    read = [scheduler.name_to_buf[name] for name in names if name in scheduler.name_to_buf]
    vanishing = [
        b for b in read if b.defining_op_name() in early.get_operation_names() and is_inside(b, both)
    ]
    results = [b for b in late.get_outputs() if not is_inside(b, late.get_operation_names())]
    allowance = NEGLIGIBLE * max((_size_hint(buffer.node) for buffer in read), default=0)
    return sum(_size_hint(b.node) for b in results) <= sum(_size_hint(b.node) for b in vanishing) + allowance


def _allocation_of(buffer: Any) -> Any:
    """Writing the first part of a concatenation allocates the whole."""
    layout = buffer.get_output_spec()
    return layout.view.unwrap_view() if isinstance(layout, ir.NonOwningLayout) else buffer


def _size_hint(buffer: Any) -> int:
    if not isinstance(buffer.get_output_spec(), ir.Layout):
        return 0
    buffer, sizevars = _allocation_of(buffer), ir.V.graph.sizevars
    return int(sizevars.optimization_hint(buffer.get_numel(), fallback=2**20)) * buffer.get_dtype().itemsize
