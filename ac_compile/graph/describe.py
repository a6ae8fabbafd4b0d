"""Puts a pick into the user's terms: its Plan, and the names of its tensors."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from ..cost.calls import Layout
from ..joint import base_of, ops
from ..joint.names import module_name, op_name, source_line
from ..lift import Lifted
from ..plan import Plan, TensorInfo
from ..planner import Kind
from .pick import Pick


def describe(pick: Pick, notes: tuple[str, ...], fastest_seconds: float | None, solve_seconds: float) -> Plan:
    """A graph knows of no budget. Whoever does puts it in."""
    lifted, schedule, problem, timeline = pick.lifted, pick.schedule, pick.lifted.problem, pick.timeline
    boundary = timeline.boundary
    read_later = {buffer for op in schedule.order[boundary + 1 :] for buffer in problem.ops[op].reads}
    ran: set[int] = set()
    repeated: list[int] = []
    for op in schedule.order:
        if op in ran:
            repeated += (
                b for b in problem.ops[op].writes if problem.buffers[b].kind is not Kind.REPLAY_STATE
            )
        ran.add(op)
    saved = [
        buffer
        for buffer in timeline.held_across(boundary)
        if problem.buffers[buffer].kind is not Kind.OUTPUT
        or (buffer in read_later and buffer not in repeated)
    ]
    if fastest_seconds is None:
        fastest_seconds = min(sum(op.seconds for op in problem.ops), schedule.seconds)
    return Plan(
        peak=schedule.peak,
        budget=None,
        solve_seconds=solve_seconds,
        slowdown=schedule.seconds / fastest_seconds if fastest_seconds else 1.0,
        saved=tensor_infos(lifted, saved),
        recomputed=tensor_infos(lifted, repeated),
        at_peak=tensor_infos(lifted, timeline.at_peak()),
        tiled=pick.tiled,
        notes=notes,
    )


def tensor_infos(lifted: Lifted, buffers: Iterable[int]) -> tuple[TensorInfo, ...]:
    """Largest first. Numbers, and tensors on other devices, are left out."""
    buffers = list(buffers)
    named = name_buffers(lifted, buffers)
    return tuple(sorted((named[index] for index in buffers if index in named), key=lambda info: -info.nbytes))


def name_buffers(lifted: Lifted, buffers: Iterable[int]) -> dict[int, TensorInfo]:
    gradients, named = gradient_nodes(lifted), {}
    for index in buffers:
        node, buffer = lifted.buffer_nodes[index], lifted.problem.buffers[index]
        if not buffer.size or not (tensors := ops.tensors_of(node)):
            continue
        layout = Layout.of(tensors[0], lifted.ruler.sizes)
        op, shape, dtype = op_name(node), layout.shape, str(layout.dtype).removeprefix("torch.")
        if buffer.kind is Kind.REPLAY_STATE:
            op, shape, dtype = "generator state", (buffer.size,), "uint8"
        elif node in gradients:
            op = "gradient"
        elif node in lifted.facts.backward and node.op != "placeholder" and "backward" not in op:
            op = f"{op} in backward"
        named[index] = TensorInfo(op, module_name(node), source_line(node), shape, dtype, buffer.size)
    return named


def gradient_nodes(lifted: Lifted) -> set[fx.Node]:
    """The nodes whose memory the step leaves behind as gradients."""
    return set(map(base_of, lifted.facts.differentiated.values()))
