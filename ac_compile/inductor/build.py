"""Compiles a partitioned pair of graphs with Inductor, and reads back the step's true peak."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..joint._torch import aot, ops
from ..joint._torch.symbols import Sizes
from ..planner import most_bytes
from ._torch import calling as inductor
from ._torch import holding, wrapper
from .fusion import is_fusible
from .readback import Ledger, Reading, Storages


@dataclass(frozen=True)
class Step:
    """What the read-back needs to know of the plan."""

    sizes: Sizes
    device: torch.device
    saved: tuple[str, ...]
    """The backward's names for the forward's last outputs."""
    incoming: int
    """The bytes of the incoming gradients."""
    handover: int
    """The bytes that autograd may need on top of the gradients as it stores them."""
    channels_last: bool
    version: str


class Build:
    """Stands in for Inductor's inner compile, for the forward and then the backward."""

    def __init__(
        self, step: Callable[[], Step], report: Callable[[int, int], None], no_backward: Callable[[], None]
    ) -> None:
        """`report` is given the step's peak, and the bytes held between the passes."""
        self._step, self._report, self._no_backward = step, report, no_backward

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if options.get("is_inference"):
            self._no_backward()
            return inductor.compile_inner(module, inputs, **options)
        step = self._step()
        if not options.get("is_backward"):
            compiled, self._forward = _compile(module, inputs, options, step, {})
            return compiled

        outputs = self._forward.outputs
        first_saved = len(outputs) - len(step.saved)
        held = dict(zip(step.saved, outputs[first_saved:], strict=True))
        held["the caller"] = _union(outputs[:first_saved]) | {"incoming": (step.incoming, None)}
        # A recorded graph cannot decide as it runs. And Inductor applies the positions of the tensors
        # that it may overwrite to each subgraph's inputs too, which destroys values still in use.
        if inductor.uses_cuda_graphs({}) or any(
            True for node in module.graph.nodes for _ in ops.subgraphs(node)
        ):
            aot.withdraw_donations()
        compiled, backward = _compile(module, inputs, options, step, held)
        aot.withdraw_donations()  # The code copies a saved tensor before overwriting it, if need be.
        at_end = _bytes(backward.outputs) + _bytes([held["the caller"]]) + step.handover
        self._report(max(self._forward.peak, backward.peak, at_end), _bytes(outputs))
        return compiled


def _compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    step: Step,
    held: dict[str, Storages],
) -> tuple[Any, Reading]:
    # The budget is left out of the key, so equal graphs are compiled once whatever asked for them.
    key = step.version, holding.marks_of(module.graph), str(step.sizes.ranges), held
    inner_peaks: list[int] = []

    def new_ledger(is_inner: bool) -> Ledger:
        return Ledger(step.sizes, step.device, {} if is_inner else held, inner_peaks, is_inner)

    if not any(node.op == "call_function" for node in module.graph.nodes):
        # Inductor generates no code for a graph that only returns its inputs.
        outputs = [held.get(getattr(value, "name", ""), {}) for value in aot.outputs_of(module.graph)]
        return inductor.compile_inner(module, inputs, **options), Reading(0, outputs)
    with (
        holding.holding_order(
            hashlib.sha256(repr(key).encode()).hexdigest(), _is_library_call, step.channels_last
        ),
        wrapper.reading(new_ledger),
    ):
        compiled = inductor.compile_inner(module, inputs, **options)
    return compiled, Reading.find(compiled.source_code)


def _is_library_call(node: fx.Node) -> bool:
    is_kernel = ops.is_operator(node.target) or ops.is_higher_order(node.target)
    return is_kernel and not is_fusible(node.target) and not ops.is_view(node) and bool(ops.tensors_of(node))


def _union(storages: list[Storages]) -> Storages:
    return {name: size for each in storages for name, size in each.items()}


def _bytes(storages: list[Storages]) -> int:
    return most_bytes(_union(storages).values())
