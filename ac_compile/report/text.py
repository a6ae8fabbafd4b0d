"""A report for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from ..plan import ROWS_SHOWN, format_bytes, printable, table_row, tensor_table
from . import wording
from .study import Study
from .tensors import Row

BAR_WIDTH = 30


def as_text(study: Study, title: str) -> str:
    offloaded = [row for row in study.rows if row.fate == "offloaded"]
    sections = [
        [wording.heading(study, title), *wording.verdict(study)],
        [f"  {line}"] if (line := wording.python_line(study)) else [],
        _rivals(study),
        _memory(study),
        [f"Held at the step's peak of {format_bytes(study.plan.peak)}", *tensor_table(study.plan.at_peak)],
        _tensors("Saved for the backward", [row for row in study.rows if row.fate == "saved"]),
        _tensors("Offloaded to the host", offloaded) if offloaded else [],
        _tensors("Recomputed", [row for row in study.rows if row.fate == "recomputed"]),
        _tiled(study),
        _curve(study),
        [f"Note: {note}." for note in wording.notes(study)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _rivals(study: Study) -> list[str]:
    rows = map(wording.rival_cells, study.rivals)
    return [
        "The step's peak and time, by method",
        *(f"  {peak:>10}  {time}  {fits:<13} {name}" for name, peak, time, fits in rows),
    ]


def _memory(study: Study) -> list[str]:
    lines = (
        f"  {format_bytes(entry.nbytes):>10}  {entry.name:<13}{entry.remark}".rstrip()
        for entry in (*wording.ledger(study), wording.total(study))
    )
    return ["Memory at the peak", *lines]


def _tensors(title: str, rows: Sequence[Row]) -> list[str]:
    if not rows:
        return [f"{title}: nothing"]
    lines = [
        table_row(row.nbytes, row.count, f"x {row.tensor.label()}: {row.why}") for row in rows[:ROWS_SHOWN]
    ]
    if rest := rows[ROWS_SHOWN:]:
        lines.append(table_row(sum(row.nbytes for row in rest), sum(row.count for row in rest), "others"))
    return [f"{title}: {format_bytes(sum(row.nbytes for row in rows))}", *lines]


def _tiled(study: Study) -> list[str]:
    regions = [f"  {region}" for region in study.plan.tiled]
    return [f"Tiled: {wording.why_tiled(study)}", *regions] if regions else []


def _curve(study: Study) -> list[str]:
    lines = [f"Step time against budget (unplanned, the step peaks at {format_bytes(study.before.peak)})"]
    for point in study.curve:
        bar = "#" * max(round(BAR_WIDTH * point.peak / max(study.curve[0].peak, 1)), 1)
        marks = [
            name
            for name, peak in (("this plan", study.plan.peak), ("floor", study.floor))
            if peak == point.peak
        ]
        line = (
            f"  {format_bytes(point.peak):>10}  {wording.slowdown(point.slowdown)}  {bar} {', '.join(marks)}"
        )
        lines.append(line.rstrip())
    return lines
