"""What a run has come to. It is printed once, when the plans have settled."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..graph import Code
from ..graph.progress import say
from ..plan import format_bytes, printable
from ..step import Option, Segment, StepPlan, Uncompiled
from ..step.history import NEGLIGIBLE_SLOWDOWN
from ..watch.footprint import FORWARDS_IN_A_STEP
from .step import Step

SETTLED = 3
"""Steps in a row that were foreseen, and ran no new code."""
REPEATING = 1 + 1 / FORWARDS_IN_A_STEP
MOSTLY = 0.8
"""Of a forward. A plan that repeats this much counts as repeating the block."""


@dataclass(frozen=True)
class Summary:
    """Of a run under `compile`. All but `steps` and `peak` are for the largest batch so far.

    Attributes:
        budget: In bytes.
        steps: How many have ended.
        peak: The highest of any step, in bytes. It is worked out, and errs high.
        parts: How many blocks and compiled graphs a step has.
        recomputed: How many of them run their forward again in the backward.
        partly_recomputed: How many run some of it again.
        tiled: How many run a slice at a time.
        offloaded: How many keep their saved tensors on the host.
        host: The bytes that those take there.
        uncompiled: A dict from what runs uncompiled to the reason.
        time_over_checkpointing: An estimate that leaves out Python's time and what fusion gains.
    """

    budget: int | None
    steps: int
    peak: int
    parts: int
    recomputed: int
    partly_recomputed: int
    tiled: int
    offloaded: int
    host: int
    uncompiled: dict[str, str]
    time_over_checkpointing: float

    def __str__(self) -> str:
        counts = {
            "recomputed": self.recomputed,
            "partly recomputed": self.partly_recomputed,
            "tiled": self.tiled,
        }
        counts[f"offloaded to {format_bytes(self.host)} of host memory"] = self.offloaded
        done = ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "none recomputed"
        budget = "" if self.budget is None else f" of a budget of {format_bytes(self.budget)}"
        lines = [
            f"The peak up to step {self.steps} is {format_bytes(self.peak)}{budget}.",
            f"Blocks and graphs in the largest batch: {self.parts}, with {done}.",
            f"Its step is estimated at {self.time_over_checkpointing:.2f} times checkpointing's.",
            *(printable(f"Uncompiled: {what}, as {why}.") for what, why in self.uncompiled.items()),
        ]
        return "\n".join(lines)


class Summarizer:
    """For one run. It is shown each step that has been judged."""

    def __init__(self) -> None:
        self._steps = self._peak = self._steady = 0
        self._largest: tuple[int, StepPlan, dict[str, str], set[object]] | None = None
        self._codes: set[int] = set()
        self._has_spoken = False
        self.failures: dict[str, str] = {}

    def note(self, step: Step, ran: StepPlan) -> None:
        self._steps, self._peak = self._steps + 1, max(self._peak, ran.peak)
        # A step with no precedent runs the lowest plans, which says little of later ones.
        size = math.prod(set(step.sizes)) if step.is_foreseen and not step.segments.has_put_off else 0
        if self._largest is None or size >= self._largest[0]:
            with_blocks = {graph.whole for graph, _ in step.segments.layouts if graph.uncompiled.has_blocks}
            self._largest = size, ran, step.segments.uncompiled, with_blocks
        codes = {id(option.way.run) for option in ran.options if isinstance(option.way, Code)}
        self._steady = self._steady + 1 if size and codes <= self._codes else 0
        self._codes |= codes
        if self._steady == SETTLED and not self._has_spoken:
            self._has_spoken = True
            say(str(self.summary()))

    def summary(self) -> Summary | None:
        if self._largest is None:
            return None
        _, ran, uncompiled, with_blocks = self._largest
        parts = [pair for pair in zip(ran.outline.segments, ran.options, strict=True) if pair[1].way]
        slowdowns = [segment.offer.slowdown(option) for segment, option in parts]
        recomputed = sum(each >= 1 + MOSTLY * (REPEATING - 1) for each in slowdowns)
        checkpointed = sum(_if_checkpointed(segment, option, with_blocks) for segment, option in parts)
        return Summary(
            budget=ran.limit,
            steps=self._steps,
            peak=self._peak,
            parts=len(parts),
            recomputed=recomputed,
            partly_recomputed=sum(each > NEGLIGIBLE_SLOWDOWN for each in slowdowns) - recomputed,
            tiled=sum(isinstance(option.way, Code) and bool(option.way.plan.tiled) for _, option in parts),
            offloaded=sum(option.host > 0 for option in ran.options),
            host=ran.host,
            uncompiled=uncompiled | self.failures,
            time_over_checkpointing=ran.seconds / checkpointed if checkpointed else 1.0,
        )


def _if_checkpointed(segment: Segment, option: Option, with_blocks: set[object]) -> float:
    graph = getattr(segment.offer, "kind", None)
    has_blocks = (
        isinstance(option.way, Uncompiled) or graph in with_blocks or getattr(graph, "is_block", False)
    )
    return option.seconds / segment.offer.slowdown(option) * (REPEATING if has_blocks else 1)
