"""What a schedule does with each tensor, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

from ..graph import AS_TAGGED, FASTEST, Pick
from ..graph.describe import name_buffers
from ..inductor.fusion import is_fusible
from ..joint import base_of
from ..joint.tags import Wish
from ..plan import Plan, TensorInfo, folded, together
from ..planner import Kind
from ..step import StepPlan
from .stages import Part, Stage, Stages

HANDED_ON = "a later block reads it"


@dataclass(frozen=True)
class Row:
    """The same tensor in each layer that treats it alike."""

    tensor: TensorInfo
    fate: str
    """One of "saved", "offloaded", "recomputed", "output", "gradient" or "temporary"."""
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


def describe(stages: Stages, planned: StepPlan, has_budget: bool) -> tuple[Plan, tuple[Row, ...]]:
    """The rows come largest first."""
    place, last = planned.peak_place, len(stages.stages) - 1
    known: dict[tuple[Pick, bool], tuple[Plan, list[Row], list[Row]]] = {}
    plans: list[Plan] = []
    rows: list[Row] = []
    for at, (stage, pick) in enumerate(zip(stages.stages, stages.picks(planned), strict=True)):
        if not (part := stage.part) or not pick:
            continue
        if (pick, at == last) not in known:
            limits = FASTEST if has_budget else AS_TAGGED
            plan = part.frontiers.describe(pick, part.frontiers.call, limits, is_guarded=False)
            known[pick, at == last] = plan, *_Reasons(pick, part, has_budget, last > 0, at == last).rows()
        plan, running, waiting = known[pick, at == last]
        own = [_placed(row, stages, planned, at, place) for row in (running if at == place else waiting)]
        rows += (replace(row, tensor=_renamed(row.tensor, stage)) for row in own)
        saved, repeated = (tuple(_renamed(x, stage) for x in each) for each in (plan.saved, plan.recomputed))
        plans.append(replace(plan, saved=saved, recomputed=repeated))
    at_peak = [row.tensor for row in rows for _ in range(row.at_peak)] if last else plans[0].at_peak
    plan = together(plans, planned.peak, planned.seconds / stages.fastest_seconds, at_peak)
    notes = *plan.notes, *([planned.remaking.note()] if planned.remaking else [])
    notes += (planned.offload_note(),) * (planned.host > 0)
    return replace(plan, notes=notes), tuple(sorted(_merged(rows), key=lambda row: -row.nbytes))


def _placed(row: Row, stages: Stages, planned: StepPlan, at: int, peak_place: int) -> Row:
    """At the peak, earlier stages hold what they saved, and later ones have left their gradients."""
    if at > peak_place:
        is_whole = stages.parallel.shards == 1 or not stages.stages[at].block
        stays = row.fate == "gradient" and not stages.parallel.optimizer_in_backward
        row = replace(row, at_peak=row.count * (stays and is_whole))
    leaves_with = at + (row.why == HANDED_ON)
    if row.fate == "saved" and planned.options[leaves_with].host:
        is_here = leaves_with + (not planned.options[leaves_with].waits) >= peak_place
        return replace(row, fate="offloaded", at_peak=row.at_peak * is_here)
    if row.why == HANDED_ON and (remaking := planned.remaking) and at in remaking.places:
        is_kept = at < min(peak_place, remaking.places[0] + remaking.slots)
        return replace(row, fate="recomputed", why="only a few blocks' outputs fit", at_peak=int(is_kept))
    return row


def _renamed(tensor: TensorInfo, stage: Stage) -> TensorInfo:
    traced = stage.part.block if stage.part else ""
    if traced == stage.block or not f"{tensor.module}.".startswith(f"{traced}."):
        return tensor
    return replace(tensor, module=stage.block + tensor.module.removeprefix(traced))


def _merged(rows: Iterable[Row]) -> list[Row]:
    alike: dict[tuple[TensorInfo, str, str], list[Row]] = {}
    for row in rows:
        alike.setdefault((row.tensor.in_any_layer(), row.fate, row.why), []).append(row)
    return [
        replace(
            same[0],
            tensor=folded([row.tensor for row in same]),
            count=sum(row.count for row in same),
            at_peak=sum(row.at_peak for row in same),
            repeat_seconds=sum(row.repeat_seconds for row in same),
        )
        for same in alike.values()
    ]


class _Reasons:
    def __init__(self, pick: Pick, part: Part, has_budget: bool, is_section: bool, is_last: bool) -> None:
        self.lifted, self.problem, self.has_budget = pick.lifted, pick.lifted.problem, has_budget
        self.is_last = is_last
        order, timeline = pick.schedule.order, pick.timeline
        self.runs = Counter(order)
        self.made = sorted(set(timeline.lives[:, 0].tolist()))
        self.saved = set(timeline.held_across(timeline.boundary))
        self.at_peak = Counter(timeline.at_peak())
        placeholders = self.lifted.joint.graph.find_nodes(op="placeholder")
        lasting = set(compress(placeholders, part.is_weight) if is_section else placeholders)
        self.gradients = {
            base_of(g) for node, g in self.lifted.facts.differentiated.items() if node in lasting
        }

    def rows(self) -> tuple[list[Row], list[Row]]:
        """At its own peak, and between its passes."""
        named = name_buffers(self.lifted, self.made)
        rows = {
            b: Row(info, *self.of(b), 1, self.at_peak[b], self.repeat_seconds(b)) for b, info in named.items()
        }
        waiting = (replace(row, at_peak=int(buffer in self.saved)) for buffer, row in rows.items())
        return _merged(rows.values()), _merged(waiting)

    def of(self, buffer: int) -> tuple[str, str]:
        kind, op = self.problem.buffers[buffer].kind, self.problem.producers[buffer]
        if kind is Kind.SNAPSHOT:
            return "saved", "the input may change before the backward"
        if kind is Kind.REPLAY_STATE:
            return "saved", "a repeat must draw the same numbers"
        if self.lifted.buffer_nodes[buffer] in self.gradients:
            return "gradient", "left for the optimizer"
        if kind is Kind.OUTPUT:
            return ("output", "returned to the caller") if self.is_last else ("saved", HANDED_ON)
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
