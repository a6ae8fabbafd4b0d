"""A report as JSON's types. Sizes are in bytes."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .study import Study
from .tensors import Row
from .wording import notes, python_line


def as_data(study: Study, title: str) -> dict[str, Any]:
    plan, hardware = study.plan, study.hardware
    return {
        "model": title,
        "device": {"name": hardware.name, "memory": hardware.memory, "reserve": hardware.reserve},
        "estimate": not hardware.is_present,
        "fits": study.fits,
        "budget": plan.budget,
        "budget_asked": study.asked,
        "peak": plan.peak,
        "unplanned_peak": study.before.peak,
        "floor": study.floor,
        "slowdown": plan.slowdown,
        "largest_batch": study.largest_batch,
        "longest_seq": study.longest_seq,
        "rivals": [rival._asdict() for rival in study.rivals],
        "python": python_line(study),
        **asdict(study.held),
        "gradients": study.gradients,
        "gathered": study.gathered,
        "activations": study.activations,
        "total": study.total,
        "host": study.traffic.host,
        "copies": [copy._asdict() for copy in study.traffic.copies],
        "would_fit": asdict(study.remedies),
        "tiled": list(plan.tiled),
        "notes": notes(study),
        "curve": [point._asdict() for point in study.curve],
        "tensors": [_row(row) for row in study.rows],
        "memory_over_step": {"before": asdict(study.before), "after": asdict(study.after)},
    }


def _row(row: Row) -> dict[str, Any]:
    fields = asdict(row)
    return fields.pop("tensor") | fields
