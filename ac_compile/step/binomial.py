"""Which values of a sequence to keep, when they are needed last first and only a few fit.

This is Griewank's binomial checkpointing. With s slots, and no value made more than r times, a sequence of
C(s + r, s) - 1 values can be served. The value that is being used takes a slot too.
"""

from __future__ import annotations

from functools import cache
from math import comb

MOST_RERUNS = 3
"""Of each value, on average. Past this, one slot less costs several more forwards."""


@cache
def kept_places(length: int, slots: int) -> tuple[int, ...]:
    """Counted from 1, while making `length` values in order. The last is among them."""
    places = [0]
    while left := length - places[-1]:
        places.append(places[-1] + _first_place(left, slots + 1 - len(places)))
    return tuple(places[1:])


def reruns(length: int, slots: int) -> int:
    """How many values are made again, after all have been made once."""
    times = _times(length, slots)
    return times * (length + 1) - comb(slots + times, slots + 1) - length


def fewest_slots(length: int) -> int:
    return next(slots for slots in range(1, length + 1) if reruns(length, slots) <= MOST_RERUNS * length)


def _first_place(length: int, slots: int) -> int:
    times = _times(length, slots)
    return max(length - _reach(slots - 1, times), _reach(slots, times - 2) + 1, 1)


def _times(length: int, slots: int) -> int:
    return next(times for times in range(length + 1) if _reach(slots, times) >= length)


def _reach(slots: int, times: int) -> int:
    return comb(slots + max(times, 0), slots) - 1
