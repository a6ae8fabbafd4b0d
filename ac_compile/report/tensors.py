"""What a schedule does with each tensor, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..graph import Pick
from ..graph.describe import gradient_nodes, name_buffers
from ..inductor.fusion import is_fusible
from ..joint.tags import Wish
from ..plan import TensorInfo, folded
from ..planner import Kind


@dataclass(frozen=True)
class Row:
    """The same tensor in each layer that treats it alike."""

    tensor: TensorInfo
    fate: str
    """One of "saved", "recomputed", "output", "gradient" or "temporary"."""
    why: str
    count: int
    at_peak: int
    """How many of them are held at the peak."""
    repeat_seconds: float
    """The time that their repeats take, before any gain from fusion."""

    @property
    def nbytes(self) -> int:
        return self.count * self.tensor.nbytes

    @property
    def peak_bytes(self) -> int:
        return self.at_peak * self.tensor.nbytes


def rows_of(pick: Pick, has_budget: bool) -> tuple[Row, ...]:
    """Largest first."""
    reasons = _Reasons(pick, has_budget)
    named = name_buffers(pick.lifted, reasons.made)
    alike: dict[tuple[TensorInfo, str, str], list[int]] = {}
    for buffer, info in named.items():
        alike.setdefault((info.in_any_layer(), *reasons.of(buffer)), []).append(buffer)
    rows = (
        Row(
            folded([named[buffer] for buffer in buffers]),
            fate,
            why,
            count=len(buffers),
            at_peak=sum(reasons.at_peak[buffer] for buffer in buffers),
            repeat_seconds=sum(map(reasons.repeat_seconds, buffers)),
        )
        for (_, fate, why), buffers in alike.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.nbytes))


class _Reasons:
    def __init__(self, pick: Pick, has_budget: bool) -> None:
        self.lifted, self.problem, self.has_budget = pick.lifted, pick.lifted.problem, has_budget
        order, timeline = pick.schedule.order, pick.timeline
        self.runs = Counter(order)
        self.made = sorted(set(timeline.lives[:, 0].tolist()))
        self.saved = set(timeline.held_across(timeline.boundary))
        self.at_peak = Counter(timeline.at_peak())
        self.gradients = gradient_nodes(self.lifted)

    def of(self, buffer: int) -> tuple[str, str]:
        kind, op = self.problem.buffers[buffer].kind, self.problem.producers[buffer]
        if kind is Kind.SNAPSHOT:
            return "saved", "the input may change before the backward"
        if kind is Kind.REPLAY_STATE:
            return "saved", "a repeat must draw the same numbers"
        if self.lifted.buffer_nodes[buffer] in self.gradients:
            return "gradient", "left for the optimizer"
        if kind is Kind.OUTPUT:
            return "output", "returned to the caller"
        if buffer in self.saved:
            return "saved", self._why_saved(op)
        if self.runs[op] > 1:
            return "recomputed", self._why_repeated(op)
        return "temporary", "freed in its own pass"

    def repeat_seconds(self, buffer: int) -> float:
        index = self.problem.producers[buffer]
        op = self.problem.ops[index]
        return (self.runs[index] - 1) * op.seconds if buffer == op.writes[0] else 0.0

    def _why_saved(self, index: int) -> str:
        op = self.problem.ops[index]
        if self._wish(index) is Wish.MUST_SAVE:
            return "tagged to be saved"
        if self.lifted.op_nodes[index] in self.lifted.facts.choices:
            return "a repeat might choose otherwise"
        if op.once:
            return "its op may run only once"
        if self.runs[index] > 1:
            return "kept for a while, then made again"
        if not self._is_fused(index):
            return "costly to repeat"
        return "cheaper to keep" if self.has_budget else "no budget asks for a repeat"

    def _why_repeated(self, index: int) -> str:
        if self._wish(index) is Wish.MUST_RECOMPUTE:
            return "tagged to be recomputed"
        if self._is_fused(index):
            return "cheap to repeat"
        return "to meet the budget" if self.has_budget else "a repeated op reads it"

    def _is_fused(self, index: int) -> bool:
        node = self.lifted.op_nodes[index]
        return node is not None and is_fusible(node.target)

    def _wish(self, index: int) -> Wish:
        node = self.lifted.op_nodes[index]
        return Wish.NONE if node is None else self.lifted.facts.wish(node)
