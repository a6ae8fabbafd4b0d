"""A report as JSON's types. Sizes are in bytes."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .study import Study
from .tensors import Row
from .wording import notes, python_line

KEYS = {
    "model": "Its name and settings",
    "device": "`name`, `memory`, and the `reserve` that is kept free",
    "estimate": "Whether the device is absent",
    "fits, budget, peak, floor, weights, gradients, activations, host, longest_seq": "As in `Report`",
    "curve, rivals": "The same, as lists of objects",
    "slowdown, tiled, notes": "As in `Plan`",
    "budget_asked": "Before it was cut to what the device has left",
    "unplanned_peak": "With no budget and no checkpointing",
    "largest_batch": "The largest that fits, or `null`",
    "python": "The line that trains on this plan, or `null` if the step does not fit",
    "would_fit": "`offload`, `gpus` and `card`, each enough by itself, or `null`",
    "optimizer, inputs, accumulated, buckets": "What is held outside the budget",
    "gathered": "The weights that FSDP has gathered at the peak",
    "total": "All that is on the device at the peak",
    "tensors": "A `Plan`'s tensor fields, with `fate`, `why`, `count`, `at_peak` and `repeat_seconds`",
    "memory_over_step": "`before` and `after` planning, each with `times`, `heights` and `forward_ends`",
    "copies": "Of offload, each with `start`, `end`, `nbytes` and `to_host`",
}
"""What the reference says of each key. Times are in units of the fastest step."""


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
