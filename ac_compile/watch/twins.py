"""Spares the recording of uncompiled blocks that do just what an earlier one of the same step did.

Recording an operator takes longer than running a small one, and a model's blocks are mostly alike. So once a
step has shown that equal blocks on equal inputs run the same operators, only the first is recorded. The
others are tallied, which is enough to tell that they are still its twins.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .footprint import Place

COPIES = 3
"""Of what a block makes beyond its model: the tensor, its gradient and a temporary."""


class Tally:
    """The operators of one call, and the sizes of their results."""

    __slots__ = ("digest", "is_all", "made")

    def __init__(self, is_all: bool) -> None:
        self.is_all = is_all
        """Nothing else is noted of them."""
        self.digest = self.made = 0

    def note(self, op: Any, result: Any) -> None:
        if op is _DETACH:  # Autograd does that to what it saves, and the tape in another way.
            return
        if isinstance(result, Tensor):
            nbytes = result.numel() * result.element_size()
        elif isinstance(result, (tuple, list)):
            nbytes = sum(x.numel() * x.element_size() for x in result if isinstance(x, Tensor))
        else:
            return
        self.digest = hash((self.digest, id(op), nbytes))
        self.made += nbytes


_DETACH = torch.ops.aten.detach.default


@dataclass(frozen=True)
class Original:
    """A call that was recorded in full."""

    place: Place
    tally: Tally
    held: int
    """If it is kept, and besides its outputs."""

    def excess_of(self, twin: Tally) -> int:
        return COPIES * max(twin.made - self.tally.made, 0)


class Twins:
    """What a run has learned of each kind of block."""

    def __init__(self) -> None:
        self._alike: set[Hashable] = set()
        self._unlike: set[Hashable] = set()
        self._seen_alike: set[Hashable] = set()

    def are_alike(self, kind: Hashable) -> bool:
        return kind in self._alike and kind not in self._unlike

    def compare(self, kind: Hashable, original: Original, other: Tally) -> None:
        (self._seen_alike if other.digest == original.tally.digest else self._unlike).add(kind)

    def rule_out(self, kind: Hashable) -> None:
        self._unlike.add(kind)

    def end_step(self) -> None:
        """Two calls that agree may be chance. All of a step's are taken as proof."""
        self._alike |= self._seen_alike
