"""Calling Inductor, and holding it to the order of the graphs that it is given."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch._functorch import config as functorch_config
from torch._inductor import config, ir
from torch._inductor import graph as graph_lowering
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import fallbacks, lowerings
from torch._inductor.pattern_matcher import GraphPatternEntry, LoweringPatternEntry
from torch._inductor.scheduler import Scheduler

from .aot import PartitionerBase, cond_in_regions

_BUFFER, _COPYING = "ac_compile_buffer", "ac_compile_copying"
# A kernel may run early, inside another, if its results are this small a part of what it reads.
NEGLIGIBLE = 1 / 16


def has_lowering(target: Any) -> bool:
    return target in lowerings and target not in fallbacks


def prefers_channels_last(module: fx.GraphModule) -> bool:
    return bool(GraphLowering.decide_layout_opt(module, is_inference=False))


def mark_buffer(node: fx.Node, always: bool) -> None:
    """The plan computes this value here, and not where it is read. `always`: even by the next kernel."""
    node.meta[_BUFFER] = always


def mark_copying(concatenation: fx.Node) -> None:
    """The parts that exist by then keep memory of their own, and are copied into the result."""
    concatenation.meta[_COPYING] = True


def marks_of(graph: fx.Graph) -> bytes:
    return bytes(node.meta.get(_BUFFER, -1) + 1 + 4 * (_COPYING in node.meta) for node in graph.nodes)


def keep_strides(node: fx.Node) -> None:
    node.meta["inductor_realize_to_strides"] = True


def config_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """torch.compile's `mode` and `options` as Inductor's settings. Raises RuntimeError on bad ones."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def option_names() -> list[str]:
    return list(config.get_config_copy())


def uses_cuda_graphs(settings: dict[str, Any]) -> bool:
    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def eager_draws() -> AbstractContextManager[None]:
    """Makes Inductor use torch's generator, and so draw what eager does."""
    return config.patch(fallback_random=True)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def compile_with(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    partitioner: PartitionerBase,
    compile_graph: Callable[..., Any],
    settings: dict[str, Any],
) -> Callable[..., Any]:
    """Compiles both passes now. `compile_graph` stands in for `compile_inner`."""
    settings = settings | {"custom_partitioner_fn": partitioner}
    if uses_cuda_graphs(settings):
        settings["graph_partition"] = False  # The peak is read from one generated function.
    with functorch_config.patch(force_non_lazy_backward_lowering=True), cond_in_regions():
        return compile_fx(module, inputs, inner_compile=compile_graph, config_patches=settings)


compile_inner = compile_fx_inner


class CacheKey(PartitionerBase):
    """Stands where the partitioner did, as that is the one setting whose own key Inductor asks for."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise AssertionError("the graph has been partitioned already")

    def uuid(self) -> str:
        return self.key


@contextmanager
def wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes a method through `wrapper(original, self, ...)` for a while. Dynamo's lock is held."""
    original = vars(owner)[name]
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def holding_order(
    key: str, is_library_call: Callable[[fx.Node], bool], channels_last: bool
) -> Iterator[None]:
    """Left alone, Inductor defers elementwise work, fuses it with distant twins, and reorders."""
    outliving: dict[fx.Graph, set[fx.Node]] = {}
    stages: dict[Any, list[int]] = {}

    def run_node(original: Callable[..., Any], lowering: Any, node: fx.Node) -> Any:
        if node.graph not in outliving:
            outliving[node.graph] = _outliving_their_stage(node.graph, is_library_call)
        for part in node.all_input_nodes if _COPYING in node.meta else ():
            _settle_layout(lowering.env[part])
        result = original(lowering, node)
        if (node.meta.get(_BUFFER) or node in outliving[node.graph]) and isinstance(result, ir.TensorBox):
            result.realize()
        return result

    def fuse_nodes(original: Callable[..., Any], scheduler: Any, nodes: list[Any]) -> Any:
        breaks = [0] * (1 + max((node.max_order for node in nodes), default=0))
        for node in nodes:
            breaks[node.min_order] = int(node.is_extern() or node.is_template())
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
        wrapped(GraphPatternEntry, "apply", apply_pattern),
        wrapped(LoweringPatternEntry, "apply", apply_pattern),
        config.patch(custom_partitioner_fn=CacheKey(key), reorder_for_peak_memory=False),
        # Inductor would decide for each pass by the convolutions in it, and copy between the layouts.
        config.patch(layout_optimization=channels_last, force_layout_optimization=channels_last),
        _sharing_convolution_inputs() if channels_last else nullcontext(),
        wrapped(GraphLowering, "run_node", run_node),
        wrapped(Scheduler, "fuse_nodes", fuse_nodes),
        wrapped(Scheduler, "can_fuse", can_fuse),
        # C++ loops that share one call hold all their buffers until the last of them ends.
        wrapped(CppScheduling, "ready_to_flush", lambda _, scheduling: True),
    ):
        yield


@contextmanager
def _sharing_convolution_inputs() -> Iterator[None]:
    """Inductor lays a value that a convolution's backward shares out as traced, then copies it for each."""
    usual = graph_lowering.needs_realized_inputs
    graph_lowering.needs_realized_inputs = usual - {torch.ops.aten.convolution_backward.default}
    try:
        yield
    finally:
        graph_lowering.needs_realized_inputs = usual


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


def _size_hint(buffer: Any) -> int:
    if not isinstance(buffer.get_output_spec(), ir.Layout):
        return 0
    if isinstance(buffer.get_output_spec(), ir.NonOwningLayout):  # Writing a part allocates the whole.
        buffer = buffer.get_output_spec().view.unwrap_view()
    sizevars = ir.V.graph.sizevars
    return int(sizevars.optimization_hint(buffer.get_numel(), fallback=2**20)) * buffer.get_dtype().itemsize
