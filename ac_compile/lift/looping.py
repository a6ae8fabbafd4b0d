"""What a loop asks of a schedule, and what it costs. The planner sees one turn of it."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ..joint.turns import close_loop, loop_results, open_loop
from ..planner import Op, Problem


def with_loop(problem: Problem, op_nodes: list[fx.Node | None]) -> Problem:
    """No op crosses a marker, and what the body reads from ahead of it lasts until the loop closes."""
    places = {node.target: (index, node) for index, node in enumerate(op_nodes) if node}
    if open_loop not in places:
        return problem
    (start, opened), (stop, _), (done, _) = (places[each] for each in (open_loop, close_loop, loop_results))
    turns, producers = opened.args[0], problem.producers
    lasting = [b for op in problem.ops[start:stop] for b in op.reads if producers[b] <= start]

    def changed(index: int, op: Op) -> Op:
        if 0 < index <= start:  # As traced, each mask is packed as soon as it is drawn.
            return replace(op, after=(*op.after, index - 1)) if index > 1 else op
        if start < index < stop:
            return replace(op, after=(*op.after, start), seconds=turns * op.seconds)
        if index == stop:
            return replace(op, reads=tuple(dict.fromkeys([*op.reads, *lasting, *problem.ops[start].writes])))
        return replace(op, after=(*op.after, done)) if index > done else op

    buffers = (
        replace(buffer, traffic=turns * buffer.traffic) if start < producer < stop else buffer
        for buffer, producer in zip(problem.buffers, producers, strict=True)
    )
    return Problem(
        tuple(map(changed, range(len(problem.ops)), problem.ops)), tuple(buffers), problem.boundary
    )
