"""The largest batch that the user expects, and what a step would take at its sizes.

No step is run at those sizes, as that would have the effects of the user's Python. An early step's recording
is scaled up: graphs exactly, and eager code in proportion to the batch, which is the least that it grows.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..segments.failures import CannotCompile
from ..step import Call, Limit, Memory, Outline, StepPlan, solver
from .inputs import named_tensors

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Growth:
    """From one batch to the largest."""

    pairs: frozenset[tuple[int, int]] = frozenset()
    """Each size that grows, before and after."""

    @property
    def ratio(self) -> float:
        return math.prod(new / old for old, new in self.pairs)

    def of(self, size: int) -> int:
        """A size that it does not know stays. If a square batch's two sizes part, it is the smaller."""
        products = math.prod(old for old, _ in self.pairs), math.prod(new for _, new in self.pairs)
        return min((new for old, new in (*self.pairs, products) if old == size), default=size)

    def lowest_plan(
        self, calls: list[Call], memory: Memory, limit: Limit, grows_outside: bool
    ) -> StepPlan | None:
        """Code that exists is measured first, since a search for the lowest plans may take a while."""
        grown = [
            replace(call, sizes=tuple((key, self.of(size)) for key, size in call.sizes)) for call in calls
        ]
        with suppress(CannotCompile):
            for offered in ([call.from_menu() for call in grown], grown):
                outline = memory.outline(offered, self.ratio)
                if not grows_outside:
                    outline = _with_gaps_of(outline, memory.outline(offered))
                if (plan := limit.applied_to(solver.lowest(limit.with_host(outline)))).fits:
                    break
            return plan
        return None


@dataclass(frozen=True)
class Largest:
    shapes: tuple[tuple[str, Shape], ...]
    """Each with the key that it has in its batch, if any."""

    @classmethod
    def of(cls, given: Any) -> Largest | None:
        """From `compile`'s argument. It keeps no tensor."""
        if given is None or isinstance(given, cls):
            return given
        if (
            isinstance(given, (tuple, list))
            and given
            and all(type(size) is int and size > 0 for size in given)
        ):
            return cls((("", tuple(given)),))
        if shapes := tuple(
            (name, tuple(tensor.shape)) for name, tensor in named_tensors(given) if tensor.dim()
        ):
            return cls(shapes)
        raise TypeError(
            f"largest={given!r:.80} is neither a batch nor a shape. Pass the largest batch, or the sizes "
            "of its first tensor, such as (8, 4096) for 8 rows of 4,096 tokens."
        )

    def growth_from(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Growth:
        """Tensors are matched by key, or else in order, with token ids first."""
        named = [(name, tuple(tensor.shape)) for name, tensor in named_tensors([*args, kwargs])]
        left = sorted(named, key=lambda each: each[0] != "input_ids")
        pairs: set[tuple[int, int]] = set()
        for name, shape in self.shapes:
            alike = [each for each in left if len(each[1]) == len(shape) and name in ("", each[0])]
            if alike:
                left.remove(alike[0])
                pairs.update(zip(alike[0][1], shape, strict=True))
        if not pairs:
            raise ValueError(
                f"largest has {_listed(self.shapes)}, and no argument of this call has such a key and as "
                f"many dimensions. The call has {_listed(named) or 'no tensor'}. Give it in that form."
            )
        return Growth(frozenset((old, new) for old, new in pairs if 0 < old < new))

    def __str__(self) -> str:
        return _listed(self.shapes[:1])


def _with_gaps_of(outline: Outline, other: Outline) -> Outline:
    pairs = zip(outline.segments, other.segments, strict=True)
    return Outline(tuple(replace(own, after=theirs.after) for own, theirs in pairs), other.before)


def _listed(shapes: Any) -> str:
    return ", ".join(f"{name} {list(shape)}".strip() for name, shape in shapes)
