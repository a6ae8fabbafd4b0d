"""What is known of a step before it starts: the kind of its arguments, and their sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..joint import leaves

# A small integer may be a depth or a number of rounds. A large one is more likely a count of tokens.
LARGEST_SWITCH = 64
_NOT_TEXT = ("position_ids", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Inputs:
    kind: Hashable
    """Steps of one kind are expected to run the same code."""
    sizes: tuple[int, ...]
    """Every dimension of every tensor."""
    batch_size: int
    """Of the first tensor that has rows, or else 0."""
    batch_places: frozenset[int]
    """Where it is in `sizes`."""

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any], modes: Hashable, has_switches: bool) -> Inputs:
        values = [leaf for value in (*args, *kwargs.values()) for leaf in _flat(value)]
        kind = modes, tuple(kwargs), tuple(_kind_of(x, has_switches) for x in values)
        shapes = [value.shape for value in values if _is_dense(value)]
        batch_size = next((shape[0] for shape in shapes if len(shape) > 1), 0)
        dimensions = [each for shape in shapes for each in enumerate(shape)]
        places = frozenset(place for place, each in enumerate(dimensions) if each == (0, batch_size))
        return cls(kind, tuple(size for _, size in dimensions), batch_size, places)


@dataclass(frozen=True)
class Tokens:
    """How much text a step's arguments hold, at most."""

    count: int = 0
    length: int = 0
    other_bytes: int = 0
    """Of images and other features."""

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any]) -> Tokens:
        """Masks and labels have the shape of the ids, and only their names tell them apart."""
        named = list(named_tensors([*args, kwargs]))
        whole = [(name, value) for name, value in named if value.dim() > 1 and not value.is_floating_point()]
        ids = [value for name, value in whole if name.endswith("ids") and name not in _NOT_TEXT]
        counted = ids or [value for name, value in whole if name not in ("labels", "attention_mask")]
        count = max([sum(value.numel() for value in counted), *(value.numel() for _, value in whole)])
        length = max((value.shape[-1] for _, value in whole), default=0)
        return cls(count, length, sum(value.nbytes for _, value in named if value.is_floating_point()))

    def grown(self, ratio: float, grown_size: Callable[[int], int]) -> Tokens:
        return Tokens(int(ratio * self.count), grown_size(self.length), int(ratio * self.other_bytes))


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the innermost key that leads to it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, str(key))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from named_tensors(item, name)
    elif _is_dense(value):
        yield name, value


def dimensions_at(
    places: Collection[int], args: Any, kwargs: dict[str, Any]
) -> list[tuple[torch.Tensor, int]]:
    """For these places in `Inputs.sizes`."""
    if not places:
        return []
    values = (leaf for value in (*args, *kwargs.values()) for leaf in _flat(value))
    dimensions = ((value, dim) for value in values if _is_dense(value) for dim in range(value.dim()))
    return [each for place, each in enumerate(dimensions) if place in places]


def sizes_that_follow(dimensions: list[tuple[torch.Tensor, int]]) -> set[int]:
    """Each length, one less as for shifted labels, and both with the batch flattened in.

    Small ones are left out, since they would be taken for counts of heads and the like.
    """
    found = set()
    for tensor, dim in dimensions:
        length, rows = tensor.size(dim), math.prod(tensor.shape[:dim])
        found |= {length, length - 1, rows * length, rows * (length - 1)}
    return {size for size in found if size > LARGEST_SWITCH}


def _flat(value: Any) -> list[Any]:
    """A tokenizer's batch is a Mapping that pytree does not know."""
    if isinstance(value, torch.Tensor):  # Most arguments are, and pytree is slow to say so.
        return [value]
    parts = (_flat(dict(leaf)) if isinstance(leaf, Mapping) else [leaf] for leaf in leaves(value))
    return [leaf for part in parts for leaf in part]


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def _kind_of(value: Any, has_switches: bool) -> object:
    if isinstance(value, torch.Tensor):
        return value.dim(), value.dtype, value.device, value.requires_grad
    is_small = has_switches and isinstance(value, int) and abs(value) <= LARGEST_SWITCH
    return value if is_small or isinstance(value, bool) else type(value)
