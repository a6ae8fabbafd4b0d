"""What was decided for one graph, in the user's terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

ROWS_SHOWN = 5


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor of the step, by the op, the module and the source line that make it."""

    op: str
    module: str
    source: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int

    def label(self) -> str:
        """Equal for the same tensor in different layers."""
        module = ".".join("*" if part.isdigit() else part for part in self.module.split("."))
        place = " ".join(filter(None, (module, self.source and f"({self.source})")))
        return f"{self.op} {self.dtype}{list(self.shape)} {place}".rstrip()


def tensor_table(tensors: Iterable[TensorInfo]) -> list[str]:
    """The largest few kinds of tensor, with equal layers folded into one row."""
    counts: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.label()] += 1
        totals[tensor.label()] += tensor.nbytes
    ranked = totals.most_common()
    rows = [f"  {format_bytes(size):>10} {counts[label]:>4} x {label}" for label, size in ranked[:ROWS_SHOWN]]
    if rest := ranked[ROWS_SHOWN:]:
        others = sum(counts[label] for label, _ in rest)
        rows.append(f"  {format_bytes(sum(size for _, size in rest)):>10} {others:>4} others")
    return rows


@dataclass(frozen=True, repr=False)
class Plan:
    peak: int
    """The most bytes held at once in one forward and backward."""
    budget: int | None
    """In bytes. None with no budget; for "min", the peak."""
    solve_seconds: float
    slowdown: float
    """The estimated step time, over that of the fastest step with unlimited memory."""
    saved: tuple[TensorInfo, ...]
    recomputed: tuple[TensorInfo, ...]
    """One entry for each repeat."""
    at_peak: tuple[TensorInfo, ...]
    tiled: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        budget = "no budget" if self.budget is None else f"budget {format_bytes(self.budget)}"
        lines = [
            f"Plan: peak {format_bytes(self.peak)}, {budget}, estimated time x{self.slowdown:.2f}, "
            f"solved in {self.solve_seconds:.1f} s"
        ]
        for title, tensors in (("saved", self.saved), ("recomputed", self.recomputed)):
            total = format_bytes(sum(tensor.nbytes for tensor in tensors))
            lines += [f"{title}: {len(tensors)} tensors, {total}", *tensor_table(tensors)]
        lines += [f"tiled: {region}" for region in self.tiled]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])
