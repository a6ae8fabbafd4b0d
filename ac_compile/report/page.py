"""A report as one HTML file. Text from the user's program gets in only through `_escaped`."""

from __future__ import annotations

import html
from collections.abc import Iterable
from importlib import resources
from string import Template

from ..plan import format_bytes, printable
from . import wording
from .charts import curve_chart, host_chart, memory_chart
from .rivals import Rival
from .study import Study
from .tensors import Row


def as_page(study: Study, title: str) -> str:
    plan, total = study.plan, wording.total(study)
    answer, *qualifiers = wording.verdict(study)
    entries = [entry for entry in wording.ledger(study) if entry.nbytes or entry.remark]
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        heading=_escaped(wording.heading(study, title)),
        outcome="fits" if study.fits else "misses",
        answer=_escaped(answer),
        qualifiers=_escaped(" ".join(qualifiers)),
        python=f'<pre id="python">{_escaped(line)}</pre>' if (line := wording.python_line(study)) else "",
        rivals="".join(map(_rival_row, study.rivals)),
        total=_escaped(f"{format_bytes(total.nbytes)} {total.remark}"),
        bar=_bar(entries, (study.hardware.memory or 0) - total.nbytes),
        ledger="".join(map(_ledger_item, entries)),
        before=format_bytes(study.before.peak),
        after=format_bytes(plan.peak),
        budget=""
        if plan.budget is None
        else f'<li class="budget">budget <b>{format_bytes(plan.budget)}</b></li>',
        slowdown=wording.slowdown(plan.slowdown),
        floor=format_bytes(study.floor),
        memory_chart=memory_chart(study),
        curve_chart=curve_chart(study),
        host=_host(study),
        tiled=_list(f"Tiled: {wording.why_tiled(study)}", plan.tiled),
        fates="".join(f"<option>{fate}</option>" for fate in sorted({row.fate for row in study.rows})),
        rows="\n".join(map(_table_row, sorted(study.rows, key=lambda row: -row.peak_bytes))),
        notes=_list("Notes", wording.notes(study)),
    )


def _host(study: Study) -> str:
    if not study.traffic.host:
        return ""
    key = (
        f'<li class="after">in use <b>{format_bytes(study.traffic.host)}</b></li>'
        f'<li class="copy">copies, at <b>{study.hardware.profile.link / 1e9:g} GB/s</b></li>'
    )
    return (
        f'<section><h2>Host memory over the step</h2><ul class="key">{key}</ul>{host_chart(study)}</section>'
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _bar(entries: list[wording.Entry], free: int) -> str:
    parts = [*((entry.name, entry.nbytes) for entry in entries), ("free", max(free, 0))]
    return "".join(f'<span class="{name}" style="flex:{size}"></span>' for name, size in parts if size)


def _ledger_item(entry: wording.Entry) -> str:
    remark = f" ({entry.remark})" if entry.remark else ""
    return f'<li class="{entry.name}">{entry.name} <b>{format_bytes(entry.nbytes)}</b>{remark}</li>'


def _rival_row(rival: Rival) -> str:
    cells = zip(
        wording.rival_cells(rival), ("", "number", "number", "fits" if rival.fits else "misses"), strict=True
    )
    spans = (f'<span role="cell" class="{style}">{text}</span>' for text, style in cells)
    return f'<div role="row">{"".join(spans)}</div>'


def _list(title: str, items: Iterable[str]) -> str:
    listed = "".join(f"<li>{_escaped(item)}</li>" for item in items)
    return f"<section><h2>{title}</h2><ul>{listed}</ul></section>" if listed else ""


def _table_row(row: Row) -> str:
    tensor, at_peak = row.tensor, row.peak_bytes
    words = tensor.module, tensor.op, tensor.source, f"{tensor.dtype}{list(tensor.shape)}"
    numbers = (
        (row.count, str(row.count)),
        (row.nbytes, format_bytes(row.nbytes)),
        (at_peak, format_bytes(at_peak) if at_peak else ""),
        (row.repeat_seconds, f"{1000 * row.repeat_seconds:.2f} ms" if row.repeat_seconds else ""),
    )
    cells = [f"<td>{_escaped(word)}</td>" for word in words]
    cells += (f'<td data-value="{value}">{shown}</td>' for value, shown in numbers)
    cells += f'<td class="{row.fate}">{row.fate}</td>', f"<td>{row.why}</td>"
    return f'<tr data-fate="{row.fate}">{"".join(cells)}</tr>'
