"""The outline of a graph's sections, worked out from the graph alone. It needs no step to have run.

Each section's plans count its own tensors. What is left is the gradients that pass by it, and those that
later sections have finished. `compile` plans a first step by this, and `explain` has nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from ..joint import leaves
from ..step import Call, Fixed, Offer, Option, Outline, Segment
from ._torch.cutting import Section
from ._torch.kept import Measure, example_of

SLACK = 2**14
"""Bytes, for the loss and its gradient, and for generators' states while a section runs again."""


@dataclass(frozen=True)
class Link:
    """What a section's own plans do not count."""

    left: int = 0
    """The gradients that it alone makes, and that stay until the step ends."""
    passing: int = 0
    """Other gradients, and returned tensors, that are there during its backward."""
    handed_on: int = 0
    """Its output, if only the next section reads that and it can be made again."""
    movable: int | None = 0
    """The inputs that it is the last reader of, less its outputs."""
    idle: int = 0
    """As a `Segment` has it."""
    copied: int = 0
    """What is there for a moment between the next section's backward and its own."""
    state: int = 0
    """What is kept so that it can run again."""
    forward_share: float = Segment.forward_share


def sizes_of(nodes: Collection[Any], bytes_of: Measure, only_gradients: bool = False) -> list[int]:
    """Of the tensors that these nodes of Dynamo's stand for."""
    tensors = (x for x in leaves([*map(example_of, nodes)]) if isinstance(x, torch.Tensor))
    return [bytes_of(x) for x in tensors if x.requires_grad or not only_gradients]


def links_of(
    sections: Sequence[Section],
    returned: Collection[fx.Node],
    bytes_of: Measure,
    freed: Collection[fx.Node] = (),
    tied: Collection[fx.Node] = (),
) -> list[Link]:
    """`freed` has the inputs whose gradients do not stay, and `tied` those whose are summed in place.

    Whoever knows that a section cannot run twice has to clear its `handed_on`, and its `idle` if it may hold
    its own outputs.
    """

    def size(nodes: Collection[fx.Node], only_gradients: bool = False) -> int:
        return sum(sizes_of(nodes, bytes_of, only_gradients))

    born = {node: at for at, section in enumerate(sections) for node in section.outputs}
    readers: dict[fx.Node, list[int]] = {node: [] for node in born}
    for at, section in enumerate(sections):
        for node in section.inputs:
            readers.setdefault(node, []).append(at)
    left, passing, copied = ([0] * len(sections) for _ in range(3))
    for node, places in readers.items():
        made, gradient = born.get(node, -1), size([node], only_gradients=True)
        if node in returned:
            places = [*places, len(sections)]
            passing[: max(made, 0)] = (each + size([node]) for each in passing[: max(made, 0)])
        if made < 0 and len(places) == 1:
            left[places[0]] += 0 if node in freed else gradient
            continue
        for at in range(made + 1, places[-1]):
            passing[at] += gradient
        if node in tied:
            # The copy is made as the last reader's backward ends, beside all of its gradients.
            copied[places[-1] - 1] += gradient + size(sections[places[-1]].inputs, only_gradients=True)
            continue
        for at in places[:-1]:  # Autograd may add a second reader's share out of place.
            passing[at] += gradient

    def handed_on(at: int, section: Section) -> int:
        if len(section.outputs) != 1 or readers[output := section.outputs[0]] != [at + 1]:
            return 0
        return size([output]) if output not in returned and section.makes_its_outputs else 0

    def idle(section: Section) -> int:
        """With one way for a gradient to arrive, its backward comes after that of whatever saved this."""
        trained = [node for node in section.outputs if size([node], only_gradients=True)]
        if len(trained) != 1 or len(readers[trained[0]]) != 1 or trained[0] in returned:
            return 0
        return size(trained) if section.makes_its_outputs else 0

    movable = _movable(sections, returned, bytes_of)
    return [
        Link(left[at], passing[at], handed_on(at, each), movable[at], idle(each), copied[at])
        for at, each in enumerate(sections)
    ]


def _movable(sections: Sequence[Section], returned: Collection[fx.Node], bytes_of: Measure) -> list[int]:
    """An output can leave with the saved tensors of the last section that reads it, or a view of it."""

    def storages(nodes: Collection[fx.Node]) -> dict[object, torch.Tensor]:
        examples = (x for x in leaves([*map(example_of, nodes)]) if isinstance(x, torch.Tensor))
        return {x.untyped_storage(): x for x in examples}

    last_use = {storage: at for at, section in enumerate(sections) for storage in storages(section.inputs)}
    last_use |= dict.fromkeys(
        storages([node for node in returned if isinstance(node, fx.Node)]), len(sections)
    )
    found = [0] * (len(sections) + 1)
    for at, section in enumerate(sections):
        given = storages(section.inputs)
        for storage, output in storages(section.outputs).items():
            nbytes = 0 if storage in given else bytes_of(output)
            found[at] -= nbytes
            found[last_use.get(storage, at)] += nbytes
    return found


def without_backward(section: Section, bytes_of: Measure) -> Option:
    """At most."""
    return Option(sum(sizes_of(section.nodes, bytes_of)), sum(sizes_of(section.outputs, bytes_of)))


def gradients_after(links: Sequence[Link]) -> list[int]:
    """For each section, and then for none, the gradients that are finished when its backward begins."""
    *later, everything = accumulate((link.left for link in reversed(links)), initial=0)
    return [*reversed(later), everything]


def outline_of(
    links: Sequence[Link], offers: Sequence[Offer], throughout: int = 0, at_the_end: int = 0
) -> Outline:
    """The last two are amounts that no section causes."""
    base = throughout + sum(link.state for link in links)
    *finished, everything = gradients_after(links)
    segments = []
    for link, offer, gradients in zip(links, offers, finished, strict=True):
        around = base + link.passing + gradients
        after = max(around, base + link.copied + gradients)
        segments.append(
            Segment(
                offer,
                around,
                after,
                link.handed_on,
                link.forward_share,
                movable=link.movable,
                idle=link.idle,
            )
        )
    return Outline(tuple(segments), base + everything + at_the_end)


@dataclass(frozen=True)
class Forecast:
    """The memory of a step that is nothing but one graph."""

    links_at: Callable[[dict[Any, int]], tuple[list[Link], list[Option]]]
    """For the values of its symbols, each section's link, and what it takes if it is not compiled."""
    sizes: dict[Any, int]
    """Those that it was called with."""
    throughout: int = 0
    eager_peak = (0, 0)

    @classmethod
    def of_whole(cls, state: int) -> Forecast:
        """Its plan counts all that it returns."""
        return cls(lambda _: ([Link(state=state)], [Option(0, 0)]), {})

    def outline(self, calls: Sequence[Any], growth: float = 1.0, is_forecast: bool = False) -> Outline:
        links, plainly = self.links_at(self.sizes | _sizes_in(calls))
        links = [
            link if call.is_compiled else replace(link, movable=None)
            for call, link in zip(calls, links, strict=True)
        ]
        offers = [call if call.is_compiled else Fixed(own) for call, own in zip(calls, plainly, strict=True)]
        return outline_of(links, offers, self.throughout)


def _sizes_in(calls: Sequence[Call]) -> dict[Any, int]:
    return {symbol: size for call in calls for symbol, size in call.sizes}
