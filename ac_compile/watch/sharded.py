"""What FSDP holds besides the shards: gathered weights, and gradients on their way to be reduced."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from ._torch.parallel import ShardedUnit, sharded_units

# Beside a unit's own weights: the next unit's, prefetched, and the buffer of a gather or its staging copy.
GATHER_BUFFERS = 2
# The buffer being reduced, the one before it, and the staging copy of a backend such as gloo.
REDUCE_BUFFERS = 3


@dataclass(frozen=True)
class Sharding:
    throughout: int = 0
    at_ends: int = 0
    """More, as the outermost unit is gathered at the start and reduced at the end."""
    kept_gradients: dict[int | None, int] = field(default_factory=dict)
    """By the id of a gathered parameter, what stays of its gradient once it is reduced."""


def sharding_of(models: list[nn.Module]) -> Sharding:
    each = [sharding_among(sharded_units(model)) for model in models]
    kept = {key: size for one in each for key, size in one.kept_gradients.items()}
    return Sharding(sum(one.throughout for one in each), sum(one.at_ends for one in each), kept)


def sharding_among(units: list[ShardedUnit]) -> Sharding:
    """Of one model."""
    outer = [unit for unit in units if not unit.path]
    inner = [unit for unit in units if unit.path]
    resident = sum(unit.gathered for unit in units if unit.stays_gathered or not unit.path)
    passing = [unit for unit in inner if not unit.stays_gathered]
    in_use = max((_gathered_around(unit, passing) for unit in passing), default=0)
    return Sharding(
        throughout=resident + in_use + _buffers(inner),
        at_ends=_buffers(outer),
        kept_gradients={key: size for unit in inner for key, size in unit.kept_gradients.items()},
    )


def _gathered_around(unit: ShardedUnit, units: list[ShardedUnit]) -> int:
    return sum(other.gathered for other in units if f"{unit.path}.".startswith(f"{other.path}."))


def _buffers(units: list[ShardedUnit]) -> int:
    gathered = max((unit.gathered for unit in units), default=0)
    return GATHER_BUFFERS * gathered + REDUCE_BUFFERS * max((unit.reduced for unit in units), default=0)
