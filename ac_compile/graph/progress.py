"""Tells of a long wait on standard error, in whole lines, so that it reads well in a log file too.

Planning and compiling block for minutes, so a thread prints what they last said. Waits that follow each other
closely are one wait, and a short one prints nothing.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import distributed as dist

SWITCH = "AC_COMPILE_PROGRESS"
STAGES = TRACING, PLANNING, FORWARD, BACKWARD = (
    "tracing",
    "planning",
    "compiling the forward",
    "compiling the backward",
)
QUIET, REPEAT_AFTER, NEW_WAIT_AFTER, LOOK_EVERY = 5.0, 30.0, 15.0, 0.25
"""Seconds: between two lines, between two that say the same, between two waits, and between two looks."""


class Progress:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subject = self._stage = self._printed = ""
        self._began = self._printed_at = self._ended = -float("inf")

    @contextmanager
    def waiting(self, subject: str, stage: str) -> Iterator[None]:
        """Inside another wait, or beside one, it says nothing."""
        if not subject or not _is_wanted() or not self._lock.acquire(blocking=False):
            yield
            return
        if (now := time.monotonic()) - self._ended > NEW_WAIT_AFTER:
            self._began = self._printed_at = now
        self._subject, self._stage, self._printed, done = subject, stage, "", threading.Event()
        (printer := threading.Thread(target=self._print_until, args=(done,), daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            printer.join()
            if self._printed:
                self._print(f"{subject}: done")
            self._ended = time.monotonic()
            self._lock.release()

    def reach(self, stage: str) -> None:
        self._stage = stage

    def _print_until(self, done: threading.Event) -> None:
        while not done.wait(LOOK_EVERY):
            line = f"{self._subject}: {self._stage} ({STAGES.index(self._stage) + 1} of {len(STAGES)})"
            if time.monotonic() - self._printed_at >= (REPEAT_AFTER if line == self._printed else QUIET):
                self._print(line)

    def _print(self, line: str) -> None:
        self._printed, self._printed_at = line, time.monotonic()
        print(f"[ac_compile {self._printed_at - self._began:3.0f} s] {line}", file=sys.stderr, flush=True)


def say(text: str) -> None:
    if _is_wanted():
        print("\n".join(f"[ac_compile] {line}" for line in text.splitlines()), file=sys.stderr, flush=True)


def _is_wanted() -> bool:
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return not rank and os.environ.get(SWITCH, "").strip().lower() not in ("0", "false", "no", "off")


progress = Progress()
