"""The host memory that the user has offered, as equal pages.

Pinned memory is handed out in powers of two, so a buffer for each tensor could take twice what was offered.
A page is made when it is first needed, and serves every later step.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from typing import Any

import torch

from ..cost.devices import MIB, Profile, profile_of
from ..step import Host
from .links import FileLink, Link, StreamLink

PAGES = 4096
"""At least, so that what a segment leaves empty of its last page hardly counts."""
LARGEST_PAGE = 16 * MIB


def host_for(nbytes: int, profile: Profile) -> Host:
    page = 2 ** max((nbytes // PAGES).bit_length() - 1, 0)
    return Host(nbytes, min(page, LARGEST_PAGE), profile.link)


class HostPool:
    """For one run and one device."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.device, self.host = device, host_for(nbytes, profile_of(device))
        page = self.host.page
        self.link: Link = FileLink(page) if device.type == "cpu" else StreamLink(device, page)
        self.refusal: Exception | None = None
        """Why it has less than was offered."""
        self._free: deque[Any] = deque()
        self._made = 0
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return (self._made - len(self._free)) * self.host.page

    def take(self, nbytes: int) -> list[Any] | None:
        """None if there are not enough."""
        wanted = self.host.taken_by(nbytes)
        with self._lock:
            if self.used + wanted > self.host.nbytes:
                return None
            try:
                while len(self._free) < wanted // self.host.page:
                    self._free.append(self.link.new_page())
                    self._made += 1
            except RuntimeError as error:
                self.shrink(self._made * self.host.page, error)
                return None
            return [self._free.popleft() for _ in range(wanted // self.host.page)]

    def give_back(self, pages: list[Any]) -> None:
        """A finalizer calls it, at any time, so it takes no lock."""
        self._free.extend(pages)

    def shrink(self, nbytes: int, refusal: Exception) -> None:
        self.host = replace(self.host, nbytes=min(nbytes, self.host.nbytes))
        self.refusal = refusal.with_traceback(None)

    def discard(self, pages: list[Any], refusal: Exception) -> None:
        """These could not be written, and so a new one could not either."""
        with self._lock:
            self._made -= len(pages)
            pages.clear()
            self.shrink(self._made * self.host.page, refusal)
