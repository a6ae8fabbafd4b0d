"""The Problem's buffers, and which of them an op reads through the views and folded ops in between."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import fx

from ..cost.calls import Call, Layout
from ..cost.times import bytes_read
from ..inductor.fusion import is_elementwise
from ..joint import base_of, ops
from ..joint.tags import Wish
from ..joint.turns import adds_to_total
from ..planner import Buffer, Kind
from .facts import Facts
from .memory import Ruler


@dataclass
class Reads:
    touched: dict[int, int] = field(default_factory=dict)
    """Bytes by buffer."""
    other_bytes: int = 0
    """Read from the graph's inputs, which are not buffers."""
    folded: list[fx.Node] = field(default_factory=list)
    live_inputs: set[fx.Node] = field(default_factory=set)
    """Graph inputs that an op of the backward reads as they are by then."""


class Buffers:
    def __init__(self, facts: Facts, ruler: Ruler, derived: set[fx.Node], calls: dict[fx.Node, Call]) -> None:
        self.facts, self.ruler, self.derived, self.calls = facts, ruler, derived, calls
        self.all: list[Buffer] = []
        self.nodes: list[fx.Node] = []
        self.copies: dict[fx.Node, int] = {}
        """Of graph inputs."""
        self._of: dict[fx.Node, int] = {}
        self._never_overwritten: set[int] = set()

    def add(self, buffer: Buffer, node: fx.Node) -> int:
        self.all.append(buffer)
        self.nodes.append(node)
        return len(self.all) - 1

    def add_result(self, result: fx.Node, maker: fx.Node | None, overwrites: bool = False) -> int:
        size, fused = 0 if adds_to_total(result) else self.ruler.node(result), self.ruler.fused
        buffer = Buffer(
            size,
            Kind.OUTPUT if result in self.facts.returned else Kind.TEMPORARY,
            savable=maker is None or self._is_savable(result, maker),
            traffic=size / self.ruler.profile.bandwidth * fused,
            foldable=fused and is_elementwise(result.target),
            part=self.ruler.part(result),
            name=result.name,
        )
        index = self._of[result] = self.add(buffer, result)
        # The first has no memory to pass on. The second's is shared with its parts.
        if (buffer.foldable and not overwrites) or ops.is_concatenation(result.target):
            self._never_overwritten.add(index)
        return index

    def reads(self, sources: Iterable[fx.Node], reader: fx.Node | None, may_be_late: bool = True) -> Reads:
        """`reader` is None for a pass's outputs. Unless it may run in the backward, no input is stale."""
        found = Reads()
        waiting = [(source, reader, self._bytes_read(source, reader)) for source in sources]
        seen: set[tuple[fx.Node, fx.Node | None]] = set()
        for source, asker, size in waiting:
            if (source, asker) in seen:
                continue
            seen.add((source, asker))
            if source in self._of:
                self._read_buffer(found, self._of[source], size)
            elif source not in self.derived:
                self._read_input(found, source, asker, size, may_be_late)
            elif source not in self.calls:
                waiting += [(inner, asker, size) for inner in source.all_input_nodes]
            elif source not in found.folded:
                found.folded.append(source)
                waiting += [
                    (inner, source, self._bytes_read(inner, source)) for inner in source.all_input_nodes
                ]
        return found

    def overwritable(self, node: fx.Node, reads: Reads) -> tuple[int, ...]:
        """Inductor writes an elementwise result over an input of the same layout that dies there."""
        if not ops.is_pointwise(node.target) or adds_to_total(node) or len(self.calls[node].results) != 1:
            return ()
        layout, size = self.calls[node].results[0], self.ruler.node(node)
        members = (member for member in (node, *reads.folded) if ops.is_pointwise(member.target))
        alike = {
            self._of.get(base_of(source))
            for member in members
            for source in member.all_input_nodes
            if [Layout.of(tensor, self.ruler.sizes) for tensor in ops.tensors_of(source)] == [layout]
        }
        if alike:
            alike -= self._read_beside(node)
        candidates = (i for i in reads.touched if i in alike and i not in self._never_overwritten)
        return tuple(i for i in candidates if self.all[i].kind is Kind.TEMPORARY and self.all[i].size == size)

    def _read_beside(self, node: fx.Node) -> set[int | None]:
        """What its readers read too, as in `x * sigmoid(x)`. That cannot die in it."""
        readers = list(node.users)
        for reader in readers:
            if reader in self.derived:
                readers += [user for user in reader.users if user not in readers]
        return {self._of.get(base_of(source)) for reader in readers for source in reader.all_input_nodes}

    def _is_savable(self, result: fx.Node, maker: fx.Node) -> bool:
        facts = self.facts
        if facts.runs_once(maker) or result in facts.region_edges:
            return True
        if facts.wish(maker) is Wish.MUST_RECOMPUTE and facts.wish(result) is not Wish.MUST_SAVE:
            return False
        # The caller may change an output that eager would not have saved.
        return result not in facts.returned or result in facts.eagerly_saved

    def _read_buffer(self, found: Reads, index: int, size: int) -> None:
        found.touched[index] = max(found.touched.get(index, 0), size)
        if 0 < 2 * size <= self.all[index].size:  # Fusing a reader of one slice saves little.
            self.all[index] = replace(self.all[index], traffic=0.0)

    def _read_input(
        self, found: Reads, source: fx.Node, reader: fx.Node | None, size: int, may_be_late: bool
    ) -> None:
        found.other_bytes += size
        is_stale = may_be_late and self.facts.is_stale(source, reader)
        if is_stale or (reader is not None and self.ruler.is_laid_out_anew(source, reader)):
            if source not in self.copies:
                self.copies[source] = self.add(
                    Buffer(self.ruler.copy(source, source in self.facts.addressed), Kind.SNAPSHOT), source
                )
            found.touched.setdefault(self.copies[source], 0)
        if (
            not is_stale
            and reader in self.facts.backward
            and source.op == "placeholder"
            and ops.tensors_of(source)
        ):
            found.live_inputs.add(source)

    def _bytes_read(self, source: fx.Node, reader: fx.Node | None) -> int:
        if reader is None or len(tensors := ops.tensors_of(source)) != 1:
            return 0
        return bytes_read(self.calls[reader], tensors[0], self.ruler.sizes)
