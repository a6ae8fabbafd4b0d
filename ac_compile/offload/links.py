"""Copies bytes between a device and the host while the device computes.

A link makes its copies one after another, so a page can be given to the next as soon as the last has been
started. Until it has been waited for, a copy needs its storages to stay as they are.
"""

from __future__ import annotations

import ctypes
import itertools
import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch import UntypedStorage

from ..eager import tensors

Wait = Callable[[], object]
"""Whatever the device does after this call comes after the copy. It raises OSError if that has failed."""


class Piece(NamedTuple):
    """The part of a storage that lies in one page."""

    storage: UntypedStorage
    start: int
    page: Any
    offset: int
    nbytes: int


class Link(Protocol):
    def new_page(self) -> Any:
        """Raises RuntimeError if the host has none."""

    def copy(self, pieces: Sequence[Piece], to_host: bool) -> Wait: ...


class StreamLink:
    """Pinned memory and a side stream. The host never waits.

    Memory is allocated and freed on the compute stream alone. `record_stream` would free it whenever the copy
    happened to end, and the peak would then depend on timing.
    """

    def __init__(self, device: torch.device, page_bytes: int) -> None:
        self._device, self._page_bytes = device, page_bytes
        self._side = torch.cuda.Stream(device)

    def new_page(self) -> UntypedStorage:
        with tensors.unseen():
            page = torch.empty(self._page_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return page.untyped_storage()

    def copy(self, pieces: Sequence[Piece], to_host: bool) -> Wait:
        compute = torch.cuda.current_stream(self._device)
        # Kernels may still be writing what is to be read, or using memory that has just been allocated again.
        self._side.wait_stream(compute)
        with torch.cuda.stream(self._side), tensors.unseen():
            for piece in pieces:
                on_device = tensors.flat(piece.storage, piece.start, piece.nbytes)
                on_host = tensors.flat(piece.page, piece.offset, piece.nbytes)
                target, source = (on_host, on_device) if to_host else (on_device, on_host)
                target.copy_(source, non_blocking=True)
        done = self._side.record_event()

        def wait() -> None:
            for stream in {compute, torch.cuda.current_stream(self._device)}:
                stream.wait_event(done)

        return wait


class FileLink:
    """For a CPU: a temporary file with no name, and a thread. A page is an offset in the file."""

    def __init__(self, page_bytes: int) -> None:
        self._offsets = itertools.count(0, page_bytes)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._worker = ThreadPoolExecutor(1, "ac_compile-offload")
        weakref.finalize(self, self._file.close)

    def new_page(self) -> int:
        return next(self._offsets)

    def copy(self, pieces: Sequence[Piece], to_host: bool) -> Wait:
        # The thread gets only addresses, so that no storage is ever freed there.
        buffers = [(piece.page + piece.offset, _bytes_of(piece)) for piece in pieces]
        return self._worker.submit(self._copy, buffers, to_host).result

    def _copy(self, buffers: list[tuple[int, memoryview]], to_host: bool) -> None:
        for position, buffer in buffers:
            self._file.seek(position)
            while buffer:
                done = self._file.write(buffer) if to_host else self._file.readinto(buffer)
                if not done:
                    raise OSError("the file ended early")
                buffer = buffer[done:]


def _bytes_of(piece: Piece) -> memoryview:
    """Not through NumPy, which would forbid resizing the storage."""
    address = piece.storage.data_ptr() + piece.start
    return memoryview((ctypes.c_char * piece.nbytes).from_address(address)).cast("B")
