"""Runs many random programs through the properties of test/test_random_programs.py.

By default they are programs on a batch, with tiling on: compared with eager's gradients and peak.
With --bitwise they are programs that write and draw, with aot_eager: equal to eager bit for bit.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
from functools import partial
from pathlib import Path

import torch
from hypothesis import Phase, given, seed
from hypothesis import strategies as st

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))
import batch_programs
import properties
from programs import programs


def run_batch(number: int, options: argparse.Namespace) -> tuple[int, list[str]]:
    """How many programs ran, and a line for each that failed."""
    torch.set_num_threads(1)
    if options.bitwise:
        check = partial(properties.check, device=options.device)
        arguments = st.tuples(programs, properties.budgets, st.booleans())
    else:
        check, arguments = batch_programs.check, st.tuples(batch_programs.cases, st.just(options.compiler))
    results: list[str] = []

    @seed(number)
    @properties.quick(options.batch, phases=[Phase.generate])
    @given(arguments)
    def run(drawn: tuple) -> None:
        try:
            check(*drawn)
            results.append("")
        except Exception as error:
            results.append(f"check{drawn}\n  {type(error).__name__}: {str(error)[:300]}")
        if len(results) == 1:
            gc.collect()
            gc.freeze()  # Each measurement collects garbage first, and torch alone is a million objects.

    run()
    return len(results), [*filter(None, results)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=50, help="programs from each seed")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--compiler", default="aot_eager", choices=["aot_eager", "inductor"])
    parser.add_argument("--bitwise", action="store_true")
    parser.add_argument("--device", default="cpu", help="for --bitwise")
    options = parser.parse_args()
    ran = failed = 0
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        seeds = range(options.seed, options.seed - (-options.programs // options.batch))
        for count, failures in pool.imap_unordered(partial(run_batch, options=options), seeds):
            ran, failed = ran + count, failed + len(failures)
            print(*failures, f"{ran} programs, {failed} failed", sep="\n", flush=True)
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
