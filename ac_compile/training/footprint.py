"""The memory around the graphs of a step, in both passes: eager tensors, gradients, and what is returned.

It is worked out from the survey of one forward, so that a budget can be refused before the backward runs.
A large eager operator is probed in both passes, as a graph's kernels are. A custom Function's backward can
only be run, so until it has been it is taken to need what its forward did.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..cost.calls import Call
from ..cost.devices import profile_of
from ..cost.scratch import Probe, probe_roughly
from .sharded import Sharding
from .sharing import Surroundings
from .stretches import Stretch
from .survey import Block, Event, Flow, Survey

# The caller's loss and its gradient, which are held all through the backward.
SCALARS, SCALAR_BYTES = 4, 8
FORMULA_TEMPORARIES = 2
"""Tensors the size of its result that an operator's backward is allowed, if it was not probed."""


@dataclass(frozen=True)
class Footprint:
    """Bytes at each event, with no eager code repeated."""

    forward: np.ndarray
    backward: np.ndarray
    flowing: np.ndarray
    """The part of `backward` that is gradients on their way. These three grow with the batch."""
    gradients: np.ndarray
    """Set by the parameters."""
    sharded: np.ndarray
    """The same, but in both passes."""
    calls: tuple[int, ...]
    """The events that are graph calls."""
    stretches: tuple[Stretch, ...] = ()
    blocks: tuple[Block, ...] = ()
    """What eager code holds for the backward. This and the next are for errors."""
    workings: tuple[tuple[object, int, int], ...] = ()
    """Each event's name, and the bytes of its own in each pass."""

    @classmethod
    def alone(cls, state: int) -> Footprint:
        """For a step that is one graph, whose plan counts all that it returns."""
        nothing = np.zeros(3, np.int64)
        return cls(nothing, np.array([0, state, 0]), nothing, nothing, nothing, (1,))

    def passes(self, growth: float = 1.0, repeated: Collection[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """`repeated` has the numbers of the stretches that are repeated."""
        forward, backward = self.forward.copy(), self.backward.copy()
        for number in repeated:
            self.stretches[number].repeat(forward, backward, self.flowing)
        return forward * growth, backward * growth + self.gradients

    def surroundings(self, growth: float = 1.0, repeated: Collection[int] = ()) -> Surroundings:
        total = np.ceil(np.maximum(*self.passes(growth, repeated))) + self.sharded
        gaps = zip((-1, *self.calls), (*self.calls, len(total)), strict=True)
        return Surroundings(
            tuple(int(total[event]) for event in self.calls),
            tuple(int(total[start + 1 : stop].max(initial=0)) for start, stop in gaps),
        )


def footprint_of(
    survey: Survey, stretches: Sequence[Stretch], sharding: Sharding, appetites: Mapping[type, float]
) -> Footprint:
    """`appetites` has, for each kind of custom Function, its backward's bytes over its forward's."""
    events = [*survey.events, Event("operator", survey.live_at_end)]
    forward = np.array([forward_peak(event, survey.device) for event in events], np.int64)
    growing, fixed = _Spans(len(events)), _Spans(len(events))
    held, own = _Spans(len(events)), _Spans(len(events))
    for block, needed_from in survey.settled:
        needed_from += needed_from == block.born and not _reads_its_results(events[block.born], survey.device)
        held.add(0 if block.is_kept else needed_from, None if block.is_eager else block.born, block.nbytes)
    for flow in survey.returned:
        growing.add(0, flow.born, flow.nbytes)
        growing.add(flow.born + 1, None, flow.nbytes)

    flows: dict[Flow, list[int]] = {}
    parameters: dict[tuple[int, int], list[int]] = {}
    for at, event in enumerate(events):
        for flow in set(event.flows):
            flows.setdefault(flow, []).append(at)
        for parameter in set(event.parameters):
            parameters.setdefault(parameter, []).append(at)
    arriving = [0] * len(events)
    for flow in _shared(flows, events):
        del flows[flow]
    for flow, readers in flows.items():
        growing.add_gradient(flow.born, readers, flow.nbytes, flow.nbytes)
        arriving[flow.born] += flow.nbytes * (flow.born >= 0)
    for (key, nbytes), readers in parameters.items():
        fixed.add_gradient(-1, readers, nbytes, sharding.kept_gradients.get(key, nbytes))

    for at, event in enumerate(events):
        if event.kind != "graph" and (event.flows or event.parameters or event.repeated):
            trained = sum(nbytes for _, nbytes in set(event.parameters))
            passing = int(forward[at]) - event.before
            fixed.add(at, at + 1, trained)
            own.add(at, at + 1, _backward(event, trained, arriving[at], passing, survey.device, appetites))
    calls = tuple(at for at, event in enumerate(events) if event.kind == "graph")
    last = len(survey.events) - 1  # If that is a graph, its plan counts them.
    fixed.add(0, last if last in calls else None, SCALARS * profile_of(survey.device).allocated(SCALAR_BYTES))
    sharded = np.full(len(events), sharding.throughout, np.int64)
    sharded[0] += sharding.at_ends
    flowing = growing.total() + arriving
    backward = held.total() + growing.total() + own.total()
    blocks = tuple(block for block, _ in survey.settled if block.is_eager)
    passing_bytes = forward - [event.before for event in events]
    workings = tuple(
        zip((event.name for event in events), passing_bytes, own.total() - arriving, strict=True)
    )
    return Footprint(
        forward, backward, flowing, fixed.total(), sharded, calls, tuple(stretches), blocks, workings
    )


def growth_of(ratios: Sequence[float], power: float = 2.0) -> float:
    """The most that memory grows by as sizes grow by these ratios, if one of them may count to a power."""
    return math.prod(ratios) * max(ratios, default=1.0) ** (power - 1)


def forward_peak(event: Event, device: torch.device) -> int:
    """With no probe, a kernel may work in a buffer as large as its result."""
    heights = (
        live + (found.scratch if (found := _probe(call, device)) else made)
        for live, made, call in event.moments
    )
    return max(heights, default=event.before)


def _probe(call: Call | None, device: torch.device) -> Probe | None:
    return None if call is None else probe_roughly(call, device)


def _is_sum(event: Event) -> bool:
    """Of two tensors like its result. It hands both the gradient that it is given."""
    call = event.moments[0][2] if event.kind == "operator" and len({*event.flows}) == 2 else None
    if call is None or call.target is not torch.ops.aten.add.Tensor or call.kwargs:
        return False
    return len({(layout.shape, layout.dtype) for layout in (*call.inputs, *call.results)}) == 1


def _shared(flows: Mapping[Flow, list[int]], events: Sequence[Event]) -> set[Flow]:
    """The gradients of residual branches, each of which is the tensor that its skip connection holds."""
    found = set()
    for at, event in enumerate(events):
        if not _is_sum(event):
            continue
        skip, flow = sorted(event.flows, key=lambda each: each.born)
        *earlier, last = flows[skip]
        while last == at and len(flows[flow]) == 1 and flow.nbytes == skip.nbytes:
            if max([skip.born, *earlier]) >= flow.born:
                break
            found.add(flow)
            maker = events[flow.born]
            if maker.kind != "operator" or len(maker.flows) != 1 or not maker.hands_gradient_on:
                break
            (flow,) = maker.flows
    return found


def _reads_its_results(event: Event, device: torch.device) -> bool:
    """In its backward. If not, whatever saved them has let go by then."""
    found = _probe(event.moments[0][2], device) if event.kind == "operator" else None
    return found is None or found.saves_results


def _backward(
    event: Event,
    trained: int,
    arriving: int,
    passing: int,
    device: torch.device,
    appetites: Mapping[type, float],
) -> int:
    """What an eager event's backward holds of its own, but for the gradients of parameters."""
    flowing = sum(flow.nbytes for flow in set(event.flows))
    if event.kind == "function":
        seen = event.backward
        if seen is None and (appetite := appetites.get(type(event.node()))):
            seen = math.ceil(appetite * passing)
        return arriving + (max(passing, event.repeated) + flowing if seen is None else max(seen - trained, 0))
    if _is_sum(event):
        return arriving + event.repeated
    _, made, call = event.moments[0]
    if (found := _probe(call, device)) and found.backward is not None:
        return arriving + max(found.backward - trained, flowing) + event.repeated
    hands_on = not made and event.results == trained + flowing  # As a view of the whole tensor does.
    return flowing + event.repeated + (0 if hands_on else event.results + FORMULA_TEMPORARIES * made)


class _Spans:
    """Bytes that are held over ranges of events."""

    def __init__(self, events: int) -> None:
        self._changes, self._sums = [0] * (events + 1), [0] * events

    def add(self, start: int, stop: int | None, nbytes: int) -> None:
        self._changes[max(start, 0)] += nbytes
        self._changes[-1 if stop is None else max(start, stop, 0)] -= nbytes

    def add_gradient(self, born: int, readers: list[int], nbytes: int, finished: int) -> None:
        self.add(readers[0], readers[-1], nbytes)
        self.add(born + 1, readers[0], finished)
        # Autograd may add a second reader's share out of place, one tensor at a time.
        for at in readers[:-1]:
            self._sums[at] = max(self._sums[at], nbytes)

    def total(self) -> np.ndarray:
        return np.cumsum(self._changes[:-1]) + self._sums
