"""Tensors to run an op on, with values that it accepts.

On CUDA a bad index, mask or count is a device-side assert, which kills the process. So an integer argument
gets values by its name in the schema, and an op with one whose name says nothing is not run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ..joint import ops
from .calls import Call, Layout

Runs = list[tuple[int, float]]
"""From each of these elements on, this value. Elements are in row-major order, without their broadcasts."""

# Any integer will do for these.
_DATA = frozenset({
    "self", "input", "a", "b", "x", "tensor", "tensors", "src", "source", "value", "values", "out", "min",
    "max", "mat", "mat1", "mat2", "batch1", "batch2", "vec", "vec1", "vec2", "weight", "weights", "bias",
    "prepend", "append", "start", "end", "the_template", "sorted_sequence", "boundaries", "elements",
    "test_elements", "zero_point", "observer_on", "fake_quant_on", "fake_quant_enabled", "seed", "seeds",
    "philox_seed", "philox_offset", "rng_state", "unused",
})  # fmt: skip
_DIVISORS = frozenset({"other", "count", "bag_size"})
_INDICES = frozenset({"index", "indices", "target", "is_target", "sorter", "offset2bag", "maximum_indices"})
_BYTES = torch.int8, torch.uint8  # Quantized numbers and workspaces.
_GROUP_ALIGNMENT = 16
"""CUDA's grouped products want each group to be a multiple of 16 bytes, and some want none to be empty."""


class NoValidValues(ValueError):
    """None are known for an argument at these sizes."""


def with_dummies(call: Call) -> Call:
    return _map_tensors(call, lambda name, layout: _dummy(layout, _runs(call, name, layout)))


def has_dummies(call: Call) -> bool:
    """Allocates nothing."""
    try:
        _map_tensors(call, lambda name, layout: _runs(call, name, layout))
    except NoValidValues:
        return False
    return True


def _map_tensors(call: Call, change: Callable[[str, Layout], Any]) -> Call:
    def apply(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(apply(name, item) for item in value)
        return change(name, value) if isinstance(value, Layout) else value

    args = tuple(map(apply, ops.parameters(call.target), call.args))
    kwargs = tuple((name, apply(name, value)) for name, value in call.kwargs)
    return Call(call.target, args, kwargs, call.results)


def _dummy(layout: Layout, runs: Runs) -> torch.Tensor:
    storage = torch.full((layout.span,), runs[0][1], dtype=layout.dtype, device=layout.device)
    if len(runs) > 1:
        shape = _unbroadcast(layout)
        elements = storage.new_empty(shape)
        for start, value in runs:
            elements.view(-1)[start:] = value
        storage.as_strided(shape, layout.strides).copy_(elements)
    return storage.as_strided(layout.shape, layout.strides).requires_grad_(layout.requires_grad)


def _runs(call: Call, name: str, layout: Layout) -> Runs:
    if layout.dtype.is_floating_point or layout.dtype.is_complex:
        _require(_has_enough_categories(call))
        return [(0, 0.5)]  # It is a valid probability.
    if not layout.numel:
        return [(0, 0)]
    is_mask = layout.dtype == torch.bool or (layout.dtype == torch.uint8 and name in ("mask", "indices"))
    runs = _mask(call, name, layout) if is_mask else _integers(call, name, layout)
    _require(len(runs) == 1 or not _overlaps_itself(layout))
    return runs


def _has_enough_categories(call: Call) -> bool:
    if call.name != "multinomial":
        return True
    needed = 1 if call.argument("replacement") else call.argument("num_samples")
    return call.inputs[0].shape[-1] >= needed


def _integers(call: Call, name: str, layout: Layout) -> Runs:
    if name in _INDICES:
        # Zero is in every dimension that is not empty. A backward indexes into its result.
        _require(call.inputs[0].numel > 0 and call.results[0].numel > 0)
        return [(0, 0)]
    if name == "repeats":
        return _repeats(call, layout)
    if name == "offsets" and "embedding_bag" in call.name:
        return _bag_offsets(call, layout)
    if name == "offs" and "grouped_mm" in call.name:
        return _group_ends(call, layout)
    if name in _DIVISORS:
        return [(0, 1)]
    _require(name in _DATA or layout.dtype in _BYTES or ops.is_pointwise(call.target))
    return [(0, 0)]


def _repeats(call: Call, repeats: Layout) -> Runs:
    """They add up to the length of the result."""
    source, dim = call.argument("self"), call.argument("dim")
    total = call.results[0].shape[dim or 0]
    if _unbroadcast_numel(repeats) > 1:
        return [(0, total), (1, 0)]
    count = repeats.numel if source is None else source.numel if dim is None else source.shape[dim]
    _require(count > 0 and total % count == 0)
    return [(0, total // count)]


def _bag_offsets(call: Call, offsets: Layout) -> Runs:
    """One bag has all the indices. The last offset is their end, as `include_last_offset` needs."""
    if offsets.numel == 1:
        return [(0, 0)]
    _require(_unbroadcast_numel(offsets) == offsets.numel)
    return [(0, 0), (offsets.numel - 1, call.argument("indices").numel)]


def _group_ends(call: Call, ends: Layout) -> Runs:
    """The last group has all that the others can do without, which is the worst routing."""
    left, right = call.inputs[:2]
    total = right.shape[-1] if len(left.shape) == 3 else left.shape[0 if len(right.shape) == 3 else 1]
    unit = 1 if ends.device.type == "cpu" else _GROUP_ALIGNMENT
    _require(_unbroadcast_numel(ends) == ends.numel)
    _require(ends.device.type == "cpu" or total >= unit * ends.numel)
    short = [(group, min(unit * (group + 1), total)) for group in range(ends.numel - 1)]
    return [*short, (ends.numel - 1, total // unit * unit)]


def _mask(call: Call, name: str, mask: Layout) -> Runs:
    """A full mask selects the most, but other arguments may have to match what it selects."""
    distinct = _unbroadcast_numel(mask)
    if name == "mask" and call.name.startswith("masked_scatter"):
        count = _scattered(call) // max(_broadcast_numel(call.inputs[0], mask) // distinct, 1)
    elif name == "indices" and (wanted := _selection_length(call)) is not None:
        count, rest = divmod(wanted, mask.numel // distinct)
        _require(rest == 0 and count <= distinct)
    else:
        count = distinct
    return [(0, True)] if count >= distinct else [(0, True), (count, False)]


def _scattered(call: Call) -> int:
    """All of the source but one element, since the backward takes the most when it has to pad."""
    source = call.argument("source")
    available = math.prod(call.argument("sizes") if source is None else source.shape)
    return max(available - 1, 0)


def _selection_length(call: Call) -> int | None:
    """What each mask among `indices` must select, to broadcast with the other indices and the values."""
    indices = call.argument("indices")
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype in (torch.bool, torch.uint8)]
    lengths = [index.shape[-1] for index in given if index not in masks and index.shape]
    if (values := call.argument("values")) is not None:
        places = [place for place, index in enumerate(indices) if index is not None]
        indexed = sum(len(index.shape) if index in masks else 1 for index in given)
        # The dimensions that are not indexed follow the selection, but for any before adjacent indices.
        is_adjacent = places[-1] - places[0] < len(places)
        following = len(call.inputs[0].shape) - indexed - (places[0] if is_adjacent else 0)
        lengths += values.shape[::-1][following : following + 1]
    if fixed := [length for length in lengths if length != 1]:
        return fixed[0]
    return min(mask.numel for mask in masks) if len(masks) > 1 else None


def _broadcast_numel(*layouts: Layout) -> int:
    return torch.broadcast_shapes(*(layout.shape for layout in layouts)).numel()


def _unbroadcast(layout: Layout) -> list[int]:
    return [size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)]


def _unbroadcast_numel(layout: Layout) -> int:
    return math.prod(_unbroadcast(layout))


def _overlaps_itself(layout: Layout) -> bool:
    """Or may: as the windows of `unfold` do."""
    reach = 0
    for stride, size in sorted(zip(layout.strides, _unbroadcast(layout), strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _require(holds: bool) -> None:
    if not holds:
        raise NoValidValues
