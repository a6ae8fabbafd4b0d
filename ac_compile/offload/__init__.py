"""Moves what a segment has saved to the host, and brings it back for the backward.

A storage moves only while nothing but snapshots holds it. So no weight is ever copied, nothing can write to
it on the way, and it can be emptied and filled again under all of its views. A `Link` copies bytes, a
`HostPool` has the pages that they go to, and a `Transfer` is one segment's storages. Nothing here decides
what is worth moving.
"""

from .hooks import saves_for_offload, saving
from .links import FileLink, StreamLink
from .pool import HostPool, host_for
from .transfers import FetchAhead, Transfer

__all__ = [
    "FetchAhead",
    "FileLink",
    "HostPool",
    "StreamLink",
    "Transfer",
    "host_for",
    "saves_for_offload",
    "saving",
]
