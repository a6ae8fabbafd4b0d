"""Saved-tensor hooks that give autograd snapshots, as the tape does. Only what snapshots hold can move."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..eager import dispatch, saved, snapshot, tensors
from ..eager.foreign import is_weight


@contextmanager
def saving(note: Callable[[snapshot.Snapshot], None]) -> Iterator[None]:
    """`note` is shown each snapshot that is made meanwhile, a tape's too."""
    token = snapshot.on_creation.set(note)
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        snapshot.on_creation.reset(token)


def saves_for_offload() -> bool:
    hooks = dispatch.saved_tensor_hooks()
    return hooks is not None and hooks[1] is _unpack


@dispatch.runs_uncompiled
def _pack(tensor: Tensor) -> saved.Saved:
    if not tensors.is_plain(tensor) or is_weight(tensor):
        return saved.AsAutogradWould(tensor)
    held = snapshot.Snapshot(tensor)
    held.saved_by_autograd = True
    return held.read


@dispatch.runs_uncompiled
def _unpack(packed: saved.Saved) -> Tensor:
    return packed()
