"""A loop in a joint graph. Its body stands there once, between two markers, and is planned as it stands.

`open_loop` gives the number of the turn, and totals that start at zero. Nodes of the body that are marked as
adding to one are written as functions, and run in place. After `close_loop`, `loop_results` gives the totals.
Nothing else leaves the body. Once it is scheduled, the body becomes a graph of its own, which `repeat` calls.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile, islice, takewhile
from typing import Any

import torch
from torch import Tensor, fx

from .nodes import producer

aten = torch.ops.aten
ADDS_TO_TOTAL = "ac_compile_adds_to_total"
"""A key of `meta`. The total is the node's first argument."""
IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.addmm.default: aten.addmm_.default,
    aten.index_put.default: aten.index_put_.default,
}


def open_loop(turns: int, shapes: Sequence[Sequence[int]]) -> Any:
    raise NotImplementedError("A marker does not run.")


def close_loop(additions: Sequence[Tensor]) -> Any:
    raise NotImplementedError("A marker does not run.")


def loop_results(closed: None) -> Any:
    raise NotImplementedError("A marker does not run.")


def adds_to_total(node: fx.Node) -> bool:
    return ADDS_TO_TOTAL in node.meta


def is_total(node: fx.Node) -> bool:
    return adds_to_total(node) or producer(node).target is open_loop


def ahead_of_loop(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Empty if there is no loop."""
    ahead = list(takewhile(lambda node: node.target is not open_loop, nodes))
    return ahead if len(ahead) < len(nodes) else []


def loop_body(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    opened = dropwhile(lambda node: node.target is not open_loop, nodes)
    return list(takewhile(lambda node: node.target is not close_loop, islice(opened, 1, None)))


def kinds_of(totals: Sequence[Tensor]) -> str:
    """All but their sizes, as text, which an operator's schema can carry."""
    return json.dumps([(x.dim(), str(x.dtype).removeprefix("torch."), str(x.device)) for x in totals])


def zeros_of(kinds: str, lengths: Sequence[int]) -> list[Tensor]:
    waiting = iter(lengths)
    return [
        torch.zeros([*islice(waiting, rank)], dtype=getattr(torch, dtype), device=device)
        for rank, dtype, device in json.loads(kinds)
    ]


def repeat(
    body: Callable[..., Any],
    turns: int,
    kinds: str,
    lengths: Sequence[int],
    sizes: Sequence[int],
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    """The first total is the number of the turn."""
    totals = zeros_of(kinds, lengths)
    for turn in range(turns):
        totals[0].fill_(turn)
        body(*sizes, *totals, *tensors)
    return totals
