"""Sizes in steps, so that one plan or one measurement serves its neighbours too."""

from __future__ import annotations

RUNGS = 2
"""Sizes that a plan may be made for, in each doubling. Few, as looking at one means lifting the graph."""


def rounded(size: int, rungs: int = RUNGS, *, up: bool = True) -> int:
    """To a ladder with this many rungs from one power of two to the next: with 2, to 64, 96, 128, 192."""
    rung = max((1 << max(size.bit_length() - 1, 0)) // rungs, 1)
    return (size + up * (rung - 1)) // rung * rung
