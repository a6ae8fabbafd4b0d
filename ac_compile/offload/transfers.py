"""One segment's storages on their way to the host and back, and when the backward fetches them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate
from typing import Any

from torch import UntypedStorage

from ..eager import dispatch, snapshot
from .links import Piece, Wait
from .pool import HostPool


class Transfer:
    """The snapshots of its storages own it, so its pages are free as soon as autograd lets go of them."""

    def __init__(
        self, place: int, storages: Sequence[UntypedStorage], pool: HostPool, pages: list[Any]
    ) -> None:
        """Starts the copy. `finish` has to follow."""
        self.place, self._pool, self._pages = place, pool, pages
        self.was_read = False
        self._storages = list(map(weakref.ref, storages))
        self._sizes = [storage.nbytes() for storage in storages]
        self._starts = list(accumulate(self._sizes, initial=0))
        self._away: set[int] = set()
        self._lock = threading.RLock()
        self._is_on_host = False
        self._copy: tuple[dict[int, UntypedStorage], Wait] | None = None
        """The one that has not been waited for, with the storages that it needs."""
        weakref.finalize(self, pool.give_back, pages).atexit = False
        self._start(dict(enumerate(storages)))
        for storage in storages:
            snapshot.call_before_reads(storage, self._fetch)

    @classmethod
    def start(cls, place: int, storages: Sequence[UntypedStorage], pool: HostPool) -> Transfer | None:
        """None if the host has no room."""
        pages = pool.take(sum(storage.nbytes() for storage in storages))
        return None if pages is None else cls(place, storages, pool, pages)

    def finish(self) -> bool:
        """Waits for any copy, and frees on the device all that is safe on the host. False if nothing is."""
        with self._lock:
            self._wait()
            for number, storage in self._alive().items() if self._is_on_host else ():
                if snapshot.are_only_holders(storage):
                    storage.resize_(0)
                    self._away.add(number)
            return self._is_on_host

    def prefetch(self) -> None:
        with self._lock:
            if self._copy or not self._away:
                return
            wanted = {number: storage for number, storage in self._alive().items() if number in self._away}
            for number, storage in wanted.items():
                storage.resize_(self._sizes[number])
            self._start(wanted)
        if (backward := dispatch.backward_id()) is not None:
            _fetched_in(backward).append(self)

    def _fetch(self) -> None:
        with self._lock:
            self.was_read = True
            self.prefetch()
            if (error := self._wait()) and self._away:
                raise RuntimeError(
                    f"The backward needs tensors that were offloaded, and cannot read them: {error}. Check "
                    "the disk that holds temporary files, or train without offload=."
                ) from error

    def _start(self, storages: dict[int, UntypedStorage]) -> None:
        pieces = [piece for number, storage in storages.items() for piece in self._pieces(number, storage)]
        self._copy = storages, self._pool.link.copy(pieces, to_host=not self._is_on_host)

    def _wait(self) -> OSError | None:
        """A copy that has failed leaves everything where it was."""
        if self._copy is None:
            return None
        _, wait = self._copy
        try:
            wait()
        except OSError as error:
            self._copy = None
            if not self._is_on_host:
                self._pool.discard(self._pages, error)
            return error
        self._copy, self._is_on_host = None, True
        self._away.clear()
        return None

    def _alive(self) -> dict[int, UntypedStorage]:
        found = ((number, reference()) for number, reference in enumerate(self._storages))
        return {number: storage for number, storage in found if storage is not None}

    def _pieces(self, number: int, storage: UntypedStorage) -> Iterator[Piece]:
        page_bytes, done = self._pool.host.page, 0
        while done < self._sizes[number]:
            page, offset = divmod(self._starts[number] + done, page_bytes)
            nbytes = min(self._sizes[number] - done, page_bytes - offset)
            yield Piece(storage, done, self._pages[page], offset, nbytes)
            done += nbytes


class FetchAhead:
    """Is called before each read of what a segment has saved. The first shows that its backward has begun."""

    def __init__(self, place: int, earlier: Transfer | None) -> None:
        """`earlier` is that of the segment before it."""
        self._place, self._earlier = place, earlier and weakref.ref(earlier)
        self._backward: int | None = None

    def __call__(self) -> None:
        if (backward := dispatch.backward_id()) in (None, self._backward):
            return
        self._backward = backward
        if dispatch.backward_retains_graph():  # Then autograd does not free what it has used.
            _finish_later_ones(_fetched_in(backward), self._place)
        if self._earlier and (earlier := self._earlier()):
            earlier.prefetch()


class _Fetched(list[Transfer]):
    """A list that can be referred to weakly."""


_fetched: weakref.WeakValueDictionary[int, _Fetched] = weakref.WeakValueDictionary()


def _fetched_in(backward: int) -> _Fetched:
    if (found := _fetched.get(backward)) is None:
        found = _fetched[backward] = _Fetched()
        # The engine's callback owns it. If the backward fails, it is dropped, which closes it too.
        next(ending := _finishing(found))
        dispatch.call_after_backward(ending.close)
    return found


def _finishing(fetched: list[Transfer]) -> Generator[None, None, None]:
    try:
        yield
    finally:
        _finish_later_ones(fetched, -1)


def _finish_later_ones(fetched: list[Transfer], place: int) -> None:
    for transfer in [each for each in fetched if each.place > place]:
        fetched.remove(transfer)
        transfer.finish()
