"""Assembles the Problem: an op for each node that allocates, and a buffer for each of its results."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import fx

from ..cost.calls import Call
from ..cost.devices import Profile, main_device, profile_of
from ..cost.times import compute_seconds, fused_loop_length, inner_seconds
from ..inductor import calling
from ..inductor.fusion import is_elementwise, is_fusible, workspaces_on_gpu
from ..joint import Sizes, aot, fakes, ops
from ..joint.kinds import Nature, draw_device
from ..joint.tags import Tags, Wish
from ..joint.turns import adds_to_total
from ..planner import Buffer, Kind, Op, Problem
from .buffers import Buffers, Reads
from .derived import broadcast_nodes, drawn_masks, folded_nodes, free_nodes
from .facts import Facts
from .layouts import real_layouts
from .looping import with_loop
from .memory import Ruler

# Enough to decide between otherwise equal repeats.
TIE_BREAK = {Wish.PREFER_RECOMPUTE: 0.999, Wish.PREFER_SAVE: 1.001}
# The caller usually reduces the outputs to a loss, and holds that and its gradient.
LOSS_BYTES = 16


@dataclass(frozen=True)
class Target:
    """What will run the graphs."""

    fused: bool = False
    """Inductor will, and not one kernel for each op."""
    replays: bool = True
    """Draws can be repeated. A CUDA graph cannot read the generator's state."""
    is_exact: bool = False
    """A repeat gives the same bits as the first run, as when each op runs its own kernel."""
    profile: Profile | None = None
    """Plan for this device, in place of the one that the tensors are on."""
    probes: bool = True
    """Run kernels to learn their scratch space. Otherwise it counts as nothing."""


@dataclass(frozen=True)
class Lifted:
    joint: fx.GraphModule
    problem: Problem
    facts: Facts
    ruler: Ruler
    op_nodes: list[fx.Node | None]
    """None for the three markers."""
    buffer_nodes: list[fx.Node]
    derived: set[fx.Node]
    stored: set[fx.Node]
    """Results that Inductor is to write out, although it could fold them into their readers."""
    epilogues: tuple[list[fx.Node], list[fx.Node]]
    """The writes to inputs that end the forward, and the backward."""
    paging_seconds: float
    """The part of one run of each op that goes on page faults, which smaller tensors would not have."""


def lift(joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, tags: Tags) -> Lifted:
    facts = Facts(joint.graph, num_fwd_outputs, tags, target.replays, target.is_exact)
    device = main_device(tensor for node in facts.nodes for tensor in ops.tensors_of(node))
    known = real_layouts(facts.nodes, sizes, device) if target.probes and not target.fused else {}
    channels_last = target.fused and calling.prefers_channels_last(joint)
    ruler = Ruler(
        sizes, device, target.profile or profile_of(device), target.fused, channels_last, target.probes, known
    )
    return _Builder(facts, ruler).build(joint)


class _Builder:
    def __init__(self, facts: Facts, ruler: Ruler) -> None:
        self.facts, self.ruler = facts, ruler
        self.derived = free_nodes(facts)
        self.calls = {
            node: Call.of(node, ruler.sizes, ruler.known)
            for node in facts.nodes
            if node.op == "call_function" and node not in self.derived and node.target is not operator.getitem
        }
        # With channels innermost, C++ cannot hoist a channel's value out of the loop, nor vectorise it.
        is_slow_inline = ruler.channels_last and not ruler.profile.is_gpu
        self.stored = broadcast_nodes(self.calls) if is_slow_inline else set()
        if ruler.fused:
            masks = drawn_masks(self.calls)
            # In another shape, as for packing, the reader's loop could not take in the draw.
            self.stored |= {mask for mask in masks if any(map(ops.is_view, mask.users))}
            self.derived |= folded_nodes(facts, self.calls, self.stored)
            self.stored |= (masks - self.derived) | facts.choices
        self.workspaces = workspaces_on_gpu(self.calls) if ruler.fused and ruler.profile.is_gpu else {}
        self.buffers = Buffers(facts, ruler, self.derived, self.calls)
        self.ops: list[Op] = [Op()]
        self.op_nodes: list[fx.Node | None] = [None]
        self.last_ordered: tuple[int, ...] = ()
        self.boundary = 0

    def build(self, joint: fx.GraphModule) -> Lifted:
        facts, buffers = self.facts, self.buffers
        writes = [] if facts.is_frozen else list(facts.writes)
        epilogues = [n for n in writes if n not in facts.backward], [n for n in writes if n in facts.backward]
        steps = [
            n for n in self.calls if n not in self.derived and (facts.is_frozen or n not in facts.writes)
        ]

        for node in steps:
            if node not in facts.backward:
                self._add(node)
        self.boundary, incoming = len(self.ops), self._incoming()
        # These run in the forward even if only the backward reads them.
        pinned = tuple(index for index, op in enumerate(self.ops) if op.required)
        self._add_marker(Op(writes=incoming, after=pinned), facts.outputs, epilogues[0], in_backward=False)
        for node in steps:
            if node in facts.backward:
                self._add(node)
        handover = self.ruler.handover(facts.differentiated, facts.returned)
        self._add_marker(
            Op(reads=incoming, scratch=handover), facts.gradients, epilogues[1], in_backward=True
        )
        self.ops[0] = Op(writes=tuple(buffers.copies.values()), once=True, required=True)

        problem = Problem(tuple(self._with_stored_ops_dear()), tuple(buffers.all), self.boundary)
        problem = with_loop(problem, self.op_nodes)
        paging = sum(map(self._paging, steps))
        return Lifted(
            joint,
            problem,
            facts,
            self.ruler,
            self.op_nodes,
            buffers.nodes,
            self.derived,
            self.stored,
            epilogues,
            paging,
        )

    def _incoming(self) -> tuple[int, ...]:
        tangents = [node for node in self.facts.nodes if aot.is_backward_input(node)]
        incoming = [self.buffers.add_result(node, None) for node in tangents]
        if any(tensor.dim() for node in tangents for tensor in ops.tensors_of(node)):
            incoming.append(
                self.buffers.add(Buffer(2 * self.ruler.profile.allocated(LOSS_BYTES)), tangents[0])
            )
        return tuple(incoming)

    def _add(self, node: fx.Node) -> None:
        facts, call, ruler, buffers = self.facts, self.calls[node], self.ruler, self.buffers
        repeats, fusible = not facts.runs_once(node), ruler.fused and is_fusible(node.target)
        reads = buffers.reads(node.all_input_nodes, node)
        overwrites = buffers.overwritable(node, reads) if fusible else ()
        results = list(ops.results_of(node))
        writes = [buffers.add_result(result, node, bool(overwrites)) for result in results]
        # An element of a tuple that nothing reads is freed at once.
        scratch = ruler.scratch(node, call) + max(ruler.node(node) - sum(map(ruler.node, results)), 0)
        scratch += ruler.profile.allocated(self.workspaces.get(node, 0))
        if repeats and facts.nature[node] is not Nature.PURE:
            # The ruler remembers what it measures, and would keep a real one allocated.
            state = ruler.tensor(fakes.fake_like(fakes.generator_state(draw_device(node)), node.meta["val"]))
            writes.append(buffers.add(Buffer(state, Kind.REPLAY_STATE), node))
            scratch += state
        after: tuple[int, ...] = (self.boundary,) if self._stays_in_backward(node, results, reads) else ()
        if facts.is_ordered(node):
            after, self.last_ordered = after + self.last_ordered, (len(self.ops),)
        # Of all the parts of a split, only one can be as large as its ops are priced for.
        parts = max((part.of for b in (*reads.touched, *writes) if (part := buffers.all[b].part)), default=1)
        op = Op(
            reads=tuple(reads.touched),
            writes=tuple(writes),
            seconds=self._seconds(node, reads, fusible) / parts * TIE_BREAK.get(facts.wish(node), 1.0),
            scratch=scratch,
            after=after,
            overwrites=overwrites,
            once=not repeats,
            required=facts.is_ordered(node) or not repeats,
            loop=fused_loop_length(call) if fusible else 0,
            cheap=facts.region_edges.isdisjoint((node, *results)) and self._is_cheap(node, reads),
            region=facts.inner_regions.get(node, 0),
            name=node.name,
        )
        self.ops.append(op)
        self.op_nodes.append(node)

    def _add_marker(self, op: Op, returned: list[object], epilogue: list[fx.Node], in_backward: bool) -> None:
        reads = dict.fromkeys(op.reads, 0)
        for write in epilogue:
            reads |= self.buffers.reads(write.all_input_nodes, write, in_backward).touched
        reads |= self.buffers.reads(
            (n for n in returned if isinstance(n, fx.Node)), None, in_backward
        ).touched
        self.ops.append(replace(op, reads=tuple(reads), once=True, required=True))
        self.op_nodes.append(None)

    def _stays_in_backward(self, node: fx.Node, results: list[fx.Node], reads: Reads) -> bool:
        """Pure work of the backward that needs no gradient may otherwise run early."""
        facts = self.facts
        if node not in facts.backward:
            return False
        # A gradient made early would be a saved tensor, which autograd then adds into.
        if facts.is_ordered(node) or not facts.gradient_bases.isdisjoint(results):
            return True
        may_change = any(
            n not in facts.differentiated or n in facts.written_in_backward for n in reads.live_inputs
        )
        recomputes = any(facts.wish(member) is Wish.MUST_RECOMPUTE for member in reads.folded)
        return may_change or recomputes or not all(self.buffers.all[b].savable for b in reads.touched)

    def _seconds(self, node: fx.Node, reads: Reads, fusible: bool) -> float:
        profile, call = self.ruler.profile, self.calls[node]
        is_dense = bool(call.flops())
        weights = reads.other_bytes * (profile.weight_passes if is_dense else 1)
        moved = sum(reads.touched.values()) + weights + sum(r.nbytes for r in call.results)
        compute = compute_seconds(call, profile, draws=self.facts.nature[node] is Nature.DRAW)
        compute += sum(compute_seconds(self.calls[member], profile, draws=False) for member in reads.folded)
        compute += inner_seconds(node, self.ruler.sizes, profile)
        if is_dense and profile.is_gpu:  # A GPU loads the next block while it multiplies.
            return profile.launch + max(compute, moved / profile.bandwidth)
        launch = profile.launch * (0.5 if fusible else 1)
        return launch + compute + moved / profile.bandwidth + self._paging(node)

    def _paging(self, node: fx.Node) -> float:
        """A fused kernel's results mostly take over the memory of others."""
        if (self.ruler.fused and is_fusible(node.target)) or adds_to_total(node):
            return 0.0
        return sum(self.ruler.profile.paging(result.nbytes) for result in self.calls[node].results)

    def _is_cheap(self, node: fx.Node, reads: Reads) -> bool:
        if self.facts.wish(node) is Wish.MUST_RECOMPUTE:
            return True
        if self.facts.nature[node] is not Nature.PURE:
            return False
        calls = (self.calls[member] for member in (node, *reads.folded))
        return all(is_elementwise(call.target) and not ops.is_inductor_draw(call.target) for call in calls)

    def _with_stored_ops_dear(self) -> Iterator[Op]:
        """What a library call reads in the backward is written out anyway, so its repeat is not free."""
        stored = {
            buffer
            for op, node in zip(self.ops, self.op_nodes, strict=True)
            if node is not None
            and node in self.facts.backward
            and not is_elementwise(node.target)
            and not is_fusible(node.target)
            for buffer in op.reads
            if self.buffers.all[buffer].savable
        }
        return (
            replace(op, cheap=False) if op.cheap and stored.issuperset(op.writes) else op for op in self.ops
        )
