"""Assembles the Problem: an op for each node that allocates, and a buffer for each of its results."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from .._torch import aot, ops
from .._torch.symbols import Sizes
from ..compilers.calls import Call, Layout
from ..compilers.devices import Profile, profile_of
from ..compilers.fusion import is_elementwise, is_fusible
from ..planner import Buffer, Kind, Op, Problem
from .costs import bytes_read, compute_seconds, loop_length
from .derived import folded_nodes, free_nodes
from .facts import Facts
from .kinds import Nature, base_of, draw_device
from .layouts import real_layouts
from .memory import Ruler, main_device
from .tags import Tags, Wish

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
    epilogues: tuple[list[fx.Node], list[fx.Node]]
    """The writes to inputs that end the forward, and the backward."""


def lift(joint: fx.GraphModule, num_fwd_outputs: int, sizes: Sizes, target: Target, tags: Tags) -> Lifted:
    facts = Facts(joint.graph, num_fwd_outputs, tags, target.replays)
    device = main_device(joint.graph)
    known = real_layouts(facts.nodes, sizes, device) if target.probes and not target.fused else {}
    ruler = Ruler(sizes, device, target.profile or profile_of(device), target.fused, target.probes, known)
    return _Builder(facts, ruler).build(joint)


def results_of(node: fx.Node) -> Iterator[fx.Node]:
    """The node, or if it returns a tuple, the elements of it that are used."""
    if isinstance(node.meta.get("val"), (tuple, list)):
        for user in node.users:
            if user.target is operator.getitem:
                yield from results_of(user)
    else:
        yield node


@dataclass
class _Inputs:
    """What an op reads, through the views and the folded ops in between."""

    touched: dict[int, int] = field(default_factory=dict)
    """Bytes by buffer."""
    other_bytes: int = 0
    folded: list[fx.Node] = field(default_factory=list)
    live_inputs: set[fx.Node] = field(default_factory=set)
    """Graph inputs that an op of the backward reads as they are by then."""


class _Builder:
    def __init__(self, facts: Facts, ruler: Ruler) -> None:
        self.facts, self.ruler = facts, ruler
        self.derived = free_nodes(facts)
        self.calls = {
            node: Call.of(node, ruler.sizes, ruler.known)
            for node in facts.nodes
            if node.op == "call_function" and node not in self.derived and node.target is not operator.getitem
        }
        if ruler.fused:
            self.derived |= folded_nodes(facts, self.calls)
        self.returned = {base_of(node) for node in _nodes(facts.outputs)}
        self.gradient_bases = {base_of(node) for node in _nodes(facts.gradients)}
        self.ops: list[Op] = [Op()]
        self.op_nodes: list[fx.Node | None] = [None]
        self.buffers: list[Buffer] = []
        self.buffer_nodes: list[fx.Node] = []
        self.buffer_of: dict[fx.Node, int] = {}
        self.snapshots: dict[fx.Node, int] = {}
        self.read_in_part: set[int] = set()
        self.last_ordered: tuple[int, ...] = ()
        self.boundary: tuple[int, ...] = ()

    def build(self, joint: fx.GraphModule) -> Lifted:
        facts = self.facts
        epilogue = set() if facts.is_frozen else facts.writes.keys()
        steps = [node for node in self.calls if node not in self.derived]
        forward, backward = ([n for n in steps if (n in facts.backward) == side] for side in (False, True))
        epilogues = [n for n in forward if n in epilogue], [n for n in backward if n in epilogue]

        pinned = [
            index
            for node in forward
            if node not in epilogue and self._is_pinned(node, index := self._add(node))
        ]
        tangents = [node for node in facts.nodes if aot.is_backward_input(node)]
        incoming = [self._add_result(node, None) for node in tangents]
        if any(tensor.dim() for node in tangents for tensor in ops.tensors_of(node)):
            loss = Buffer(2 * self.ruler.profile.allocated(LOSS_BYTES))
            incoming.append(self._add_buffer(loss, tangents[0]))
        self._add_marker(facts.outputs, epilogues[0], Op(writes=tuple(incoming), after=tuple(pinned)))
        self.boundary = (len(self.ops) - 1,)
        for node in backward:
            if node not in epilogue:
                self._add(node)
        handover = self.ruler.handover(facts.differentiated, self.returned)
        self._add_marker(facts.gradients, epilogues[1], Op(reads=tuple(incoming), scratch=handover))
        self.ops[0] = Op(writes=tuple(self.snapshots.values()), once=True, required=True)

        for index in self.read_in_part:
            self.buffers[index] = replace(self.buffers[index], traffic=0.0)
        problem = Problem(tuple(self._with_stored_ops_dear()), tuple(self.buffers), self.boundary[0])
        return Lifted(
            joint, problem, facts, self.ruler, self.op_nodes, self.buffer_nodes, self.derived, epilogues
        )

    def _is_pinned(self, node: fx.Node, index: int) -> bool:
        """Whether a forward op must run in the forward, even if only the backward reads it."""
        return self.ops[index].once or self.facts.is_ordered(node)

    def _add(self, node: fx.Node) -> int:
        facts, call, ruler = self.facts, self.calls[node], self.ruler
        inputs = self._inputs(node.all_input_nodes, node)
        repeats = facts.can_repeat(node)
        results = list(results_of(node))
        writes = [self._add_result(result, node) for result in results]
        # An element of a tuple that nothing reads is freed at once.
        scratch = ruler.scratch(node, call) + max(ruler.node(node) - sum(map(ruler.node, results)), 0)
        draws = facts.nature[node] is not Nature.PURE
        if draws and repeats and (device := draw_device(node)) is not None:
            state = ruler.tensor(aot.generator_state(device))
            writes.append(self._add_buffer(Buffer(state, Kind.REPLAY_STATE), node))
            scratch += state
        after = self.boundary if self._stays_in_backward(node, results, inputs) else ()
        if facts.is_ordered(node):
            after, self.last_ordered = after + self.last_ordered, (len(self.ops),)
        fusible = ruler.fused and is_fusible(node.target)
        members = [node, *inputs.folded]
        op = Op(
            reads=tuple(inputs.touched),
            writes=tuple(writes),
            seconds=self._seconds(members, inputs, fusible) * TIE_BREAK.get(facts.wish(node), 1.0),
            scratch=scratch,
            after=after,
            overwrites=self._overwritable(node, inputs) if fusible else (),
            once=not repeats,
            required=facts.is_ordered(node) or not repeats,
            loop=loop_length(call) if fusible else 0,
            cheap=facts.wish(node) is Wish.MUST_RECOMPUTE or self._is_cheap(members, results),
            name=node.name,
        )
        self.ops.append(op)
        self.op_nodes.append(node)
        return len(self.ops) - 1

    def _add_marker(self, returned: list[object], epilogue: list[fx.Node], op: Op) -> None:
        reads = dict.fromkeys(op.reads)
        for write in epilogue:
            reads |= self._inputs(write.all_input_nodes, write).touched
        reads |= self._inputs(_nodes(returned), None).touched
        self.ops.append(replace(op, reads=tuple(reads), once=True, required=True))
        self.op_nodes.append(None)

    def _add_buffer(self, buffer: Buffer, node: fx.Node) -> int:
        self.buffers.append(buffer)
        self.buffer_nodes.append(node)
        return len(self.buffers) - 1

    def _add_result(self, result: fx.Node, maker: fx.Node | None) -> int:
        facts, size = self.facts, self.ruler.node(result)
        savable = maker is None or not facts.can_repeat(maker) or result in facts.region_inputs
        if not savable and maker is not None:
            # The caller may change an output that eager would not have saved.
            exposed = result in self.returned and result not in facts.eagerly_saved
            wished = facts.wish(maker) is Wish.MUST_RECOMPUTE and facts.wish(result) is not Wish.MUST_SAVE
            savable = not exposed and not wished
        kind = Kind.OUTPUT if result in self.returned else Kind.TEMPORARY
        traffic = size / self.ruler.profile.bandwidth * self.ruler.fused
        foldable = self.ruler.fused and is_elementwise(result.target)
        buffer = Buffer(size, kind, savable, traffic, foldable, result.name)
        self.buffer_of[result] = self._add_buffer(buffer, result)
        return self.buffer_of[result]

    def _inputs(self, sources: Iterable[fx.Node], reader: fx.Node | None) -> _Inputs:
        found = _Inputs()
        waiting = [(source, reader, self._bytes_read(source, reader)) for source in sources]
        seen: set[tuple[fx.Node, fx.Node | None]] = set()
        for source, reader, size in waiting:
            if (source, reader) in seen:
                continue
            seen.add((source, reader))
            if source not in self.derived:
                self._note_read(found, source, reader, size)
            elif source not in self.calls:
                waiting += [(inner, reader, size) for inner in source.all_input_nodes]
            elif source not in found.folded:
                found.folded.append(source)
                waiting += [
                    (inner, source, self._bytes_read(inner, source)) for inner in source.all_input_nodes
                ]
        return found

    def _note_read(self, found: _Inputs, source: fx.Node, reader: fx.Node | None, size: int) -> None:
        buffer = self.buffer_of.get(source)
        if buffer is not None:
            found.touched[buffer] = max(found.touched.get(buffer, 0), size)
            if reader is not None and 2 * size <= self.buffers[buffer].size:
                self.read_in_part.add(buffer)
            return
        found.other_bytes += size
        # The forward's own outputs are read before anything can change.
        if (reader is not None or self.boundary) and self.facts.is_stale(source, reader):
            if source not in self.snapshots:
                self.snapshots[source] = self._add_buffer(
                    Buffer(self.ruler.copy(source), Kind.SNAPSHOT), source
                )
            found.touched.setdefault(self.snapshots[source], 0)
        elif reader in self.facts.backward and source.op == "placeholder" and ops.tensors_of(source):
            found.live_inputs.add(source)

    def _bytes_read(self, source: fx.Node, reader: fx.Node | None) -> int:
        if reader is None or len(tensors := ops.tensors_of(source)) != 1:
            return 0
        return bytes_read(self.calls[reader], tensors[0], self.ruler.sizes)

    def _stays_in_backward(self, node: fx.Node, results: list[fx.Node], inputs: _Inputs) -> bool:
        """Pure work of the backward that needs no gradient may otherwise run early."""
        facts = self.facts
        if node not in facts.backward:
            return False
        # A gradient made early would be a saved tensor, which autograd then adds into.
        if facts.is_ordered(node) or not self.gradient_bases.isdisjoint(results):
            return True
        may_change = inputs.live_inputs - (facts.differentiated.keys() - facts.written_in_backward)
        recomputes = any(facts.wish(member) is Wish.MUST_RECOMPUTE for member in inputs.folded)
        return bool(may_change) or recomputes or not all(self.buffers[b].savable for b in inputs.touched)

    def _seconds(self, members: list[fx.Node], inputs: _Inputs, fusible: bool) -> float:
        profile, call = self.ruler.profile, self.calls[members[0]]
        moved = sum(inputs.touched.values()) + inputs.other_bytes + sum(r.nbytes for r in call.results)
        is_draw = self.facts.nature[members[0]] is Nature.DRAW
        compute = sum(compute_seconds(self.calls[m], profile, is_draw and m is members[0]) for m in members)
        if call.flops() and profile.is_gpu:  # A GPU loads the next block while it multiplies.
            return profile.launch + max(compute, moved / profile.bandwidth)
        return profile.launch * (0.5 if fusible else 1) + compute + moved / profile.bandwidth

    def _overwritable(self, node: fx.Node, inputs: _Inputs) -> tuple[int, ...]:
        """Inductor writes an elementwise result over an input of the same layout that dies there."""
        if not ops.is_pointwise(node.target) or len(self.calls[node].results) != 1:
            return ()
        result = self.calls[node].results[0]
        bases = (
            base_of(source)
            for member in (node, *inputs.folded)
            if ops.is_pointwise(member.target)
            for source in member.all_input_nodes
            if _has_layout(source, result, self.ruler.sizes)
            and self.ruler.node(base_of(source)) == self.ruler.node(node)
        )
        candidates = (self.buffer_of[base] for base in bases if base in self.buffer_of)
        return tuple(
            {b: None for b in candidates if b in inputs.touched and self.buffers[b].kind is Kind.TEMPORARY}
        )

    def _is_cheap(self, members: list[fx.Node], results: list[fx.Node]) -> bool:
        facts = self.facts
        if not facts.region_inputs.isdisjoint(results) or facts.nature[members[0]] is not Nature.PURE:
            return False
        return all(is_elementwise(m.target) and "inductor_rand" not in self.calls[m].name for m in members)

    def _with_stored_ops_dear(self) -> list[Op]:
        """A result that a library call reads in the backward is written out anyway, so its repeat is not free."""
        stored = {
            buffer
            for op, node in zip(self.ops, self.op_nodes, strict=True)
            if node in self.facts.backward and not _fuses_in_principle(node)
            for buffer in op.reads
            if self.buffers[buffer].savable
        }
        return [
            replace(op, cheap=False) if op.cheap and op.writes and stored.issuperset(op.writes) else op
            for op in self.ops
        ]


def _fuses_in_principle(node: fx.Node) -> bool:
    return is_elementwise(node.target) or is_fusible(node.target)


def _has_layout(node: fx.Node, wanted: Layout, sizes: Sizes) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and Layout.of(value, sizes) == wanted


def _nodes(values: Iterable[object]) -> list[fx.Node]:
    return [value for value in values if isinstance(value, fx.Node)]
