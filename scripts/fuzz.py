"""Runs many random programs through the property of test/test_random_programs.py.

python scripts/fuzz.py [--programs 5000] [--jobs 2] [--device cuda]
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
from programs import programs
from properties import budgets, check, quick

BATCH = 50


def run_batch(number: int, device: str) -> tuple[int, list[str]]:
    """How many programs ran, and a line for each that failed."""
    torch.set_num_threads(1)
    gc.collect()
    gc.freeze()  # Each measurement collects garbage first, and torch alone is a million objects.
    results: list[str] = []

    @seed(number)
    @quick(BATCH, phases=[Phase.generate])
    @given(programs, budgets, st.booleans())
    def run(statements: tuple, budget: str | None, tagged: bool) -> None:
        try:
            check(statements, budget, tagged, device)
            results.append("")
        except Exception as error:
            results.append(
                f"check({statements}, {budget!r}, {tagged})\n  {type(error).__name__}: {str(error)[:300]}"
            )

    run()
    return len(results), [*filter(None, results)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    ran = failed = 0
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        batches = range(-(-options.programs // BATCH))
        for count, failures in pool.imap_unordered(partial(run_batch, device=options.device), batches):
            ran, failed = ran + count, failed + len(failures)
            print(*failures, f"{ran} programs, {failed} failed", sep="\n", flush=True)
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
