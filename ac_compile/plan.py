"""What was decided for one graph, in the user's terms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

ROWS_SHOWN = 5  # So that an error with its table fits on a screen.
RUNS_LISTED = 3  # Layers more scattered than this are written "*".


def format_bytes(count: int) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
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

    def in_any_layer(self) -> TensorInfo:
        """Equal for the same tensor in different layers."""
        return replace(self, module=".".join("*" if p.isdecimal() else p for p in self.module.split(".")))

    def label(self) -> str:
        place = " ".join(filter(None, (self.module, self.source and f"({self.source})")))
        form = self.dtype and f"{self.dtype}{list(self.shape)}"
        return printable(" ".join(filter(None, (self.op, form, place))))


def printable(text: str) -> str:
    """A name from the user's program must not move a terminal's cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def folded(tensors: Sequence[TensorInfo]) -> TensorInfo:
    """One entry for the same tensor in several layers, which it lists: "layers.{0-3,7}.mlp"."""
    places = zip(*(tensor.module.split(".") for tensor in tensors), strict=True)
    return replace(tensors[0], module=".".join(_numbers(set(parts)) for parts in places))


def _numbers(parts: set[str]) -> str:
    if len(parts) == 1:
        return parts.pop()
    numbers = sorted(map(int, parts))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    listed = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{listed}}}" if len(runs) <= RUNS_LISTED else "*"


def tensor_table(tensors: Iterable[TensorInfo]) -> list[str]:
    """The largest few kinds of tensor, with equal layers folded into one row."""
    kinds: dict[TensorInfo, list[TensorInfo]] = {}
    for tensor in tensors:
        kinds.setdefault(tensor.in_any_layer(), []).append(tensor)
    ranked = sorted(kinds.values(), key=lambda kind: -total_bytes(kind))
    rows = [table_row(total_bytes(k), len(k), f"x {folded(k).label()}") for k in ranked[:ROWS_SHOWN]]
    if others := [tensor for kind in ranked[ROWS_SHOWN:] for tensor in kind]:
        rows.append(table_row(total_bytes(others), len(others), "others"))
    return rows


def table_row(nbytes: int, count: int, what: str) -> str:
    return f"  {format_bytes(nbytes):>10} {count:>4} {what}"


def total_bytes(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@dataclass(frozen=True, repr=False)
class Plan:
    """What was decided for one graph. It prints as a table.

    Attributes:
        peak: The most bytes held at once in its forward and backward.
        budget: In bytes, or `None`. For `"min"`, the peak.
        solve_seconds: The time that planning took.
        slowdown: The estimated step time, over that with unlimited memory.
        saved: Tensors, largest first, each with `op`, `module`, `source`, `shape`, `dtype` and `nbytes`.
        recomputed: The same, once for each recomputation.
        at_peak: The same, for those that are held at the peak.
        tiled: A line for each part that runs a slice at a time.
        notes: The sizes that the peak holds for, what was assumed, and the whole step's peak.
    """

    peak: int
    budget: int | None
    solve_seconds: float
    slowdown: float
    saved: tuple[TensorInfo, ...]
    recomputed: tuple[TensorInfo, ...]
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
            total = format_bytes(total_bytes(tensors))
            lines += [f"{title}: {len(tensors)} tensors, {total}", *tensor_table(tensors)]
        lines += [f"tiled: {printable(region)}" for region in self.tiled]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def together(plans: Sequence[Plan], peak: int, slowdown: float, at_peak: Iterable[TensorInfo]) -> Plan:
    """For graphs that run as one."""

    def largest_first(groups: Iterable[Iterable[TensorInfo]]) -> tuple[TensorInfo, ...]:
        return tuple(sorted(chain.from_iterable(groups), key=lambda tensor: -tensor.nbytes))

    return Plan(
        peak=peak,
        budget=None,
        solve_seconds=sum({plan.solve_seconds for plan in plans}),
        slowdown=slowdown,
        saved=largest_first(plan.saved for plan in plans),
        recomputed=largest_first(plan.recomputed for plan in plans),
        at_peak=largest_first([at_peak]),
        tiled=tuple(dict.fromkeys(region for plan in plans for region in plan.tiled)),
        notes=tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )


NOTHING = Plan(0, None, 0.0, 1.0, (), (), ())
"""For what has no plan: eager code, and a graph with no backward."""
