"""A weight that two sections read, as a tied embedding is, gets its gradient in two shares.

Autograd adds the second to the first in place only if nothing else refers to the first, which a compiler does
not promise. Otherwise there are three such tensors just as the step ends, when every other gradient exists
too. So the first share is copied as it is made, long before that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from ..eager import tensors
from ._torch.cutting import Section
from ._torch.kept import example_of


def tied_weights(sections: Sequence[Section]) -> dict[fx.Node, int]:
    """Each with the place of its last reader."""
    readers = Counter(node for section in sections for node in section.inputs if node.op == "placeholder")
    last = {node: place for place, section in enumerate(sections) for node in section.inputs}
    weights = (node for node, count in readers.items() if count == 2)
    return {node: last[node] for node in weights if _is_trained(example_of(node))}


def copy_first_share(weight: Tensor, results: Sequence[Any]) -> None:
    """`results` are those of its last reader."""
    for node in filter(None, {getattr(result, "grad_fn", None) for result in results}):
        for slot, (target, _) in enumerate(node.next_functions):
            if getattr(target, "variable", None) is weight and tensors.is_plain(weight):
                node.register_hook(partial(_with_a_copy, slot))


def _is_trained(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad


def _with_a_copy(slot: int, gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    share = gradients[slot]
    return (*gradients[:slot], None if share is None else share.clone(), *gradients[slot + 1 :])
