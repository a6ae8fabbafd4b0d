"""Compiles a partitioned pair of graphs with Inductor, and reads back the step's true peak."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import fx

from ..joint import Sizes, aot, ops, turns
from ._torch import calling, holding, wrapper
from .bundles import bundled
from .fusion import is_fusible
from .gauge import Boundary, Gauge, Totals
from .ledger import Reading, Storages
from .loops import call_compiled_bodies
from .readback import Reader, found_in


@dataclass
class Build:
    """Compiles the forward and then the backward of one plan, in place of Inductor's inner compile."""

    sizes: Sizes
    boundary: Boundary
    channels_last: bool
    is_tiled_floor: bool
    """No second attempt could mend a miss."""
    has_kernels: bool
    """Otherwise the code is only read, and cannot run."""
    cache_key: str
    report: Callable[[Totals, Gauge | None], None]
    """Is given the step's figures, and what tells them at other sizes."""

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if not options.get("is_backward"):
            call_compiled_bodies(module, self._compile_body)
            compiled, self._forward, self._transcript = self._compile(module, inputs, options, {})
            return compiled

        # A recorded graph cannot decide as it runs. And Inductor applies the positions of the tensors
        # that it may overwrite to each subgraph's inputs too, which destroys values still in use.
        if calling.uses_cuda_graphs({}) or any(any(ops.subgraphs(node)) for node in module.graph.nodes):
            calling.withdraw_donations()
        held = self.boundary.held_after(self._forward)
        compiled, backward, transcript = self._compile(module, inputs, options, held)
        calling.withdraw_donations()  # The code copies a saved tensor before overwriting it, if need be.
        gauge = None
        if self._transcript and transcript:
            gauge = Gauge(self.boundary, self.sizes.up_to({}), self._transcript, transcript)
        self.report(self.boundary.totals(self._forward, backward), gauge)
        return compiled

    def _compile_body(self, body: fx.GraphModule) -> str:
        inputs = [node.meta["val"] for node in body.graph.find_nodes(op="placeholder")]
        with calling.calling_as_they_are(turns.IN_PLACE.values()):
            return calling.source_of(self._compile(body, inputs, calling.options_for_part(), {})[0])

    def _compile(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: dict[str, Any],
        held: dict[str, Storages],
    ) -> tuple[Any, Reading, bytes | None]:
        if not any(node.op == "call_function" for node in module.graph.nodes):
            # Inductor generates no code for a graph that only returns its inputs.
            outputs = [held.get(getattr(value, "name", ""), {}) for value in aot.outputs_of(module.graph)]
            return calling.compile_inner(module, inputs, **options), Reading(0, outputs), None
        # The limits are left out of the key, so equal graphs are compiled once whatever asked for them.
        key = (
            self.cache_key,
            self.has_kernels,
            self.is_tiled_floor,
            holding.marks_of(module.graph),
            self.sizes.ranges,
            held,
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        inner_peaks: list[int] = []

        def new_reader(is_inner: bool) -> Reader:
            return Reader(self.sizes, self.boundary.device, {} if is_inner else held, inner_peaks, is_inner)

        convolves = any("convolution" in ops.name_of(node.target) for node in module.graph.nodes)
        saved = [name for name, storages in held.items() if storages]
        is_on_gpu = self.boundary.device.type != "cpu"
        with (
            holding.holding_order(digest, _is_library_call, self.channels_last, saved),
            holding.storing_only_as_planned()
            if is_on_gpu and (convolves or self.is_tiled_floor)
            else nullcontext(),
            wrapper.reading(new_reader),
            wrapper.rewriting(bundled if self.has_kernels else _only_comments),
        ):
            compiled = calling.compile_inner(module, inputs, **options)
        return compiled, *found_in(compiled.source_code)


def _only_comments(source: str) -> str:
    """They have the read-back, and leave no kernel to compile."""
    comments = [line for line in source.splitlines() if line.startswith("#")]
    return "\n".join([*comments, "def call(args): raise RuntimeError('compiled only to be read')"])


def _is_library_call(node: fx.Node) -> bool:
    is_kernel = ops.is_operator(node.target) or ops.is_higher_order(node.target)
    return is_kernel and not is_fusible(node.target) and not ops.is_view(node) and bool(ops.tensors_of(node))
