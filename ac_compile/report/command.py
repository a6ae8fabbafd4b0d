"""`ac-compile plan`: will this training step fit?"""

from __future__ import annotations

import argparse
import atexit
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import torch

from ..cost.hardware import find_hardware
from ..lasting import no_full_collections
from ..plan import format_bytes, printable
from .adapters import Tuning, adapted
from .capture import Progress
from .holdings import Parallel
from .hub import from_transformers
from .options import OPTIMIZERS, parser
from .report import Report
from .study import Question, Study, study
from .subject import Subject, Wanted, from_function, names_function, titled

FITS, DOES_NOT_FIT, BAD_INPUT, FAULT, INTERRUPTED = 0, 1, 2, 3, 130


def console_script() -> int:
    """Ends the process as soon as all is written. Freeing the graphs would take a tenth of its time."""
    with no_full_collections:
        code = main()
        if any(map(names_function, sys.argv[1:])):  # The user's code may have files to flush.
            return code
        atexit._run_exitfuncs()  # They stop Inductor's workers, and remove temporary files.
        os._exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parser().parse_args(argv)
        _check_outputs(options)
        with no_full_collections:
            report = _plan(options)
            _deliver(report, options)
    except (ValueError, OSError) as error:
        _write(sys.stderr, f"ac-compile: {printable(' '.join(str(error).split()))}\n")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python's own exit code for this would read as "does not fit".
        _write(sys.stderr, traceback.format_exc())
        return FAULT
    finally:
        # What others wrote, such as the help, would else meet a closed pipe as the interpreter ends.
        for stream in (sys.stdout, sys.stderr):
            _write(stream, "")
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
    # A typo in these should not wait for the model.
    find_hardware(options.device)
    tuning = Tuning.of(options.lora, options.lora_targets, options.quantize)
    parallel = Parallel.of(options.gpus, options.strategy, options.accumulate, options.optimizer_in_backward)
    progress, wanted = _progress(options.quiet), Wanted(options.batch, options.seq, options.dtype)
    with ExitStack() as stack:
        if names_function(options.model):
            subject = stack.enter_context(from_function(options.model, wanted))
        else:
            subject = from_transformers(options.model, wanted)
        if tuning.quantize in (None, subject.quantization.quantize):
            tuning = replace(subject.quantization, lora=tuning.lora, targets=tuning.targets)
        question = _question(options, subject, parallel)
        if options.autocast:
            stack.enter_context(torch.autocast(question.hardware.traced_on.type, options.autocast))
        found = study(adapted(subject.step, tuning), question, progress)
    notes = (
        *found.plan.notes,
        *subject.notes,
        *tuning.notes(subject.step),
        *_optimizer_notes(found, options.optimizer),
    )
    title = titled(subject.name, *subject.words, *tuning.words(), *parallel.words())
    return Report(replace(found, plan=replace(found.plan, notes=notes)), title)


def _question(options: argparse.Namespace, subject: Subject, parallel: Parallel) -> Question:
    hardware, tokens = find_hardware(options.device, subject.step.device()), subject.step.tokens()
    return Question(
        options.budget,
        replace(hardware, memory=options.memory or hardware.memory),
        parallel,
        OPTIMIZERS[options.optimizer],
        subject.batch,
        None if tokens is None else tokens.shape[1],
        subject.positions,
        subject.loss_only,
        options.offload,
    )


def _optimizer_notes(found: Study, optimizer: str) -> Iterator[str]:
    # torch's default for Adam on a GPU takes the square root of every second moment at once.
    temporaries = found.held.optimizer // 2
    is_tight = found.room is not None and found.gradients + temporaries > found.room
    is_tight &= not found.question.parallel.optimizer_in_backward
    if optimizer == "adamw" and found.hardware.profile.is_gpu and found.fits and is_tight:
        yield f"pass fused=True to AdamW: its default update needs {format_bytes(temporaries)} more than this"


def _progress(quiet: bool) -> Progress:
    start = time.monotonic()

    def show(stage: str) -> None:
        if not quiet:
            _write(sys.stderr, f"[{time.monotonic() - start:3.0f} s] {stage}\n")

    return show


def _deliver(report: Report, options: argparse.Namespace) -> None:
    """The text is shown even if a file cannot be written, and the files are written even if it cannot."""
    try:
        if options.html:
            report.to_html(options.html)
        if options.json:
            report.to_json(options.json)
    finally:
        _write(sys.stdout, f"{report}\n")


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has had enough, as `head` has, is no error: the rest is thrown away."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
