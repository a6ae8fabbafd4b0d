"""Where a `CompiledGraph` gets its graph, and what it owes to whoever gave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from .caching import Code
from .frontiers import Frontiers
from .pick import Pick

T = TypeVar("T")


@dataclass
class Source:
    """A graph as Dynamo hands it to a backend, which compiles it while Dynamo waits."""

    module: fx.GraphModule
    inputs: Sequence[Any]

    def lower(self, work: Callable[[fx.GraphModule, Sequence[Any]], T]) -> T:
        return work(self.module, self.inputs)

    def search(self, work: Callable[[], T]) -> T:
        """Tiling runs ops on the graph's fake tensors, so a search needs the compiler's context too."""
        return work()

    def key(self) -> object:
        """Whatever else the next three methods depend on. A hit in AOTAutograd's cache calls none of them."""
        return None

    def inspect(self, frontiers: Frontiers) -> object:
        """Sees the joint graph once, before any search. What it finds is kept with each code."""
        return None

    def notes(self, pick: Pick) -> Sequence[str]:
        return ()

    def require(self, conditions: Sequence[Any]) -> tuple[Any, ...]:
        """Makes Dynamo compile again for sizes that fail them. Returns those that it could not take."""
        for condition in conditions:
            bool(condition)
        return ()

    def finish(self, code: Code) -> Code:
        """Sees what was compiled, or came from the cache."""
        return code
