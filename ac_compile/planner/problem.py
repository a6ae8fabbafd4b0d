"""What the planner is asked: ops and the buffers between them, with no trace of torch."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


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

    def size_of(self, buffers: Sequence[int]) -> int:
        return sum(self.buffers[buffer].size for buffer in buffers)


@dataclass(frozen=True)
class Schedule:
    """Ops in the order they run. An op may appear more than once; a read takes the latest result."""

    order: tuple[int, ...]
    peak: int
    held: int
    """Bytes held between the passes, the outputs included."""
    seconds: float
