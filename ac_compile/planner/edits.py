"""Applying a cut to an order of ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .problem import Problem


def with_repeats(problem: Problem, order: Sequence[int], position: int, repeats: set[int]) -> list[int]:
    """Runs each of `repeats` again after `position`, just before its result is first read."""
    if repeats:
        order = _rerun(problem, order, position, lambda buffer: problem.producers[buffer] in repeats)
    boundary = order.index(problem.boundary)
    order = _rerun(problem, order, boundary, lambda buffer: not problem.buffers[buffer].savable)
    return _without_unread(problem, order)


def with_cheap_ops_early(problem: Problem) -> list[int]:
    """Moves each cheap op of the backward that needs no gradient up to its last input."""
    place = list(range(len(problem.ops)))
    for index in range(problem.boundary + 1, len(problem.ops)):
        op = problem.ops[index]
        if op.cheap and op.reads and not op.after and not op.once:
            ready = max(place[problem.producers[buffer]] for buffer in op.reads)
            place[index] = ready if ready < problem.boundary else index
    return sorted(range(len(problem.ops)), key=place.__getitem__)


def _rerun(
    problem: Problem, order: Sequence[int], position: int, is_dropped: Callable[[int], bool]
) -> list[int]:
    ops, producers = problem.ops, problem.producers
    lost = {b for op in order[:position] for b in ops[op].writes if is_dropped(b)}
    inside = lost & problem.inside_regions
    result = list(order[: position + 1])
    for op in order[position + 1 :]:
        waiting, start = [op], len(result)
        wanted = {ops[producers[buffer]].region for buffer in ops[op].reads if buffer in lost}
        while waiting:
            current = ops[waiting[-1]]
            if lost.isdisjoint(current.reads):
                lost.difference_update(current.writes)
                result.append(waiting.pop())
            else:
                waiting.append(min(producers[b] for b in current.reads if b in lost))
        passed = (ops[index] for index in result[start:-1] if ops[index].region not in wanted)
        lost.update(buffer for each in passed for buffer in each.writes if buffer in inside)
    return result


def _without_unread(problem: Problem, order: Sequence[int]) -> list[int]:
    first_run = {op: position for position, op in reversed(list(enumerate(order)))}
    wanted: set[int] = set()
    kept = []
    for position in reversed(range(len(order))):
        index = order[position]
        op = problem.ops[index]
        if not wanted.isdisjoint(op.writes) or (op.required and first_run[index] == position):
            wanted.difference_update(op.writes)
            wanted.update(op.reads)
            kept.append(index)
    return kept[::-1]
