"""A copy of an input, for a backward that runs after the input has changed.

It is an op of our own because `clone` will not do: Inductor removes it, and it changes the strides
of a tensor with gaps or broadcasts, which views that follow rely on.
"""

from __future__ import annotations

import torch
from torch import fx


def _extent(tensor: torch.Tensor, whole: bool) -> tuple[int, int]:
    """The first element to copy, and how many."""
    if whole:
        return 0, tensor.untyped_storage().nbytes() // tensor.element_size()
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset(), 1 + reach


@torch.library.custom_op("ac_compile::snapshot", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def snapshot(tensor: torch.Tensor, whole: bool) -> torch.Tensor:
    """`whole` copies all the memory behind a view, for `as_strided`, which addresses that memory."""
    if tensor.numel() == 0:
        return _like(tensor, False)
    start, count = _extent(tensor, whole)
    memory = tensor.as_strided((count,), (1,), start).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - start)


@snapshot.register_fake
def _like(tensor: torch.Tensor, whole: bool) -> torch.Tensor:
    if not whole:
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    memory = tensor.new_empty(_extent(tensor, whole)[1])
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def add_snapshot(graph: fx.Graph, source: fx.Node, whole: bool) -> fx.Node:
    """Copies a placeholder before anything else runs."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        copy = graph.create_node(
            "call_function", torch.ops.ac_compile.snapshot.default, (source, whole), name=f"{source.name}_old"
        )
    value = source.meta["val"]
    with value.fake_mode:
        copy.meta["val"] = _like(value, whole)
    return copy
