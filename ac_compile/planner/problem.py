"""What the planner is asked: ops and the buffers between them, with no trace of torch."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Kind(enum.IntEnum):
    """How long a buffer lives."""

    TEMPORARY = 0
    """From the run that writes it to the last run that reads that result."""
    OUTPUT = 1
    """As a temporary, but the result that the forward returns stays to the end."""
    SNAPSHOT = 2
    """A copy of an input. It exists only if the backward reads it."""
    REPLAY_STATE = 3
    """A generator's state, held from the first run of its op to the last, if they differ."""


class Part(NamedTuple):
    """One of the parts into which data splits a whole, as a router splits a batch among experts."""

    split: int
    number: int
    of: int


def most_bytes(sizes: Iterable[tuple[int, Part | None]]) -> int:
    """Each size is for its part being the whole, so of each split only the heaviest part counts."""
    by_part: Counter[Part | None] = Counter()
    for size, part in sizes:
        by_part[part] += size
    heaviest: dict[int | None, int] = {}
    for part, size in by_part.items():
        split = part.split if part else None
        heaviest[split] = max(heaviest.get(split, 0), size)
    return sum(heaviest.values())


@dataclass(frozen=True)
class Buffer:
    size: int
    kind: Kind = Kind.TEMPORARY
    savable: bool = True
    """False if the backward may not read the forward's result."""
    traffic: float = 0.0
    """Seconds to read or write it once, which fusing two of its ops saves."""
    foldable: bool = False
    """Needs no memory if all its readers share the kernel that makes it."""
    part: Part | None = None
    """The part of a split that it grows with. `size` is for that part being the whole."""
    name: str = ""


@dataclass(frozen=True)
class Op:
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    seconds: float = 0.0
    scratch: int = 0
    after: tuple[int, ...] = ()
    """Ops whose first run comes before this op's first run."""
    overwrites: tuple[int, ...] = ()
    """Temporaries that it reads whose memory holds its one result, if they die here."""
    once: bool = False
    required: bool = False
    """Runs even if nothing reads its results."""
    loop: int = 0
    """If not 0, the length of its loop: it shares a kernel with neighbours of the same length."""
    cheap: bool = False
    """Worth repeating even when no budget asks for it."""
    region: int = 0
    """If not 0, its inner checkpoint region. Repeats that only pass through one keep nothing inside it."""
    name: str = ""


@dataclass(frozen=True)
class Problem:
    """Ops in an order that can run.

    Three ops are markers that never move: the first starts the step, `boundary` ends the forward
    (it reads the outputs and writes the incoming gradients), and the last reads the gradients.
    """

    ops: tuple[Op, ...]
    buffers: tuple[Buffer, ...]
    boundary: int

    @cached_property
    def producers(self) -> list[int]:
        """The op that writes each buffer."""
        producers = [0] * len(self.buffers)
        for index, op in enumerate(self.ops):
            for buffer in op.writes:
                producers[buffer] = index
        return producers

    @cached_property
    def fuses(self) -> bool:
        return any(op.loop for op in self.ops)

    @cached_property
    def inside_regions(self) -> set[int]:
        """The buffers of inner regions that nothing else in the forward reads."""
        region_of = [self.ops[op].region for op in self.producers]
        leaving = {b for op in self.ops[: self.boundary + 1] for b in op.reads if region_of[b] != op.region}
        return {buffer for buffer, region in enumerate(region_of) if region} - leaving

    @cached_property
    def has_parts(self) -> bool:
        return any(buffer.part for buffer in self.buffers)

    def size_of(self, buffers: Sequence[int]) -> int:
        """The most that they can take together."""
        if not self.has_parts:
            return sum(self.buffers[buffer].size for buffer in buffers)
        return most_bytes((self.buffers[buffer].size, self.buffers[buffer].part) for buffer in buffers)


@dataclass(frozen=True)
class Schedule:
    """Ops in the order they run. An op may appear more than once; a read takes the latest result."""

    order: tuple[int, ...]
    peak: int
    held: int
    """Bytes held between the passes, the outputs included."""
    seconds: float
