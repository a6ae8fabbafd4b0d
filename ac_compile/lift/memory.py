"""The bytes that tensors, subgraphs and the hand-over of gradients take."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..cost.calls import Call, Layout
from ..cost.devices import Profile
from ..cost.scratch import probe
from ..inductor.fusion import is_fusible
from ..joint import Sizes, base_of, ops
from ..planner import Part

# Score matrices that flex_attention's reference code holds while `score_mod` runs, and copies of a head's
# query, key or value: repeated for grouped heads, cast, and as gradients before they are summed.
FLEX_SCORES, FLEX_OPERANDS = {"flex_attention": 3, "flex_attention_backward": 5}, 6
LOOPS = ("map_impl", "scan", "associative_scan", "while_loop", "while_loop_stack_output")
# Given a view, these copy all the memory behind it.
COPY_THE_BASE = ("copy", "select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter")


@dataclass(frozen=True)
class Ruler:
    """Measures in the bytes of one device. Tensors elsewhere count for nothing."""

    sizes: Sizes
    device: torch.device
    profile: Profile
    fused: bool
    channels_last: bool
    """Inductor will run convolutions in that layout."""
    probes: bool
    known: dict[fx.Node, Any]
    """Layouts that were seen on real tensors."""

    def tensor(self, tensor: object) -> int:
        if not isinstance(tensor, torch.Tensor) or Layout.of(tensor, self.sizes).device != self.device:
            return 0
        return self.profile.allocated(self.sizes.remembered(_most_bytes, tensor))

    def node(self, node: fx.Node) -> int:
        traced = sum(map(self.tensor, ops.tensors_of(node)))
        seen = [
            layout for layout in ops.leaves(self.known.get(node)) if layout and layout.device == self.device
        ]
        size = max(traced, sum(self.profile.allocated(layout.storage) for layout in seen))
        if not self.fused and ops.is_builtin(node.target) and ops.name_of(node.target) in COPY_THE_BASE:
            return max(size, *map(self.tensor, ops.tensors_of(base_of(node.args[0]))))
        return size

    def part(self, node: fx.Node) -> Part | None:
        """The part of a data-dependent split that its memory grows with."""
        parts = {self.sizes.part_of(tensor.shape) for tensor in ops.tensors_of(node)}
        return parts.pop() if len(parts) == 1 and ops.name_of(node.target) not in COPY_THE_BASE else None

    def copy(self, node: fx.Node, whole: bool = False) -> int:
        """A snapshot of an input, which keeps its strides, or of its whole storage."""
        tensor = node.meta["val"]
        size = Layout.of(tensor, self.sizes).span * tensor.dtype.itemsize
        size = self.sizes.most(tensor.untyped_storage().nbytes()) if whole else size
        return self.profile.allocated(size) * (tensor.device == self.device)

    def is_laid_out_anew(self, source: fx.Node, reader: fx.Node) -> bool:
        """Inductor gives a convolution a channels-last copy of a graph input, and saves that copy."""
        if not self.channels_last or "convolution" not in ops.name_of(reader.target):
            return False
        layouts = [Layout.of(tensor, self.sizes) for tensor in ops.tensors_of(source)]
        return any(_strides(layout) != _strides(_channels_last(layout)) for layout in layouts)

    def scratch(self, node: fx.Node, call: Call) -> int:
        if ops.is_higher_order(node.target):
            return self._subgraph_scratch(node, call)
        if not self.probes or (self.fused and is_fusible(node.target)):
            return 0
        if self.channels_last and "convolution" in call.name:
            call = call.map(_channels_last)
        return probe(call, self.device).scratch

    def handover(self, gradients: dict[fx.Node, fx.Node], taken: Iterable[fx.Node]) -> int:
        """Autograd copies a gradient that shares its memory, or is laid out unlike its tensor."""
        sharers = Counter([*map(base_of, gradients.values()), *taken])
        shared = alone = 0
        for tensor, gradient in gradients.items():
            wanted, found = (node.meta.get("val") for node in (tensor, gradient))
            if not isinstance(wanted, torch.Tensor) or not isinstance(found, torch.Tensor):
                continue
            base = base_of(gradient)
            if sharers[base] > 1 or base.op == "placeholder" or self.node(base) < self.copy(tensor):
                shared += self.copy(tensor)
            elif _strides(Layout.of(wanted, self.sizes)) != _strides(Layout.of(found, self.sizes)):
                alone = max(alone, self.copy(tensor))  # The original is freed before the next copy.
        return shared + alone

    def _subgraph_scratch(self, node: fx.Node, call: Call) -> int:
        if call.name in FLEX_SCORES and not self.fused:
            return _flex_scratch(node, call)

        def scratch(inner: fx.Node) -> int:
            return self.scratch(inner, Call.of(inner, self.sizes))

        # A loop holds each turn's results beside its own. Otherwise they are the same tensors.
        is_loop = call.name in LOOPS
        peaks = (most_alive(body.graph, self.node, scratch, is_loop) for body in ops.subgraphs(node))
        return max(peaks, default=0) + is_loop * self.node(node)


def most_alive(
    graph: fx.Graph, size: Callable[[fx.Node], int], scratch: Callable[[fx.Node], int], with_results: bool
) -> int:
    """The peak of a subgraph that runs in its order, without its inputs."""
    returned = set(map(base_of, graph.output_node().all_input_nodes))
    live = {node: size(node) * with_results for node in returned if node.op == "call_function"}
    peak = 0
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not ops.is_view(node):
            sources = (base_of(source) for source in (node, *node.all_input_nodes))
            live |= {s: size(s) for s in sources if s.op == "call_function" and s not in returned}
            peak = max(peak, sum(live.values()) + scratch(node))
            live.pop(node, None)
    return peak


def _flex_scratch(node: fx.Node, call: Call) -> int:
    """Without a compiler, it works on all the scores at once, and so does each op of its `score_mod`."""
    query, key, value = call.inputs[:3]
    width = max(query.dtype.itemsize, 4)

    def per_score(inner: fx.Node) -> int:
        # Positions are traced as int32, and run as int64.
        kinds = (tensor.dtype for tensor in ops.tensors_of(inner))
        return sum(width if kind.is_floating_point else 1 if kind == torch.bool else 8 for kind in kinds)

    bodies = (most_alive(body.graph, per_score, lambda _: 0, True) for body in ops.subgraphs(node))
    scores = FLEX_SCORES[call.name] * width + max(2 * width, *bodies) + 1  # The last is the mask.
    heads, rows, columns = math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]
    operand = max(rows, columns) * max(query.shape[-1], value.shape[-1]) * width
    return heads * (rows * columns * scores + FLEX_OPERANDS * operand)


def _most_bytes(tensor: torch.Tensor, sizes: Sizes) -> int:
    elements = max(sizes.most_elements(tensor.shape), Layout.of(tensor, sizes).span)
    if tensor.layout == torch.strided:
        elements += sizes(tensor.storage_offset())
    return elements * tensor.dtype.itemsize


def _strides(layout: Layout) -> list[int]:
    return [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1]


def _channels_last(value: Any) -> Any:
    if not isinstance(value, Layout) or len(value.shape) != 4:
        return value
    return replace(value, strides=Layout.dense(value.shape, (1, 3, 2, 0), value.dtype, value.device).strides)
