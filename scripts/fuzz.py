"""Runs many different random programs through the properties of test/test_random_programs.py.

By default they are programs on a batch, with tiling on: compared with eager's gradients and peak.
With --bitwise they are programs that write and draw, with aot_eager: equal to eager bit for bit.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import multiprocessing
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from hypothesis import Phase, given, seed
from hypothesis import strategies as st

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))
import batch_programs
import properties
from programs import programs

DRAWS_PER_SEED = 50
"""Later draws from one seed are mostly small changes to earlier ones."""
BATCH = 10
PATIENCE = 300
"""Seconds of processor time for one program. torch's symbolic sizes can grow exponentially in a chain."""


def distinct(arguments: st.SearchStrategy[tuple], count: int, first_seed: int) -> list[tuple]:
    """Hypothesis favours simple programs, so over many seeds it draws some again and again."""
    found: dict[str, tuple] = {}

    def note(drawn: tuple) -> None:
        found.setdefault(repr(drawn), drawn)

    briefly = properties.quick(DRAWS_PER_SEED, phases=[Phase.generate])
    for number in itertools.count(first_seed):
        seed(number)(briefly(given(arguments)(note)))()
        if len(found) >= count:
            break
    return list(found.values())[:count]


def give_up(*_: object) -> None:
    raise TimeoutError(f"it did not finish in {PATIENCE} s")


def run_batch(check: Callable[..., object], batch: list[tuple]) -> tuple[int, list[str]]:
    """How many programs ran, and a line for each that failed."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGVTALRM, give_up)
    failures = []
    for drawn in batch:
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE, PATIENCE)
        try:
            check(*drawn)
        except Exception as error:
            failures.append(f"check{drawn}\n  {type(error).__name__}: {str(error)[:300]}")
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    gc.collect()
    gc.freeze()  # Each measurement collects garbage first, and torch alone is a million objects.
    return len(batch), failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--compiler", default="aot_eager", choices=["aot_eager", "inductor"])
    parser.add_argument("--bitwise", action="store_true")
    parser.add_argument("--device", default="cpu", help="for --bitwise")
    options = parser.parse_args()
    if options.bitwise:
        check = partial(properties.check, device=options.device)
        arguments = st.tuples(programs, properties.budgets, st.booleans())
    else:
        check, arguments = batch_programs.check, st.tuples(batch_programs.cases, st.just(options.compiler))
    drawn = distinct(arguments, options.programs, options.seed)
    batches = [drawn[start : start + BATCH] for start in range(0, len(drawn), BATCH)]
    ran = failed = 0
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for count, failures in pool.imap_unordered(partial(run_batch, check), batches):
            ran, failed = ran + count, failed + len(failures)
            print(*failures, f"{ran} programs, {failed} failed", sep="\n", flush=True)
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
