"""Writes a schedule's runs into two graphs. Whatever the second reads of the first is saved."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

from torch import fx

from ..inductor import mark_buffer, mark_copying
from ..joint import aot, ops, symbols, turns
from ..joint.kinds import Nature, draw_device
from ..lift import Lifted
from ..planner import Timeline, verify
from . import byte_masks, concats, replay
from ._torch import REREAD, finish_graphs, meta_when_saved
from .body import extract_body
from .deferring import not_deferrable
from .snapshot import add_snapshot


def emit(lifted: Lifted, timeline: Timeline, parts_repeats: bool) -> tuple[fx.GraphModule, fx.GraphModule]:
    """With `parts_repeats`, the inputs that repeats read are saved apart from those that gradients read."""
    verify(lifted.problem, timeline.schedule)
    return _Writer(lifted, timeline, parts_repeats).write()


class _Writer:
    def __init__(self, lifted: Lifted, timeline: Timeline, parts_repeats: bool) -> None:
        self.parts_repeats = parts_repeats
        self.lifted, self.facts, self.order = lifted, lifted.facts, timeline.schedule.order
        self.runs = Counter(self.order)
        self.forward, self.backward = fx.Graph(), fx.Graph()
        self.graph = self.forward
        self.latest: dict[fx.Node, Any] = {}
        """Each joint node's most recent result, in either graph."""
        self.made: dict[tuple[Any, ...], fx.Node] = {}
        """Views and folded ops, by what they were made from."""
        self.kernel = 0
        """Goes up wherever folded ops have to be made anew, as after an op that fuses with nothing."""
        self.byte_masks = byte_masks.worth_converting(lifted)
        self.copying = concats.needing_copies(lifted, timeline)
        self.not_deferrable = not_deferrable(lifted.problem, timeline)
        self.states: dict[fx.Node, fx.Node] = {}
        self.snapshots: dict[fx.Node, fx.Node] = {}
        self.saved: dict[fx.Node, fx.Node] = {}
        """Nodes of the forward, with their placeholders in the backward."""
        self.reread: dict[fx.Node, fx.Node] = {}
        """The same, for the inputs that repeats read."""

    def write(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        problem, inputs = self.lifted.problem, self.lifted.joint.graph.find_nodes(op="placeholder")
        boundary = self.order.index(problem.boundary)
        self._add_inputs([node for node in inputs if not aot.is_backward_input(node)])
        outputs = self._write_pass(range(1, boundary), self.lifted.epilogues[0], self.facts.outputs)
        self.graph = self.backward
        self._add_inputs([*filter(aot.is_backward_input, inputs), *filter(aot.is_backward_state, inputs)])
        gradients = self._write_pass(
            range(boundary + 1, len(self.order) - 1), self.lifted.epilogues[1], self.facts.gradients
        )
        self._bind_symbols()
        extract_body(self.forward, self.lifted.joint)
        saved = [*self.saved.items(), *self.reread.items()]
        return finish_graphs(self.lifted.joint, self.forward, self.backward, outputs, gradients, saved)

    def _add_inputs(self, placeholders: list[fx.Node]) -> None:
        for node in placeholders:
            self.latest[node] = _placeholder(self.graph, node.name, dict(node.meta))

    def _write_pass(self, positions: range, epilogue: list[fx.Node], returned: list[Any]) -> list[Any]:
        for position in positions:
            index = self.order[position]
            if (node := self.lifted.op_nodes[index]) is not None:
                self._run(node, repeated=self.runs[index] > 1)
                is_stored = node in self.lifted.stored or position in self.not_deferrable
                mark_buffer(self.latest[node], always=is_stored)
                if position in self.copying:
                    mark_copying(self.latest[node])
                if node.target in (turns.open_loop, turns.close_loop):
                    self.made.clear()  # A view is taken again, so that none crosses into the body or out.
                # A concatenation stores its parts, and what was folded before would still compute them.
                self.kernel += not self.lifted.problem.ops[index].loop or ops.is_concatenation(node.target)
        # Writes come last, so no repeat can see a new value where it expects the old one.
        for write in epilogue:
            arguments = {source: self._read(source, write) for source in write.all_input_nodes}
            self.graph.node_copy(write, arguments.__getitem__)
            self.latest[write] = arguments[write.args[0]]
        return [self._read(value, None) if isinstance(value, fx.Node) else value for value in returned]

    def _run(self, node: fx.Node, repeated: bool) -> None:
        arguments = {source: self._read(source, node) for source in node.all_input_nodes}
        state = self._here(self.states[node]) if node in self.states else None
        result = self.graph.node_copy(node, arguments.__getitem__)
        if state is not None:
            replay.replay(result, state)
        elif repeated and self.facts.nature[node] is not Nature.PURE:
            result, self.states[node] = replay.record(result, draw_device(node))
        if node in self.byte_masks:
            result = byte_masks.as_bytes(self.graph, result)
        self._unpack(node, result)

    def _unpack(self, node: fx.Node, result: fx.Node) -> None:
        """Takes a tuple apart at once, so that each element is freed on its own."""
        self.latest[node] = result
        for user in node.users:
            if user.target is operator.getitem:
                self._unpack(user, self.graph.node_copy(user, lambda _: result))

    def _read(self, wanted: fx.Node, reader: fx.Node | None) -> Any:
        """The value in the current graph, deriving views and folded ops from the latest results."""
        found: dict[tuple[fx.Node, fx.Node | None], Any] = {}
        waiting = [(wanted, reader)]
        while waiting:
            node, asker = request = waiting[-1]
            if node not in self.lifted.derived:
                found[waiting.pop()] = self._stored(node, asker)
                continue
            inner = asker if ops.is_view(node) else node
            if missing := [
                (source, inner) for source in node.all_input_nodes if (source, inner) not in found
            ]:
                waiting += reversed(missing)
                continue
            arguments = {source: found[source, inner] for source in node.all_input_nodes}
            # Inductor would store a folded op that two kernels share, and hold it between them.
            is_folded = not ops.is_view(node) and node.op == "call_function" and bool(ops.tensors_of(node))
            key = (self.graph, node, self.kernel * is_folded, *arguments.values())
            if key not in self.made:
                self.made[key] = self.graph.node_copy(node, arguments.__getitem__)
            found[request] = self.made[key]
            waiting.pop()
        return found[wanted, reader]

    def _stored(self, node: fx.Node, reader: fx.Node | None) -> Any:
        if self.graph is self.backward and self.facts.is_stale(node, reader):
            if node not in self.snapshots:
                self.snapshots[node] = add_snapshot(
                    self.forward, self.latest[node], node in self.facts.addressed
                )
            return self._here(self.snapshots[node])
        if self.graph is self.backward and self.parts_repeats and self.facts.is_reread(node, reader):
            return self._reread(self.latest[node])
        value = self._here(self.latest[node])
        # Anew for each reader, or Inductor might store the mask that they share.
        return byte_masks.as_mask(self.graph, value) if node in self.byte_masks else value

    def _reread(self, value: fx.Node) -> fx.Node:
        if value not in self.reread:
            meta = meta_when_saved(value) | {REREAD: True}
            with self.backward.inserting_before():
                self.reread[value] = _placeholder(self.backward, f"{value.name}_then", meta)
        return self.reread[value]

    def _here(self, value: fx.Node) -> Any:
        if value.graph is self.graph:
            return value
        constant = value.meta.get("val")
        if isinstance(constant, (int, float)) or (constant is None and value.target is operator.getitem):
            return constant
        if value not in self.saved:
            with self.backward.inserting_before():
                self.saved[value] = _placeholder(self.backward, value.name, meta_when_saved(value))
        return self.saved[value]

    def _bind_symbols(self) -> None:
        """Inductor can use a symbol only if an input is that symbol, and not merely 2*s-1."""
        binders: dict[object, fx.Node] = {}
        for node in self.forward.nodes:
            for symbol in symbols.bound_symbols(node):
                binders.setdefault(symbol, node)
        values = [node.meta.get("val") for node in self.backward.nodes]
        bound = {symbol for node in self.saved for symbol in symbols.bound_symbols(node)}
        for symbol in symbols.symbols_in(values):
            if symbol in binders and symbol not in bound:
                self._here(binders[symbol])


def _placeholder(graph: fx.Graph, name: str, meta: dict[str, Any]) -> fx.Node:
    node = graph.placeholder(name)
    # If the name was taken, fx renames the node but not the argument, and the two can then collide.
    node.target, node.meta = node.name, meta
    return node
