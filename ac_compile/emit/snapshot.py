"""A copy of an input, for a backward that runs after the input has changed.

It is an op of our own because `clone` will not do: Inductor removes it, and it changes the strides
of a tensor with gaps or broadcasts, which views that follow rely on.
"""

from __future__ import annotations

import torch
from torch import fx


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@torch.library.custom_op("ac_compile::snapshot", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0:
        return _like(tensor)
    return tensor.as_strided((_span(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


@snapshot.register_fake
def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def add_snapshot(graph: fx.Graph, source: fx.Node) -> fx.Node:
    """Copies a placeholder before anything else runs."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        copy = graph.create_node(
            "call_function", torch.ops.ac_compile.snapshot.default, (source,), name=f"{source.name}_old"
        )
    value = source.meta["val"]
    with value.fake_mode:
        copy.meta["val"] = _like(value)
    return copy
