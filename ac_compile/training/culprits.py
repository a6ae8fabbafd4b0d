"""Names what eager code holds at a step's peak, for the error."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ..plan import TensorInfo
from .footprint import Footprint
from .survey import Block


def eager_tensors(footprint: Footprint, repeated: Collection[int], place: int) -> Iterator[TensorInfo]:
    """`place` counts as `heights` does: the code before the first graph call, that call, and so on."""
    forward, backward = footprint.passes(repeated=repeated)
    edges = (-1, *footprint.calls, len(forward))
    span = [edges[place // 2 + 1]] if place % 2 else range(edges[place // 2] + 1, edges[place // 2 + 1])
    if not span:
        return
    event = max(span, key=lambda at: max(forward[at], backward[at]))
    stretches = (footprint.stretches[number] for number in repeated)
    dropped = [range(each.start, each.stop) for each in stretches if each.stop <= event]
    for block in footprint.blocks:
        if block.is_kept or (block.born <= event and not any(block.born in events for events in dropped)):
            yield _described(block)
    if not footprint.workings:
        return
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


def _described(block: Block) -> TensorInfo:
    shape, dtype = block.form or ((), "")
    return TensorInfo(
        str(block.maker), "", "eager", tuple(shape), str(dtype).removeprefix("torch."), block.nbytes
    )
