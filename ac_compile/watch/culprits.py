"""Names what eager code holds at a step's peak, for the error."""

from __future__ import annotations

from collections.abc import Iterator

from ..plan import TensorInfo
from ..step import StepPlan, Uncompiled
from .footprint import Footprint, Place
from .recording import SAVED_BY_A_TWIN, Allocation


def eager_tensors(footprint: Footprint, ran: StepPlan) -> Iterator[TensorInfo]:
    number, is_inside = divmod(ran.heights.index(ran.peak), 2)
    repeated = [option.way is Uncompiled.REPEATED for option in ran.options]
    forward, backward = footprint.passes(are_repeated=bool(is_inside) and repeated[number])
    places = [Place(0, 0), *footprint.places, Place(len(forward), len(forward))]
    earlier, later = places[number : number + 2]
    events = range(later.start, later.stop) if is_inside else range(earlier.stop, later.start)
    if not events:
        return
    event = max(events, key=lambda at: max(forward[at], backward[at]))
    earlier_repeats = [
        place for place, is_so in zip(footprint.places[:number], repeated, strict=False) if is_so
    ]
    dropped = {each for place in earlier_repeats if place.span for each in place.span.dropped}
    twins = {place.start + 1 for place in earlier_repeats if place.original}
    dropped.update(
        each for each in footprint.allocations if each.born in twins and each.maker == SAVED_BY_A_TWIN
    )
    for allocation in footprint.allocations:
        if allocation.is_kept or (allocation.born <= event and allocation not in dropped):
            yield _described(allocation)
    name, in_forward, in_backward = footprint.workings[event]
    if forward[event] > backward[event]:
        rows = {f"the forward of {name}": in_forward}
    else:
        rows = {
            f"the backward of {name}": in_backward,
            "activations' gradients": footprint.flowing[event],
            "parameters' gradients": footprint.gradients[event],
        }
    yield from (TensorInfo(what, "", "", (), "", int(nbytes)) for what, nbytes in rows.items() if nbytes > 0)


def _described(allocation: Allocation) -> TensorInfo:
    shape, dtype = allocation.form or ((), "")
    name = str(dtype).removeprefix("torch.")
    return TensorInfo(str(allocation.maker), "", "eager", tuple(shape), name, allocation.nbytes)
