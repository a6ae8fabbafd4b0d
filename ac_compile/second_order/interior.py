"""Outputs of a graph that its other outputs are computed from.

To autograd a compiled graph is one node, whose outputs do not depend on each other. So a later gradient with
respect to such an *interior* output would miss all that the graph did with it. Graphs are cut there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._torch import nodes


def interior_among(outputs: Sequence[Any]) -> list[int]:
    """Their places among these traced values. Nobody takes a gradient with respect to a scalar."""
    made = [x for x in outputs if isinstance(x, Tensor) and x.grad_fn is not None]
    # A view of another output is made from that, outside the node.
    waiting = [x.grad_fn for x in made if not any(nodes.base_of(x) is other is not x for other in made)]
    seen, read = set(waiting), set()
    while waiting:
        for earlier, number in waiting.pop().next_functions:
            read.add((earlier, number))
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    places = (place for place, x in enumerate(outputs) if any(x is each for each in made) and x.dim())
    return [place for place in places if (outputs[place].grad_fn, outputs[place].output_nr) in read]
