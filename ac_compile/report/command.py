"""`ac-compile plan`: will this training step fit?"""

from __future__ import annotations

import argparse
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ..cost.hardware import find_hardware
from ..plan import format_bytes, printable
from .capture import Progress
from .hub import from_transformers
from .options import OPTIMIZERS, parser
from .report import Report
from .study import Question, Study, study
from .subject import Subject, Wanted, from_function, names_function

FITS, DOES_NOT_FIT, BAD_INPUT, FAULT, INTERRUPTED = 0, 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parser().parse_args(argv)
        _check_outputs(options)
        report = _plan(options)
        _deliver(report, options)
    except (ValueError, OSError) as error:
        print(f"ac-compile: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python's own exit code for this would read as "does not fit".
        traceback.print_exc()
        return FAULT
    return FITS if report.fits else DOES_NOT_FIT


def _check_outputs(options: argparse.Namespace) -> None:
    model = Path(
        options.model.rpartition(":")[0] if names_function(options.model) else options.model
    ).expanduser()
    taken = {model.resolve(): "the model", (model / "config.json").resolve(): "the model's config"}
    for flag, path in (("--html", options.html), ("--json", options.json)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise ValueError(
                f"{flag} {str(path)!r} would overwrite {taken[path.resolve()]}. Use another name."
            )
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{flag} {str(path)!r} may not be written. Use another place.")
        taken[path.resolve()] = f"the file of {flag}"


def _plan(options: argparse.Namespace) -> Report:
    find_hardware(options.device)  # A typo here should not wait for the model.
    progress, wanted = _progress(options.quiet), Wanted(options.batch, options.seq, options.dtype)
    with ExitStack() as stack:
        if names_function(options.model):
            subject = stack.enter_context(from_function(options.model, wanted))
        else:
            subject = from_transformers(options.model, wanted)
        question = _question(options, subject)
        if options.autocast:
            stack.enter_context(torch.autocast(question.hardware.traced_on.type, options.autocast))
        found = study(subject.step, question, progress)
    notes = (*found.plan.notes, *subject.notes, *_optimizer_notes(found, options.optimizer))
    return Report(replace(found, plan=replace(found.plan, notes=notes)), subject.title)


def _question(options: argparse.Namespace, subject: Subject) -> Question:
    def state_bytes(weight: torch.Tensor) -> int:
        return weight.numel() * OPTIMIZERS[options.optimizer](weight.element_size())

    hardware = find_hardware(options.device, subject.step.device())
    hardware = replace(hardware, memory=options.memory or hardware.memory)
    return Question(options.budget, hardware, state_bytes, subject.batch)


def _optimizer_notes(found: Study, optimizer: str) -> Iterator[str]:
    # torch's default for Adam on a GPU takes the square root of every second moment at once.
    temporaries = found.held.optimizer // 2
    is_tight = found.room is not None and found.gradients + temporaries > found.room
    if optimizer == "adamw" and found.hardware.profile.is_gpu and found.fits and is_tight:
        yield f"pass fused=True to AdamW: its default update needs {format_bytes(temporaries)} more than this"


def _progress(quiet: bool) -> Progress:
    start = time.monotonic()

    def show(stage: str) -> None:
        if not quiet:
            print(f"[{time.monotonic() - start:3.0f} s] {stage}", file=sys.stderr, flush=True)

    return show


def _deliver(report: Report, options: argparse.Namespace) -> None:
    """The text is shown even if a file cannot be written, and the files are written even if it cannot."""
    try:
        if options.html:
            report.to_html(options.html)
        if options.json:
            report.to_json(options.json)
    finally:
        encoding = sys.stdout.encoding or "utf-8"
        print(str(report).encode(encoding, "backslashreplace").decode(encoding))
