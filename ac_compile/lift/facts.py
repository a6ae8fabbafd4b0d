"""The rules that keep gradients right: each node's pass, what may repeat, and which inputs go stale."""

from __future__ import annotations

from torch import fx

from ..joint import aot, base_of, ops, symbols
from ..joint.choices import choices, compared_with_extremes
from ..joint.kinds import Nature, draw_device, nature_of
from ..joint.nodes import is_tensor
from ..joint.passes import backward_nodes, descendants, is_epilogue, written_bases
from ..joint.regions import inner_regions, region_edges
from ..joint.tags import Tags, Wish, insists_on_recomputing, permits_repeats, wishes
from ..joint.turns import ahead_of_loop


class Facts:
    def __init__(
        self, graph: fx.Graph, num_fwd_outputs: int, tags: Tags, replays: bool, is_exact: bool
    ) -> None:
        self.nodes = [node for node in graph.nodes if node.op != "output"]
        returned = aot.outputs_of(graph)
        self.outputs, self.gradients = returned[:num_fwd_outputs], returned[num_fwd_outputs:]
        self.returned, self.gradient_bases = _bases(self.outputs), _bases(self.gradients)
        self.nature = {node: nature_of(node) for node in self.nodes}
        self.differentiated = aot.differentiated_inputs(graph, num_fwd_outputs)
        self.writes = {node: bases for node in self.nodes if (bases := written_bases(node))}
        self.needs_tangent = descendants(self.nodes, filter(aot.is_backward_input, self.nodes))
        self.backward = backward_nodes(self.nodes, self.outputs)
        self.replays = replays
        self._ahead_of_loop = set(ahead_of_loop(self.nodes))

        forward = [node for node in self.nodes if node not in self.backward]
        self._wishes = wishes(forward, tags)
        self.region_edges = region_edges(forward, [n for n in self.nodes if n in self.backward], self._wishes)
        self.inner_regions = inner_regions(self._wishes)
        made = choices(forward, self.outputs, is_exact).union(
            [] if is_exact else compared_with_extremes(self.nodes)
        )
        self.choices = {node for node in made - self.backward if not insists_on_recomputing(node)}
        # What eager would have saved, and so checks for changes: the caller may change anything else.
        self.eagerly_saved = {
            base_of(source)
            for node in self.backward
            if not ops.is_view(node) and not symbols.is_symbolic(node)
            for source in node.all_input_nodes
        }

        self._inputs = inputs = {node for node in forward if node.op == "placeholder" and is_tensor(node)}
        written = {
            in_backward: {
                b
                for node, bases in self.writes.items()
                if (node in self.backward) == in_backward
                for b in bases
            }
            for in_backward in (False, True)
        }
        self.written_in_backward = written[True]
        self._overwritten = inputs & {*written[False], *aot.inputs_written_after_forward(graph)}
        unwatched = {
            n for n in inputs - self.eagerly_saved - self.differentiated.keys() if not aot.safety_of(n)
        }
        self.may_change = self._overwritten | (inputs & written[True]) | unwatched
        self.addressed = {
            base_of(n.args[0]) for n in self.nodes if ops.name_of(n.target).startswith("as_strided")
        }
        """Tensors that are read by position in their storage."""
        self.is_frozen = not all(map(is_epilogue, self.writes))
        """Something writes in the middle of the graph, so its order stands and nothing repeats."""

    def wish(self, node: fx.Node) -> Wish:
        return self._wishes.get(node, Wish.NONE)

    def is_stale(self, source: fx.Node, reader: fx.Node | None) -> bool:
        """Whether `reader` (None: the gradients), run in the backward, needs a copy of this input."""
        if reader is None or reader in self.backward:
            return source in self._overwritten and source not in self.writes.get(reader, ())
        return source in self.may_change

    def is_reread(self, source: fx.Node, reader: fx.Node | None) -> bool:
        """Whether `reader`, run in the backward, is a repeat that reads one of the caller's inputs."""
        is_repeat = reader is not None and reader not in self.backward
        return is_repeat and source in self._inputs and aot.safety_of(source) is not aot.Safety.PRIVATE

    def can_repeat(self, node: fx.Node) -> bool:
        nature, wish = self.nature[node], self.wish(node)
        # A second run would bind a data-dependent size again, under saved tensors that use it.
        if (
            self.is_frozen
            or nature is Nature.EFFECT
            or wish is Wish.MUST_SAVE
            or node in self.choices
            or symbols.binds_unbacked(node)
        ):
            return False
        if nature is Nature.PURE:
            return not symbols.is_symbolic(node)
        is_allowed = (
            nature is Nature.DRAW or wish.recomputes or (permits_repeats(node) and node not in self.backward)
        )
        return self.replays and is_allowed and draw_device(node) is not None

    def runs_once(self, node: fx.Node) -> bool:
        """A repeat might be scheduled inside a loop, whose next turn would then miss what it had freed."""
        return node in self._ahead_of_loop or not self.can_repeat(node)

    def is_ordered(self, node: fx.Node) -> bool:
        """Whether its first run keeps its pass, and its order among such nodes."""
        return self.is_frozen or self.nature[node] is not Nature.PURE


def _bases(values: list[object]) -> set[fx.Node]:
    return {base_of(value) for value in values if isinstance(value, fx.Node)}
