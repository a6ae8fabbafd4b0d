"""The true peak of what Inductor built, from the allocations in the code that it generated."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import fx

from ..cost.calls import Call, Layout
from ..cost.devices import profile_of
from ..cost.scratch import probe
from ..joint import Sizes, ops
from ..planner import Part, most_bytes
from ._torch.wrapper import Extent
from .loops import body_of

_COMMENT = "# ac_compile: "
Storages = dict[str, tuple[int, Part | None]]
"""By the name that each was allocated under, its bytes and the part of a split that they grow with."""


@dataclass(frozen=True)
class Reading:
    peak: int
    outputs: list[Storages]
    """What each output holds. Nothing, if it is an input or a number."""

    @classmethod
    def find(cls, source: str) -> Reading:
        """The last one in a generated file is the main function's."""
        peak, outputs = json.loads(re.findall(f"^{_COMMENT}(.*)$", source, re.MULTILINE)[-1])
        return cls(peak, [{name: (n, p and Part(*p)) for name, (n, p) in each.items()} for each in outputs])


class Ledger:
    """Counts references as Python will when it runs the generated function."""

    def __init__(
        self,
        sizes: Sizes,
        device: torch.device,
        inputs: dict[str, Storages],
        inner_peaks: list[int],
        is_inner: bool,
    ) -> None:
        self.sizes, self.device, self.is_inner = sizes, device, is_inner
        self.inner_peaks = inner_peaks
        """Of the subgraphs generated so far, which come before the function that calls them."""
        self.holds: dict[str, Storages] = {}
        self.references: Counter[str] = Counter()
        self.held: Counter[Part | None] = Counter()
        self.scratch = 0
        self.heights: list[int] = []
        for name, storages in inputs.items():
            # The forward's names for its storages mean something else here.
            self._bind(name, {f"saved {storage}": size for storage, size in storages.items()})

    def allocate(self, name: str, extent: Extent) -> None:
        self._bind(name, {name: (self._bytes(extent), self.sizes.part_of(extent.shape))})

    def alias(self, name: str, others: list[str]) -> None:
        self._bind(name, {s: size for other in others for s, size in self.holds.get(other, {}).items()})

    def release(self, name: str) -> None:
        for storage, (size, part) in self.holds.pop(name, {}).items():
            self.references[storage] -= 1
            self.held[part] -= size * (self.references[storage] == 0)

    def call(self, node: fx.Node | None, inputs: list[Extent]) -> None:
        if node is None or node.op != "call_function":
            return
        if (body := body_of(node)) is not None:
            self.scratch = max(self.scratch, Reading.find(body).peak)
            return
        call, extra = Call.of(node, self.sizes), 0
        if node.target in (ops.run_and_save_rng_state, ops.run_with_rng_state):
            at = int(node.target is ops.run_with_rng_state)
            state = (call.inputs if at else call.results)[0]
            extra = state.nbytes * (state.device == self.device)
            call = Call(call.args[at], call.args[at + 1 :], call.kwargs, call.results[1 - at :])
        elif ops.is_higher_order(node.target):
            extra = max(self.inner_peaks, default=0)
        self.scratch = max(self.scratch, extra + probe(self._as_compiled(call, inputs), self.device).scratch)

    def end_line(self) -> None:
        self.heights.append(most_bytes((size, part) for part, size in self.held.items()) + self.scratch)
        self.scratch = 0

    def finish(self, outputs: list[str | None]) -> str:
        self.end_line()
        self.profile = np.array(self.heights)
        self.peak = max(self.heights)
        if self.is_inner:
            self.inner_peaks.append(self.peak)
            return ""
        return _COMMENT + json.dumps([self.peak, [self.holds.get(name or "", {}) for name in outputs]])

    def may_hold(self, extent: Extent, start: int, stop: int) -> bool:
        """Reuse saves an allocation, and is allowed wherever it does not raise the peak."""
        between, size = self.profile[start:stop], self._bytes(extent)
        if between.max() + size > self.peak:
            return False
        between += size
        return True

    def _bind(self, name: str, storages: Storages) -> None:
        for storage, (size, part) in storages.items():
            self.held[part] += size * (self.references[storage] == 0)
            self.references[storage] += 1
        self.release(name)
        self.holds[name] = storages

    def _bytes(self, extent: Extent) -> int:
        if extent.device != self.device:
            return 0
        return profile_of(self.device).allocated(
            max(self.sizes.most(extent.elements), 0) * extent.dtype.itemsize
        )

    def _as_compiled(self, call: Call, inputs: list[Extent]) -> Call:
        """Inductor chooses its own strides, and kernels copy what they cannot read as it is."""
        waiting = [
            Layout(tuple(map(self.sizes, x.shape)), tuple(map(self.sizes, x.strides)), x.dtype, x.device)
            for x in inputs
        ]

        def restride(value: object) -> object:
            if isinstance(value, Layout):
                for found in waiting:
                    if replace(found, strides=value.strides) == value:
                        waiting.remove(found)
                        return found
            return value

        return call.map(restride)
