"""Counts the bytes of a generated function at given sizes, as Python will count its references."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..cost.calls import Call, Layout
from ..cost.devices import profile_of
from ..cost.scratch import probe
from ..joint import Sizes
from ..planner import Part, most_bytes
from ._torch.wrapper import Extent

Storages = dict[str, tuple[int, Part | None]]
"""By the name that each was allocated under, its bytes and the part of a split that they grow with."""


@dataclass(frozen=True)
class Reading:
    peak: int
    outputs: list[Storages]
    """What each output holds. Nothing, if it is an input or a number."""


@dataclass
class Transcript:
    """What a generated function does with memory, in symbolic sizes."""

    events: list[tuple[Any, ...]] = field(default_factory=list)
    """A method of `Ledger`, and its arguments."""
    outputs: list[str | None] = field(default_factory=list)
    reused: list[tuple[Extent, int, int]] = field(default_factory=list)
    """Freed buffers that are kept from one line to another."""

    def count(self, sizes: Sizes, device: torch.device, inputs: dict[str, Storages]) -> Ledger:
        ledger = Ledger(sizes, device, inputs)
        for method, *args in self.events:
            method(ledger, *args)
        return ledger

    def read(self, sizes: Sizes, device: torch.device, inputs: dict[str, Storages]) -> Reading:
        ledger = self.count(sizes, device, inputs)
        heights = np.array(ledger.heights)
        for extent, start, stop in self.reused:
            heights[start:stop] += ledger.bytes_of(extent)
        return Reading(int(heights.max()), [ledger.holds.get(name or "", {}) for name in self.outputs])


class Ledger:
    def __init__(self, sizes: Sizes, device: torch.device, inputs: dict[str, Storages]) -> None:
        self.sizes, self.device = sizes, device
        self.holds: dict[str, Storages] = {}
        self.references: Counter[str] = Counter()
        self.held: Counter[Part | None] = Counter()
        self.scratch = 0
        self.heights: list[int] = []
        for name, storages in inputs.items():
            # The forward's names for its storages mean something else here.
            self._bind(name, {f"saved {storage}": size for storage, size in storages.items()})

    def allocate(self, name: str, extent: Extent) -> None:
        self._bind(name, {name: (self.bytes_of(extent), self.sizes.part_of(extent.shape))})

    def alias(self, name: str, others: list[str]) -> None:
        self._bind(name, {s: size for other in others for s, size in self.holds.get(other, {}).items()})

    def release(self, name: str) -> None:
        for storage, (size, part) in self.holds.pop(name, {}).items():
            self.references[storage] -= 1
            self.held[part] -= size * (self.references[storage] == 0)

    def call(self, traced: Call, inputs: list[Extent], extra: int) -> None:
        """Inductor chooses its own strides, and kernels copy what they cannot read as it is."""
        waiting = list(map(self._layout, inputs))

        def as_compiled(value: object) -> object:
            if not isinstance(value, Extent):
                return self.sizes(value)
            layout = self._layout(value)
            found = next((each for each in waiting if replace(each, strides=layout.strides) == layout), None)
            return waiting.pop(waiting.index(found)) if found else layout

        results: Any = traced.results
        call = replace(traced.map(as_compiled), results=tuple(map(self._layout, results)))
        self.scratch = max(self.scratch, extra + probe(call, self.device).scratch)

    def loop(self, body: Transcript | int) -> None:
        peak = body if isinstance(body, int) else body.read(self.sizes, self.device, {}).peak
        self.scratch = max(self.scratch, peak)

    def end_line(self) -> None:
        self.heights.append(most_bytes((size, part) for part, size in self.held.items()) + self.scratch)
        self.scratch = 0

    def bytes_of(self, extent: Extent) -> int:
        if extent.device != self.device:
            return 0
        elements = max(self.sizes.most(extent.elements), 0)
        return profile_of(self.device).allocated(elements * extent.dtype.itemsize)

    def _bind(self, name: str, storages: Storages) -> None:
        for storage, (size, part) in storages.items():
            self.held[part] += size * (self.references[storage] == 0)
            self.references[storage] += 1
        self.release(name)
        self.holds[name] = storages

    def _layout(self, extent: Extent) -> Layout:
        shape = tuple(max(self.sizes(size), 0) for size in extent.shape)
        if len(extent.strides) < len(shape):  # It is sparse.
            return Layout.dense(shape, range(len(shape))[::-1], extent.dtype, extent.device)
        return Layout(shape, tuple(map(self.sizes, extent.strides)), extent.dtype, extent.device)
