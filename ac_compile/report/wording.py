"""The sentences and the sums that the text and the page share."""

from __future__ import annotations

from typing import NamedTuple

from ..budget import fits
from ..plan import format_bytes
from .rivals import Rival
from .study import Study

NEAR_FLOOR = 2
"""Times the floor. That is well above the floor's error in bench_explain.py, as other models may be worse."""
_UNITS = ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)


class Entry(NamedTuple):
    name: str
    nbytes: int
    remark: str = ""


def heading(study: Study, title: str) -> str:
    absent = "" if study.hardware.is_present else " (an estimate: that device is not in this machine)"
    return f"{title} on {'each ' * (study.question.parallel.gpus > 1)}{study.hardware.name}{absent}"


def verdict(study: Study) -> list[str]:
    """The answer first, then what qualifies it."""
    sentences = [_fits(study) if study.fits else _does_not_fit(study)]
    budget = study.plan.budget
    if budget and budget != study.asked:
        asked = f", which is less than the {format_bytes(study.asked)} asked for" if study.asked else ""
        sentences.append(f"The budget is what the device has left for the step{asked}.")
    if study.largest_batch:
        sentences.append(f"The largest batch that fits is about {study.largest_batch}.")
    elif study.largest_batch == 0:
        sentences.append("No batch fits.")
    return sentences + _longest(study) + _remedies(study)


def _remedies(study: Study) -> list[str]:
    found = study.remedies
    ways = [
        f"with {_shortly(found.offload)} of offload" if found.offload else "",
        f"on {found.gpus} of these under FSDP" if found.gpus else "",
        f"on one {found.card}" if found.card else "",
    ]
    return [f"As it is, it would fit {', or '.join(filter(None, ways))}."] if any(ways) else []


def _shortly(nbytes: int) -> str:
    return next(f"{nbytes // unit}{name}" for name, unit in _UNITS if nbytes % unit == 0)


def _longest(study: Study) -> list[str]:
    if not (longest := study.longest_in_memory):
        return []
    if study.longest_seq == longest:
        return [f"The longest sequence that fits is about {longest:,} tokens."]
    return [f"All {study.longest_seq:,} positions of the config fit. Memory would allow about {longest:,}."]


def python_line(study: Study) -> str | None:
    """With the shortest budget that admits this plan, and is within its own. None if it does not fit."""
    if not study.fits:
        return None
    plan, parallel, arguments = study.plan, study.question.parallel, ["model"]
    if plan.budget is not None:
        sizes = ((plan.budget // unit, unit, name) for name, unit in _UNITS)
        arguments.append(
            next(f'"{count}{name}"' for count, unit, name in sizes if count * unit >= plan.peak and count)
        )
    if study.traffic.host:
        arguments.append(f'offload="{_shortly(study.question.offload)}"')
    call = f"ac_compile.compile({', '.join(arguments + ['loss_only=True'] * study.question.loss_only)})"
    if parallel.shards > 1:
        return f"model = {call}  # After fully_shard on each block and on the model."
    if parallel.gpus == 1:
        return f"model = {call}"
    # Each of the graphs that DDP would split it into holds its inputs.
    unsplit = "torch._dynamo.config.optimize_ddp = False; " * study.is_one_graph
    return f"{unsplit}model = {call}  # Before DistributedDataParallel."


def rival_cells(rival: Rival) -> tuple[str, str, str, str]:
    return (
        rival.name,
        format_bytes(rival.peak),
        slowdown(rival.slowdown),
        "fits" if rival.fits else "does not fit",
    )


def _fits(study: Study) -> str:
    plan = study.plan
    time = f"at {slowdown(plan.slowdown)} the time of the fastest step"
    if plan.budget is not None:
        within = f"within its budget of {format_bytes(plan.budget)}"
        return f"Fits: the step peaks at {format_bytes(plan.peak)}, {within}, {time}."
    lead = "With no budget," if study.room is None else "Fits: with no budget,"
    return f"{lead} the step peaks at {format_bytes(plan.peak)}, {time}."


def _does_not_fit(study: Study) -> str:
    plan, room = study.plan, study.room
    floor = f"the lowest peak found is {format_bytes(study.floor)} ({study.floor} bytes)"
    if room is not None and room <= 0:
        usable = format_bytes(room + study.held.total)
        return f"Does not fit: {format_bytes(study.held.total)} are held before the step, of {usable} usable."
    if plan.budget is not None and not fits(plan.peak, plan.budget):
        return f"Does not fit: the budget is {format_bytes(plan.budget)}, and {floor}."
    left = f"the step peaks at {format_bytes(plan.peak)}, and the device has {format_bytes(room or 0)} left"
    if not fits(study.floor, room):
        return f"Does not fit: {left}; {floor}."
    return f"Does not fit as planned: {left}. It would with a budget of that or less."


def ledger(study: Study) -> list[Entry]:
    """What the device holds at the peak. The entries add up to the total."""
    held = study.held
    entries = [
        Entry("weights", held.weights),
        Entry("optimizer", held.optimizer),
        Entry("inputs", held.inputs),
        Entry("accumulated", held.accumulated, "the gradients of earlier micro-steps"),
        Entry("buckets", held.buckets, "DDP's copy of the gradients"),
        Entry("gathered", study.gathered, "FSDP's whole layers and buffers"),
        Entry("gradients", study.gradients_at_peak, f"{format_bytes(study.gradients)} when the step ends"),
        Entry("activations", study.activations, "with temporaries"),
    ]
    return [
        entry
        for entry in entries
        if entry.nbytes or entry.name in ("weights", "inputs", "gradients", "activations")
    ]


def total(study: Study) -> Entry:
    memory, reserve = study.hardware.memory, study.hardware.reserve
    remark = f"of {format_bytes(memory)}" if memory else ""
    return Entry(
        "total", study.total, remark + (f", with {format_bytes(reserve)} kept free" if reserve else "")
    )


def notes(study: Study) -> list[str]:
    found = list(study.plan.notes)
    is_near = study.plan.tiled and (study.plan.budget or 0) < NEAR_FLOOR * study.floor
    if study.fits and is_near and not study.hardware.is_present:
        found.append(
            "this plan is tiled and near the floor, where Inductor's code can need more than was "
            "planned, so compile it to be sure that it fits"
        )
    rows, may_loop = study.question.batch or 1, study.question.parallel.shards == 1
    if not study.fits and not study.is_one_graph and may_loop and rows > 1:
        found.append(
            "compile may go lower by running the batch a row at a time, which is not planned here for a "
            f"deep model: a batch of 1 with {rows} accumulated micro-steps shows about how low"
        )
    if study.hardware.is_priced_as_another:
        found.append(
            f"{study.hardware.name} is not a card that is known here, so its speed and its link to the host "
            f"are taken to be those of the {study.hardware.profile.name}. Its memory is its own"
        )
    if study.question.parallel.optimizer_in_backward:
        found.append("the optimizer is taken to need no temporaries, as with fused=True")
    if not study.hardware.is_present:
        found.append("sizes and times are estimates for that device, and kernels' scratch space is left out")
    return found


def why_tiled(study: Study) -> str:
    reason = "is the fastest way found to meet the budget" if study.fits else "gives the lowest peak found"
    return f"running these a slice at a time {reason}"


def slowdown(ratio: float) -> str:
    return f"x{ratio:.2f}"
