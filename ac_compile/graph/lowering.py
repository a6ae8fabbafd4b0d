"""One pass of a Dynamo graph through AOTAutograd and its compiler, on whichever plan it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from ..emit import emit, reread_slots, saved_inputs
from ..inductor import Boundary, Build, Gauge, Outside, Totals, calling
from ..joint import aot, ops, symbols
from ..joint.passes import written_bases
from ..joint.tags import permits_repeats
from ..lasting import no_full_collections
from ..lift import Lifted, Target
from ..tiling import separate_values
from ._torch.aot import both_passes_now, compile_eagerly, cond_in_regions, run_as_it_is, uncached
from .caching import Code, environment_key, listening, publish
from .frontiers import Frontiers
from .limits import AS_TAGGED
from .pick import Pick
from .progress import BACKWARD, FORWARD, PLANNING, progress
from .running import keeping_inputs

Passes = tuple[fx.GraphModule, fx.GraphModule]


@dataclass(frozen=True)
class Setup:
    """How graphs are to be compiled, whatever their limits."""

    target: Target
    may_tile: bool
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """Inductor's, which are in its cache keys already."""


class Stop(Exception):
    """Ends a lowering that has shown all that was wanted of it."""


def emit_pick(pick: Pick, parts_repeats: bool = False) -> Passes:
    if pick.candidate:
        separate_values(pick.lifted.joint.graph)
    return emit(pick.lifted, pick.timeline, parts_repeats)


def emit_nested(frontiers: Frontiers) -> Passes:
    """The body of a nested_compile_region has no limits. The calling graph's plan counts what it saves."""
    return emit_pick(frontiers.at(frontiers.call).within(AS_TAGGED))


@dataclass
class Lowering:
    setup: Setup
    question: object
    """All that `decide` depends on besides the graph, for the cache's key."""
    decide: Callable[[Frontiers], tuple[Pick, Code]]
    has_kernels: bool = True

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
        with listening() as heard, both_passes_now(), cond_in_regions(), no_full_collections:
            run = self._compile(module, inputs)
            if not heard:  # It came from a cache entry that has lost its plan, so nobody has checked it.
                with uncached():
                    run = self._compile(module, inputs)
        code = heard[-1]
        has_cuda_graphs = self.setup.target.fused and calling.uses_cuda_graphs(self.setup.options)
        return replace(code, run=keeping_inputs(run, code.reread, code.written, has_cuda_graphs))

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        given = module.graph.find_nodes(op="placeholder")
        self._safe = {place: safety for place, node in enumerate(given) if (safety := aot.safety_of(node))}
        if not self.setup.target.fused:
            return compile_eagerly(module, inputs, self._partition, inference_compiler=self._without_backward)
        # torch's own key has the first op's share alone, and nothing of what we have marked.
        marks = [(aot.saved_share(node), permits_repeats(node)) for node in ops.all_nodes(module.graph)]
        key = repr((environment_key(), self.setup, self.question, self.has_kernels, marks, self._safe))
        partitioner = calling.KeyedPartitioner(key, self._partition)
        return calling.compile_with(module, inputs, partitioner, self._compile_pass, self.setup.options)

    def _compile_pass(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        progress.reach(BACKWARD if options.get("is_backward") else FORWARD)
        return (self._without_backward if options.get("is_inference") else self._build)(
            module, inputs, **options
        )

    def _without_backward(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if not self.has_kernels:
            raise Stop
        publish(Code(written=_written_inputs(module.graph)))
        return (calling.compile_inner if self.setup.target.fused else run_as_it_is)(module, inputs, **options)

    def _partition(self, joint: fx.GraphModule, _: object, *, num_fwd_outputs: int, **__: Any) -> Passes:
        progress.reach(PLANNING)
        frontiers = Frontiers(joint, num_fwd_outputs, self.setup.target, self.setup.may_tile)
        if aot.is_nested_region(joint.graph):
            return emit_nested(frontiers)
        for node in joint.graph.find_nodes(op="placeholder"):
            if (place := aot.input_position(node)) in self._safe:
                aot.mark_input(node, self._safe[place])
        pick, code = self.decide(frontiers)
        publish(code)

        def correct(totals: Totals, gauge: Gauge | None) -> None:
            code.gauge = gauge
            code.plan = replace(code.plan, peak=totals.peak)
            code.cost = replace(code.cost, **totals._asdict())

        forward, backward = emit_pick(pick, parts_repeats=True)
        code.reread = reread_slots(forward.graph, backward.graph, num_fwd_outputs)
        code.written = _written_inputs(joint.graph)
        self._build = Build(
            pick.lifted.ruler.sizes,
            _boundary(pick.lifted, saved_inputs(forward.graph, backward.graph, num_fwd_outputs)),
            channels_last=pick.lifted.ruler.channels_last,
            is_tiled_floor=pick.candidate is not None and code.is_last_resort,
            has_kernels=code.has_kernels,
            cache_key=environment_key(),
            report=correct,
        )
        return forward, backward


def _written_inputs(graph: fx.Graph) -> tuple[int, ...]:
    bases = [base for node in graph.nodes for base in written_bases(node) if base.op == "placeholder"]
    places = map(aot.input_position, (*bases, *aot.inputs_written_after_forward(graph)))
    return tuple(sorted({place for place in places if place is not None}))


def _boundary(lifted: Lifted, saved: Sequence[str]) -> Boundary:
    def outside(nbytes: int, nodes: Iterable[fx.Node]) -> Outside:
        return Outside(
            nbytes, [symbols.expression(x.numel()) for node in nodes for x in ops.tensors_of(node)]
        )

    problem, facts = lifted.problem, lifted.facts
    tangents = filter(aot.is_backward_input, facts.nodes)
    incoming = outside(problem.size_of(problem.ops[problem.boundary].writes), tangents)
    return Boundary(
        lifted.ruler.device, saved, incoming, outside(problem.ops[-1].scratch, facts.differentiated)
    )
