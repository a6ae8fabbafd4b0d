"""The memory of an uncompiled block that is repeated, worked out from a log of one call on the tape.

The tape is lazy. An operator runs again only when the backward reaches the first event that needs something
of it, its trigger. So a layer's experts are there one at a time, where a checkpoint holds them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..eager import tensors

NEVER = -1


class Storage(Protocol):
    born: int
    nbytes: int


class Shares(NamedTuple):
    """A `Span`'s bytes, over all that it holds. Only a call that is on the tape shows them."""

    saved: float
    copied: float


@dataclass(frozen=True, eq=False)
class Span:
    """The events of one call of an uncompiled block. Its arrays have bytes for each, if it is repeated."""

    start: int
    stop: int
    saved: int
    """What it holds for the backward, unless it is repeated."""
    shares: Shares
    triggers: np.ndarray
    first: np.ndarray
    """Held as the event first runs, less what a plain forward holds there."""
    again: np.ndarray
    """The same, as it runs again."""
    backward: np.ndarray
    """Held in its backward, less what a plain one holds."""
    dropped: Collection[Storage] = ()
    """Those that make up `saved`, if they are known."""

    @classmethod
    def at_once(cls, start: int, stop: int, shares: Shares, grown: int) -> Span:
        """With no log, its backward is taken to begin by running all of it again."""
        copies = np.full(stop - start, round(shares.copied * grown))
        triggers, saved = np.full_like(copies, stop - 1), round(shares.saved * grown)
        return cls(start, stop, saved, shares, triggers, np.zeros_like(copies), copies, copies)

    def repeat(self, forward: np.ndarray, backward: np.ndarray, flowing: np.ndarray) -> None:
        """Changes a step's bytes at these events to what they are when this is repeated."""
        own, runs = slice(self.start, self.stop), self.triggers != NEVER
        backward[own] += self.backward
        triggers = self.triggers[runs]
        np.maximum.at(backward, triggers, (forward[own] + self.again)[runs] + flowing[triggers])
        forward[own] += self.first


@dataclass
class TapeLog:
    """What the operators of one call read, made and saved. The tape's own order follows from it."""

    start: int
    operators: list[tuple[int, Sequence[Storage], Sequence[Storage]]] = field(default_factory=list)
    """The event, what it read, and what it made or wrote."""
    saves: dict[Storage, int] = field(default_factory=dict)
    """The last event whose backward may ask for it."""
    first_saves: dict[Storage, int] = field(default_factory=dict)
    """No earlier event's backward asks for it."""
    freed: dict[Storage, int] = field(default_factory=dict)
    """The first event after it was let go of."""
    views: dict[Storage, list[tensors.View]] = field(default_factory=dict)
    """The parts of each that are saved."""
    states: list[Storage] = field(default_factory=list)
    """The generator's."""
    copied: int = 0
    """Bytes that were overwritten after they were saved, which the repeat must copy."""
    _largest_written: int = 0
    _clones: dict[Storage, Sequence[Storage]] = field(default_factory=dict)

    def note_operator(
        self, event: int, read: Sequence[Storage], filled: Sequence[Storage], is_clone: bool
    ) -> None:
        """The tape repeats a clone together with the write that follows it."""
        if is_clone and read:
            self._clones[read[0]] = filled
        clones = [clone for storage in filled for clone in self._clones.pop(storage, ())]
        self.operators.append((event, [*read, *clones], filled))

    def note_write(self, storage: Storage, view: tensors.View) -> None:
        """A write beside what is saved needs a copy only while it runs."""
        if not (saved := self.views.get(storage)):
            return
        if all(each.is_beside(view) for each in saved):
            self.copied += max(storage.nbytes - self._largest_written, 0)
            self._largest_written = max(self._largest_written, storage.nbytes)
        else:
            self.copied += storage.nbytes

    def span(self, stop: int, grown: int) -> Span:
        """`grown` is all that it holds, unless it is repeated."""
        triggers, made_at, read_until = self._triggers(stop)
        freed = {storage: event for storage, event in self.freed.items() if storage.born >= self.start}
        dropped = {storage for storage in freed if storage in self.saves}
        kept = {storage for storage in (*read_until, *self.saves) if storage.born >= self.start} - {*freed}

        def over(spans: Iterable[tuple[Storage, int, int]]) -> np.ndarray:
            changes = np.zeros(stop - self.start + 1, np.int64)
            for storage, first, end in spans:
                changes[min(first, end) - self.start] += storage.nbytes
                changes[end - self.start] -= storage.nbytes
            return np.cumsum(changes[:-1])

        absent = over((each, made_at.get(each, stop) + 1, stop) for each in dropped)
        waiting = over(
            (each, last, made_at[each] + 1)
            for each, last in read_until.items()
            if each in freed and each not in dropped and last < made_at.get(each, NEVER)
        )
        last_needed = {each: min(self.first_saves[each], read_until.get(each, stop)) for each in dropped}
        used_up = over((each, each.born + 1, last_needed[each]) for each in dropped)
        backward = waiting - absent - used_up + self.copied + over(self._overwritten_early(triggers))
        # A Python variable may hold a tensor for longer than the tape does.
        last_use = {each: event for event, read, filled in self.operators for each in (*read, *filled)}
        unsaved = [each for each in freed if each not in dropped and each in last_use]
        idle = over((each, last_use[each] + 1, freed[each]) for each in unsaved)
        so_far = over((each, each.born, stop) for each in (*dropped, *kept, *self.states))
        at = np.maximum(triggers - self.start, 0)
        again = backward[at] + so_far[at] - so_far - self._to_come(triggers, dropped, made_at) - idle
        again += over(
            (each, each.born, each.born + 1) for each in self.states
        )  # The present one is put aside.
        first = -over((each, freed[each], stop) for each in dropped)
        saved = sum(each.nbytes for each in dropped)
        shares = Shares(saved / grown, self.copied / grown)
        return Span(self.start, stop, saved, shares, triggers, first, again, backward, dropped)

    def _triggers(self, stop: int) -> tuple[np.ndarray, dict[Storage, int], dict[Storage, int]]:
        """Each event's. For each storage, the highest that fills it, and the lowest that reads it."""
        triggers = np.full(stop - self.start, NEVER)
        needed = {each: min(event, stop - 1) for each, event in self.saves.items()}
        made_at: dict[Storage, int] = {}
        read_until: dict[Storage, int] = {}
        for event, read, filled in reversed(self.operators):
            trigger = max((needed.get(storage, NEVER) for storage in filled), default=NEVER)
            if trigger < event:
                continue
            triggers[event - self.start] = max(triggers[event - self.start], trigger)
            for storage in filled:
                made_at[storage] = max(made_at.get(storage, NEVER), trigger)
            for storage in read:
                needed[storage] = max(needed.get(storage, NEVER), trigger)
                read_until[storage] = min(read_until.get(storage, trigger), trigger)
        return triggers, made_at, read_until

    def _overwritten_early(self, triggers: np.ndarray) -> Iterator[tuple[Storage, int, int]]:
        """Old values that wait for a reader's repeat, though the write after it has been repeated."""
        last_read: dict[Storage, int] = {}
        for event, read, filled in self.operators:
            if (trigger := int(triggers[event - self.start])) == NEVER:
                continue
            for storage in filled:
                if (until := last_read.pop(storage, trigger)) < trigger:
                    yield storage, until, trigger + 1
            for storage in {*read} - {*filled}:
                last_read[storage] = min(last_read.get(storage, trigger), trigger)

    def _to_come(
        self, triggers: np.ndarray, dropped: Collection[Storage], made_at: dict[Storage, int]
    ) -> np.ndarray:
        """For each event, the saved bytes that later events with the same trigger make."""
        made, totals, found = Counter[int](), Counter[int](), np.zeros_like(triggers)
        for storage in dropped:
            if made_at.get(storage) == triggers[storage.born - self.start]:
                made[storage.born - self.start] += storage.nbytes
        for event, trigger in reversed(list(enumerate(triggers.tolist()))):
            found[event] = totals[trigger]
            totals[trigger] += made[event]
        return found
