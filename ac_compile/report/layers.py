"""Tracing a deep model with only its first few layers, which stand for all the others.

Tracing takes longer than all else in a report. Only Transformers' layers are left out, since they are known
to be called in order, and to say in their attributes whatever sets one apart.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from torch import nn

from ..joint.names import dotted
from ..segments import cutting
from ..segments.forecast import Link

FEWEST = 10
"""Layers. With fewer, `compile` keeps the graph whole, and so does the report."""
_OWN_PLACE = ("layer_idx", "layer_id", "layer_number")


class NotRepeated(Exception):
    """The trace shows that the layers do more than hand a tensor on."""


@dataclass(frozen=True)
class Layers:
    path: str
    modules: nn.ModuleList
    alike: list[int]
    """For each layer, the first like it that is not the very first, whose input may need no gradient."""

    @property
    def traced(self) -> int:
        return max(self.alike) + 1


@dataclass(frozen=True)
class Place:
    """A section of the whole model."""

    block: str
    like: int
    """The traced section whose plans it takes."""
    own: int
    """The one whose surroundings it has."""


def repeated_layers(model: nn.Module) -> list[Layers]:
    found = []
    for name, layers in model.named_modules():
        is_long = isinstance(layers, nn.ModuleList) and len(layers) >= FEWEST
        if is_long and all(hasattr(layer, "gradient_checkpointing") for layer in layers):
            kinds = list(map(_kind, layers))
            first = {kind: place for place, kind in reversed(list(enumerate(kinds))) if place}
            found.append(Layers(dotted(f".model.{name}"), layers, [first.get(kind, 0) for kind in kinds]))
    return [layers for layers in found if layers.traced < len(layers.alike)]


@contextmanager
def shortened(lists: Sequence[Layers]) -> Iterator[None]:
    whole = [list(layers.modules) for layers in lists]
    try:
        for layers in lists:
            del layers.modules[layers.traced :]
        yield
    finally:
        for layers, members in zip(lists, whole, strict=True):
            layers.modules.extend(islice(members, len(layers.modules), None))


def places_of(
    sections: Sequence[cutting.Section], links: Sequence[Link], lists: Sequence[Layers]
) -> list[Place]:
    """The sections that the whole model would have had."""
    places = [[Place(section.block, at, at)] for at, section in enumerate(sections)]
    for layers in lists:
        paths = [f"{layers.path}.{number}" for number in range(len(layers.alike))]
        found = [at for at, section in enumerate(sections) if section.block in paths]
        if not found or found != list(range(found[0], found[0] + layers.traced)):
            raise NotRepeated
        if not all(links[at].handed_on for at in found[1:]):
            raise NotRepeated
        for at, path, like in zip(found, paths, layers.alike, strict=False):
            places[at] = [Place(path, found[like], at)]
        # What passes by the last layer that reads it is less than for the others.
        busiest = max(found, key=lambda at: links[at].passing)
        rest = islice(zip(paths, layers.alike, strict=True), layers.traced, None)
        places[found[-1]] += (Place(path, found[like], busiest) for path, like in rest)
    return [place for some in places for place in some]


def _kind(layer: nn.Module) -> Hashable:
    plain = bool | int | float | str | tuple | None
    return tuple(
        (
            type(module),
            repr(
                [
                    item
                    for item in vars(module).items()
                    if isinstance(item[1], plain) and item[0] not in _OWN_PLACE
                ]
            ),
            *(
                (x.shape, x.dtype, x.requires_grad)
                for x in (*module.parameters(False), *module.buffers(False))
            ),
        )
        for module in layer.modules()
    )
