"""Works out the memory at each event of a step's backward, from the recording of its forward.

The backward is not watched, so that a budget can be refused before it runs. A large eager operator is probed
in both passes, as a graph's kernels are. A custom Function's backward can only be run, so until it has been
it is taken to need what its forward did.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..cost.calls import Call
from ..cost.devices import Profile, profile_of
from ..cost.scratch import Probe, probe_roughly
from ..cost.times import compute_seconds
from .footprint import Footprint, Place
from .recording import Event, Flow, Recording
from .sharded import Sharding

# The caller's loss and its gradient, which are held all through the backward.
SCALARS, SCALAR_BYTES = 4, 8
SLICING = (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int)
"""Views whose backward fills a new tensor."""
FORMULA_TEMPORARIES = 2
"""Tensors the size of its result that an operator's backward is allowed, if it was not probed."""


@dataclass(eq=False)
class _Life:
    """The events in whose backward one gradient's memory is held."""

    start: int
    stop: int
    nbytes: int


def footprint_of(
    recording: Recording,
    places: Sequence[Place],
    sharding: Sharding,
    freed: Collection[int],
    appetites: Mapping[type, float] | None,
    keeps_results: bool = True,
) -> Footprint:
    """`freed` has the ids of the parameters whose gradients do not stay.

    `appetites` has, for each kind of custom Function, its backward's bytes over its forward's. With None,
    all that is only guessed at is left out: such a backward, temporaries, and sums that may be in place.
    """
    events = [*recording.events, Event("operator", recording.live_at_end, released=recording.released)]
    forward = np.array([forward_peak(event, recording.device) for event in events], np.int64)
    growing, fixed = _Intervals(len(events)), _Intervals(len(events))
    held, own = _Intervals(len(events)), _Intervals(len(events))
    for allocation, needed_from in recording.settled:
        is_let_go = allocation.is_returned and not (allocation.is_kept and keeps_results)
        if is_let_go and allocation.pinned_at is None:
            continue
        needed_from += needed_from == allocation.born and not _reads_its_results(
            events[allocation.born], recording.device
        )
        held.add(
            0 if allocation.is_kept and not is_let_go else needed_from,
            None if allocation.is_eager else allocation.born,
            allocation.nbytes,
        )
    for flow in recording.returned:
        growing.add(0, flow.born, flow.nbytes)
        growing.add(flow.born + 1, None, flow.nbytes)

    flows: dict[Flow, list[int]] = {}
    parameters: dict[tuple[int, int], list[int]] = {}
    differentiated = _differentiated(events)
    for at in differentiated:
        event = events[at]
        for flow in set(event.flows):
            flows.setdefault(flow, []).append(at)
        for parameter in set(event.parameters):
            parameters.setdefault(parameter, []).append(at)
    arriving = [0] * len(events)
    for flow in flows:
        arriving[flow.born] += flow.nbytes * (flow.born >= 0)
    _add_gradients(growing, flows, recording)
    if recording.has_created_graph:
        # Autograd hands back a saved result as a new tensor, so the sum of its two gradients is not seen.
        growing.add_sums(list(differentiated), max((flow.nbytes for flow in flows), default=0))
    for (key, nbytes), readers in parameters.items():
        staying = 0 if key in freed else sharding.kept_gradients.get(key, nbytes)
        fixed.add(readers[0], readers[-1], nbytes)
        fixed.add(0, readers[0], staying)
        fixed.add_sums(readers[:-1], nbytes)

    for at, event in enumerate(events):
        has_backward = at in differentiated and (event.flows or event.parameters)
        if event.kind not in ("graph", "twin") and (has_backward or event.repeated):
            trained = sum(nbytes for _, nbytes in set(event.parameters))
            passing = int(forward[at]) - event.before
            fixed.add(at, at + 1, trained)
            own.add(at, at + 1, _backward(event, trained, arriving[at], passing, recording.device, appetites))
    profile, last = profile_of(recording.device), len(recording.events) - 1
    # If the step ends with a graph, its plan counts them.
    fixed.add(0, last if events[last].kind == "graph" else None, SCALARS * profile.allocated(SCALAR_BYTES))
    sharded = np.full(len(events), sharding.throughout, np.int64)
    sharded[0] += sharding.at_ends
    steady = sharded - [event.released for event in events]
    if appetites is None:
        growing.forget_sums()
        fixed.forget_sums()
    flowing = growing.total()
    backward = held.total() + flowing + own.total()
    allocations = tuple(allocation for allocation, _ in recording.settled if allocation.is_eager)
    passing_bytes = forward - [event.before for event in events]
    workings = tuple(zip((event.name for event in events), passing_bytes, own.total(), strict=True))
    seconds = np.array([_seconds(event, profile) for event in events])
    arrays = forward, backward, flowing, fixed.total(), steady, seconds
    return Footprint(*arrays, tuple(places), allocations, workings, is_at_best=appetites is None)


def forward_peak(event: Event, device: torch.device) -> int:
    """With no probe, a kernel may work in a buffer as large as its result."""
    heights = (
        live + (found.scratch if (found := _probe(call, device)) else made)
        for live, made, call in event.moments
    )
    return max(heights, default=event.before)


def _seconds(event: Event, profile: Profile) -> float:
    """Of its forward."""
    calls = [call for _, _, call in event.moments if call]
    moved = sum(layout.nbytes for call in calls for layout in (*call.inputs, *call.results))
    computing = sum(compute_seconds(call, profile, draws=False) for call in calls)
    return len(event.moments) * profile.launch + moved / profile.bandwidth + computing


def _probe(call: Call | None, device: torch.device) -> Probe | None:
    return None if call is None else probe_roughly(call, device)


def _differentiated(events: Sequence[Event]) -> dict[int, None]:
    """In order, the events that a gradient can reach. None reaches a metric that was computed and dropped."""
    needed: set[Flow] = set()
    found = []
    for at, event in reversed(list(enumerate(events))):
        # A write through a view changes its base, of which no flow is known.
        is_plain = event.kind == "operator" and not event.writes
        if not is_plain or any(flow in needed or flow.reference() is not None for flow in event.made):
            found.append(at)
            needed.update(event.flows)
    return dict.fromkeys(reversed(found))


def _add_gradients(growing: _Intervals, flows: Mapping[Flow, list[int]], recording: Recording) -> None:
    """A sum or a view hands on the very tensor that it is given, which then lives for all its holders."""
    events = recording.events
    made_at = {flow.born: flow for flow in flows if flow.born >= 0 and events[flow.born].handed_on}
    lives: dict[Flow, _Life] = {}
    for flow in sorted(flows, key=lambda each: -each.born):
        *earlier, last = flows[flow]
        source = made_at.get(last) if flow in events[last].handed_on else None
        first = lives[source] if source in lives else _Life(last, last, flow.nbytes)
        first.start = min(first.start, earlier[-1] if earlier else flow.born)
        # A second reader's share makes a tensor of its own.
        lives[flow] = _Life(flow.born, earlier[-1], flow.nbytes) if earlier else first
        if earlier and source not in lives:
            growing.add(first.start, first.stop, first.nbytes)
        growing.add_sums(_sums_out_of_place(flow, flows[flow], recording), flow.nbytes)
    for flow, life in lives.items():
        # A graph's plan counts its incoming gradients.
        if life.start == flow.born >= 0 and events[flow.born].kind == "graph":
            life.start += 1
    for life in set(lives.values()):
        growing.add(life.start, life.stop, life.nbytes)


def _sums_out_of_place(flow: Flow, readers: list[int], recording: Recording) -> list[int]:
    """Autograd adds in place to a tensor that nothing else refers to, unless a dispatch mode is watching."""
    if len(readers) == 1 or recording.is_under_a_mode:
        return readers[:-1]
    first = recording.events[readers[-1]]
    found = _probe(first.moments[0][2], recording.device) if first.kind == "operator" else None
    is_largest = all(
        flow.nbytes >= other for other in (*(f.nbytes for f in first.flows), *dict(first.parameters).values())
    )
    is_new = found is not None and found.gradient_is_new and is_largest and not first.handed_on
    return [] if is_new or first.name in SLICING else readers[-2:-1]


def _reads_its_results(event: Event, device: torch.device) -> bool:
    """In its backward. If not, whatever saved them has let go by then."""
    found = _probe(event.moments[0][2], device) if event.kind == "operator" and event.moments else None
    return found is None or found.saves_results


def _backward(
    event: Event,
    trained: int,
    arriving: int,
    passing: int,
    device: torch.device,
    appetites: Mapping[type, float] | None,
) -> int:
    """What an eager event's backward holds of its own: not its incoming gradient, nor those of parameters."""
    flowing = sum(flow.nbytes for flow in set(event.flows) - event.handed_on)
    if event.kind == "function":
        seen = event.backward
        if seen is None and appetites is None:
            seen = 0
        elif seen is None and appetites and (appetite := appetites.get(type(event.node()))):
            seen = math.ceil(appetite * passing)
        return max(passing, event.repeated) + flowing if seen is None else max(seen - trained, flowing)
    # A result that no later operator reads gets the caller's gradient, or zeros.
    unread = max(event.results - arriving, 0)
    if event.handed_on and not flowing and not trained:
        return event.repeated + unread
    _, made, call = event.moments[0]
    if (found := _probe(call, device)) and found.backward is not None:
        return max(found.backward - trained, flowing) + event.repeated + unread
    if not made and event.results == trained + flowing:  # A whole view: one gradient goes in and out.
        return flowing - arriving + event.repeated
    temporaries = 0 if appetites is None else FORMULA_TEMPORARIES * made
    return flowing + event.repeated + unread + temporaries


class _Intervals:
    """Bytes that are held over ranges of events."""

    def __init__(self, events: int) -> None:
        self._changes, self._sums = [0] * (events + 1), [0] * events

    def add(self, start: int, stop: int | None, nbytes: int) -> None:
        self._changes[max(start, 0)] += nbytes
        self._changes[-1 if stop is None else max(start, stop, 0)] -= nbytes

    def add_sums(self, events: list[int], nbytes: int) -> None:
        """Of two shares of a gradient, out of place. Autograd makes one such sum at a time."""
        for at in events:
            self._sums[at] = max(self._sums[at], nbytes)

    def forget_sums(self) -> None:
        self._sums = [0] * len(self._sums)

    def total(self) -> np.ndarray:
        return np.cumsum(self._changes[:-1]) + self._sums
