"""What is known of a step before it starts: the kind of its arguments, and their sizes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..joint import leaves

# A small integer may be a depth or a number of rounds. A large one is more likely a count of tokens.
LARGEST_SWITCH = 64


@dataclass(frozen=True)
class Inputs:
    kind: Hashable
    """Steps of one kind are expected to run the same code."""
    sizes: tuple[int, ...]
    """Every dimension of every tensor."""

    @classmethod
    def of(cls, args: Any, kwargs: dict[str, Any], modes: Hashable, has_switches: bool) -> Inputs:
        values = [leaf for value in (*args, *kwargs.values()) for leaf in _flat(value)]
        sizes = (size for value in values if _is_dense(value) for size in value.shape)
        return cls((modes, tuple(kwargs), tuple(_kind_of(x, has_switches) for x in values)), tuple(sizes))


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
