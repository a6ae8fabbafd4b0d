"""Follows what each segment of a step saves, offloads it where the plan says so, and notes what could leave.

Only running shows whether Python still holds a tensor, or whether the user's own saved-tensor hooks have
taken it off the device. So each segment's storages are looked at as the next one begins, even if they are to
stay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .. import offload
from ..eager import dispatch, snapshot, tensors
from ..graph import Code
from ..offload import FetchAhead, HostPool, Transfer
from ..step import Uncompiled
from ..watch import Recording, reachable, watching

if TYPE_CHECKING:
    from .step import Segments


class _Storage(NamedTuple):
    reference: Callable[[], UntypedStorage | None]
    nbytes: int


@dataclass
class Saves:
    """One segment's storages, by id. It keeps none of them alive."""

    place: int
    is_wanted: bool
    waits: bool
    is_taken: bool
    """By the user's hooks."""
    saved: dict[int, _Storage] = field(default_factory=dict)
    inputs: dict[int, _Storage] = field(default_factory=dict)
    """Those of a graph that the step has made."""
    others: set[int] = field(default_factory=set)
    """A graph's other inputs, and its outputs."""
    staying: int = 0
    """The bytes of a graph's outputs, and of what it keeps beside its saved tensors."""
    unpacked: int = 0
    """What the user's hooks will allocate as they give everything back."""


class Offloading:
    """For one step. With no pool it only follows the user's hooks."""

    def __init__(self, recording: Recording, segments: Segments, pool: HostPool | None) -> None:
        self._recording, self._segments, self._pool = recording, segments, pool
        self._last: Saves | None = None
        self._leaving: Transfer | None = None
        self._left: weakref.WeakSet[Transfer] = weakref.WeakSet()

    def before_segment(self) -> bool:
        """False if the host had no room for something that was to go there."""
        has_room = self._finish()
        saves, self._last = self._last, None
        if saves is None or saves.place != len(self._segments.calls) - 1:
            return has_room
        movable = self._movable(saves)
        self._note(saves, movable)
        if self._pool and saves.is_wanted and not saves.is_taken:
            alive = [storage for each in movable.values() if (storage := each.reference()) is not None]
            self._leaving = Transfer.start(saves.place, alive, self._pool)
            has_room &= self._leaving is not None
            has_room &= self._finish(waits=True) if saves.waits else True
        return has_room

    def end_forward(self) -> None:
        self._finish()
        self._last = None
        # A gradient that is taken inside the forward brings them back too soon.
        for transfer in [each for each in self._left if each.was_read]:
            self._segments.offloaded.pop(transfer.place, None)

    @contextmanager
    def segment(self, is_wanted: bool, waits: bool) -> Iterator[Saves | None]:
        """Runs one that may save tensors."""
        place, hooks = len(self._segments.calls), watching.offloading_hooks()
        if hooks:
            saves = Saves(place, False, False, is_taken=True)
            with torch.autograd.graph.saved_tensors_hooks(self._weakly(Offloading._pack, hooks[0]), hooks[1]):
                self._last = saves
                yield saves
        elif self._pool and dispatch.can_hook_saved_tensors() and not watching.has_saved_tensor_hooks():
            saves = self._last = Saves(place, is_wanted, waits, is_taken=False)
            note = partial(self._note_snapshot, saves, FetchAhead(place, self._leaving))
            with watching.allowing_transforms, offload.saving(note):
                yield saves
        else:
            yield None

    def note_graph(self, saves: Saves, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Before the recording has its results."""
        given, made = self._storages(args), self._storages(results)
        saves.inputs = {key: each for key, each in given.items() if key in self._recording.allocations}
        saves.others = {*given, *made} - saves.inputs.keys()
        kept = made | self._storages(watching.kept_without_hooks(results))
        saves.staying += sum(each.nbytes for key, each in kept.items() if key not in given)
        saves.inputs = {key: each for key, each in saves.inputs.items() if key not in kept}
        saves.others |= kept.keys()

    def _finish(self, waits: bool = False) -> bool:
        transfer, self._leaving = self._leaving, None
        if transfer is None:
            return True
        if has_left := transfer.finish():
            self._segments.offloaded[transfer.place] = waits
            self._left.add(transfer)
        return has_left

    def _movable(self, saves: Saves) -> dict[int, _Storage]:
        """Those that have left the device, or can."""

        def can_leave(storage: UntypedStorage | None) -> bool:
            return storage is None or (not saves.is_taken and snapshot.are_only_holders(storage))

        found = (saves.saved | saves.inputs).items()
        return {key: each for key, each in found if key not in saves.others and can_leave(each.reference())}

    def _note(self, saves: Saves, movable: dict[int, _Storage]) -> None:
        """How much more can leave than the segment's option holds."""
        segments = self._segments
        way, place = segments.ways[saves.place], segments.places[saves.place]
        if isinstance(way, Code):
            # What its plan holds is no measure, as that may be for larger sizes.
            own = saves.saved.keys() - saves.inputs.keys() - saves.others
            staying = saves.staying + sum(saves.saved[key].nbytes for key in own - movable.keys())
            more = sum(each.nbytes for key, each in movable.items() if key in saves.inputs) - staying
        else:
            alive = sum(each.nbytes for each in movable.values() if each.reference() is not None)
            more = alive - (place.saved if way is Uncompiled.KEPT else 0)
        duplicates = max(saves.unpacked - sum(each.nbytes for each in movable.values()), 0)
        segments.places[saves.place] = place._replace(
            movable=more, is_taken=saves.is_taken, excess=place.excess + duplicates
        )

    def _note_snapshot(self, saves: Saves, fetch_ahead: FetchAhead, held: snapshot.Snapshot) -> None:
        held.before_read += (fetch_ahead,)
        saves.saved |= self._storages([held.tensor])

    def _pack(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        packed = pack(tensor)
        if saves := self._last:
            own, kept = self._storages([tensor]), self._storages(list(reachable(packed)))
            saves.saved |= own
            saves.staying += sum(each.nbytes for key, each in kept.items() if key not in own)
            saves.unpacked += 0 if own.keys() & kept.keys() else self._recording.bytes_of(tensor)
        return packed

    def _weakly(self, method: Callable[..., Any], *args: Any) -> Callable[[Tensor], Any]:
        """Autograd keeps a pack hook for as long as the tensor, which must not keep the step."""
        owner = weakref.ref(self)
        return lambda tensor: method(owner(), *args, tensor)

    def _storages(self, values: Sequence[Any]) -> dict[int, _Storage]:
        parts = (part for x in values if isinstance(x, Tensor) for part in tensors.plain_parts(x))
        found = (part.untyped_storage() for part in parts if part.device == self._recording.device)
        allocated = self._recording.allocated
        return {id(each): _Storage(weakref.ref(each), allocated(each.nbytes())) for each in found}
