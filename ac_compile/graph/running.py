"""Runs a compiled graph so that its repeats read the inputs that its forward read.

Eager's backward sees a weight as it is by then, but activations as they were made. So an input that both
read is saved twice, and the repeats' one is a `Snapshot`. It is copied only if something overwrites it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..eager import dispatch, saved, snapshot, tensors
from ..offload import saves_for_offload


def keeping_inputs(
    run: Callable[..., Any], reread: Mapping[int, int], written: Collection[int], has_cuda_graphs: bool
) -> Callable[..., Any]:
    """`reread` and `written` are as in `Code`."""

    def keeping(*args: Any) -> Any:
        with snapshot.watched:
            snapshot.unseal(arg for arg in args if isinstance(arg, Tensor))
            for place in written:
                snapshot.preserve(args[place], for_autograd=False)
            if not (reread or snapshot.are_any_sealed()) or not dispatch.can_hook_saved_tensors():
                return run(*args)
            packer = _Packer(reread, args, has_cuda_graphs)
            try:
                with torch.autograd.graph.saved_tensors_hooks(packer.pack, _unpack):
                    return run(*args)
            finally:
                packer.close()

    return keeping


class _Packer:
    """Autograd calls it with each saved tensor in turn. Hooks that were there before still get theirs."""

    def __init__(self, reread: Mapping[int, int], args: Sequence[Any], has_cuda_graphs: bool) -> None:
        self._reread, self._slots = reread, itertools.count()
        self._outer = dispatch.saved_tensor_hooks()
        self._packed: dict[int, _PackedOnce] = {}
        # A snapshot would hold what those hooks mean to free, and CUDA graphs manage such memory themselves.
        are_left_alone = (self._outer is not None and not saves_for_offload()) or has_cuda_graphs
        computed = (arg for arg in args if getattr(arg, "grad_fn", None)) if are_left_alone else ()
        self._activations = {id(p.untyped_storage()) for arg in computed for p in tensors.plain_parts(arg)}

    def pack(self, tensor: Tensor) -> saved.Saved:
        slot = next(self._slots)
        is_reread = slot in self._reread and tensors.is_plain(tensor)
        if is_reread and id(tensor.untyped_storage()) not in self._activations:
            return snapshot.value_for_replay(tensor)
        if self._outer is None:
            return saved.AsAutogradWould(tensor)
        pack, unpack = self._outer
        if (first := self._reread.get(slot, slot)) not in self._packed:
            self._packed[first] = _PackedOnce(partial(unpack, pack(tensor)))
        self._packed[first].readers += 1
        return self._packed[first]

    def close(self) -> None:
        """Autograd keeps the hook with each tensor that it has saved."""
        self._packed.clear()


class _PackedOnce:
    """Or an offloading hook would move a tensor that is saved twice, twice."""

    def __init__(self, unpack: saved.Saved) -> None:
        self.readers, self._unpack = 0, unpack
        self._unread: list[Tensor] = []

    def __call__(self) -> Tensor:
        self._unread = self._unread or [self._unpack()] * self.readers
        return self._unread.pop()


@dispatch.runs_uncompiled
def _unpack(packed: saved.Saved) -> Tensor:
    snapshot.unseal_for_backward()
    return packed()
