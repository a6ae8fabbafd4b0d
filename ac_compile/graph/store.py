"""Keeps the figures that searches gave, beside Inductor's caches, so that a second process traces nothing.

They only guide which code is asked for, and each code brings its own read-back. So a wrong file could cost
time, but no budget. Files go by the name of a tracing, which is random and is kept in AOTAutograd's cache
entry. Whatever changes that entry's key therefore leaves them behind, so each folder keeps only its newest.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from ..inductor import calling
from .limits import Cost

MOST_TRACES, MOST_SEARCHES = 512, 256
"""The second is for each trace."""
MOST_JOBS, MOST_LIMITS = 64, 16
"""The second is for each job."""


def remembered(trace: str, question: object, search: Callable[[], list[Cost]]) -> list[Cost]:
    name = hashlib.sha256(repr(question).encode()).hexdigest()
    path = Path(calling.cache_dir(), "ac_compile", "searches", trace, f"{name}.json")
    with suppress(OSError, ValueError, TypeError):
        rows = json.loads(path.read_text())
        if costs := [Cost(int(peak), int(held), float(time), int(past)) for peak, held, time, past in rows]:
            _mark_used(path)
            return costs
    costs = search()
    with suppress(OSError):
        calling.write_atomic(str(path), json.dumps(list(map(astuple, costs))), make_dirs=True)
        _keep_newest(path.parent, MOST_SEARCHES)
        _keep_newest(path.parent.parent, MOST_TRACES)
    return costs


def usual_limit(owner: str, acceptable: range, fresh: int) -> int:
    """An acceptable limit that `owner` has had before, or else `fresh`. Each is the name of an empty file."""
    folder = Path(calling.cache_dir(), "ac_compile", "limits", owner)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        known = (int(path.name) for path in folder.iterdir() if path.name.isdecimal())
        if found := [limit for limit in known if limit in acceptable]:
            _mark_used(folder / str(max(found)))
            return max(found)
        (folder / str(fresh)).touch()
        _keep_newest(folder, MOST_LIMITS)
        _keep_newest(folder.parent, MOST_JOBS)
    return fresh


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)
        os.utime(path.parent)


def _keep_newest(folder: Path, count: int) -> None:
    paths = list(folder.iterdir())
    if len(paths) <= count:
        return
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)[:-count]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
