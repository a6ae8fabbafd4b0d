"""Checks a schedule before it is emitted. On purpose, it shares no logic with the search."""

from __future__ import annotations

from itertools import accumulate

from .problem import Kind, Problem, Schedule


class InvalidSchedule(AssertionError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"ac_compile refused its own schedule: {reason}. This is a bug; please report it.")


def verify(problem: Problem, schedule: Schedule) -> None:
    _check_order(problem, schedule.order)
    # A fused schedule's peak is an estimate. The true one is read from the compiled code.
    if problem.fuses:
        return
    peak = _peak(problem, schedule.order)  # It takes every part of a split as the whole.
    if peak < schedule.peak or (peak > schedule.peak and not problem.has_parts):
        raise InvalidSchedule(f"it peaks at {peak} bytes, not at {schedule.peak}")


def _check_order(problem: Problem, order: tuple[int, ...]) -> None:
    if order[0] != 0 or order[-1] != len(problem.ops) - 1:
        raise InvalidSchedule("it does not run from the start of the step to its end")
    ran: set[int] = set()
    readable: set[int] = set()
    for index in order:
        op = problem.ops[index]
        if op.once and index in ran:
            raise InvalidSchedule(f"{op.name} may run only once")
        if not ran.issuperset(op.after):
            raise InvalidSchedule(f"{op.name} runs too early")
        if not readable.issuperset(op.reads):
            raise InvalidSchedule(f"{op.name} reads a result that is not there")
        if index == problem.boundary:
            readable = {buffer for buffer in readable if problem.buffers[buffer].savable}
        ran.add(index)
        readable.update(op.writes)
    for index, op in enumerate(problem.ops):
        if op.required and index not in ran:
            raise InvalidSchedule(f"{op.name} never runs")


def _peak(problem: Problem, order: tuple[int, ...]) -> int:
    """Walks backwards: a result lives from its write to the first read met on the way."""
    boundary, end = order.index(problem.boundary), len(order) - 1
    first_run: dict[int, int] = {}
    for at, index in enumerate(order):
        first_run.setdefault(index, at)
    change, extra = [0] * (end + 2), [0] * (end + 1)
    last_read: dict[int, int] = {}
    for at in range(end, -1, -1):
        op = problem.ops[order[at]]
        extra[at] = op.scratch
        for written in op.writes:
            buffer = problem.buffers[written]
            if buffer.kind is Kind.REPLAY_STATE and at != first_run[order[at]]:
                last_read.setdefault(written, at)
                continue
            death = last_read.pop(written, at)
            unused_state = buffer.kind is Kind.REPLAY_STATE and death == at
            if not unused_state and not (buffer.kind is Kind.SNAPSHOT and death <= boundary):
                change[at] += buffer.size
                change[death + 1] -= buffer.size
        if any(read not in last_read for read in op.overwrites):
            extra[at] -= problem.buffers[op.writes[0]].size
        for read in op.reads:
            if at == boundary and problem.buffers[read].kind is Kind.OUTPUT:
                last_read[read] = end
            last_read.setdefault(read, at)
    return max(held + more for held, more in zip(accumulate(change), extra, strict=False))
