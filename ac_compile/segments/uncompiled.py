"""A graph that Dynamo has traced, run with no compiler: operator by operator, with each block as a segment.

This is what is left when compiling fails. It is also lower than any plan where gradients outweigh
activations, since autograd then frees each gradient as it comes, and a compiled backward returns all of its
own together.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ..joint import leaves, symbols
from ..joint.tags import permits_repeats
from ..step import Option
from ._torch.cutting import Section
from ._torch.kept import Kept, example_of, has_storage, saved_by_autograd

Enter = Callable[[Hashable, bool], AbstractContextManager[Any]]
"""Is given what a block is known by, and whether its custom ops may be repeated. The block runs inside it."""


class UncompiledGraph:
    """Nothing has to cross between its sections, so any graph can be divided, even one that cannot be cut."""

    def __init__(self, kept: Kept, sections: Sequence[Section]) -> None:
        self._kept, self._sections = kept, sections
        self._last: tuple[Hashable, Option] | None = None

    @classmethod
    def of_one(cls, kept: Kept, is_block: bool) -> UncompiledGraph:
        nodes = [node for node in kept.module.graph.nodes if node.op not in ("placeholder", "output")]
        return cls(kept, [Section(nodes, [], [], "block" if is_block else "")])

    @property
    def has_blocks(self) -> bool:
        return any(section.block for section in self._sections)

    def run(self, args: Sequence[Any], enter: Enter) -> Any:
        with ExitStack() as running:
            return _Interpreter(self._kept.module, self._starts, enter, running).run(*args)

    def at_best(self, sizes: dict[Any, int], are_freed: bool) -> Option:
        """With each block checkpointed. It leaves out all temporaries but one gradient."""
        key = frozenset(sizes.items()), are_freed
        if self._last is None or self._last[0] != key:  # Equal blocks ask one after another.
            self._last = key, self._at_best(sizes, are_freed)
        return self._last[1]

    def _at_best(self, sizes: dict[Any, int], are_freed: bool) -> Option:
        bytes_of = self._kept.measure_at(sizes)

        def size(tensors: Collection[torch.Tensor]) -> int:
            return sum(map(bytes_of, tensors))

        inputs = map(example_of, self._kept.module.graph.find_nodes(op="placeholder"))
        gradients = [bytes_of(x) for x in inputs if getattr(x, "requires_grad", False)]
        peak, held = max(gradients, default=0) if are_freed else sum(gradients), 0
        for section, (saved, outputs) in zip(self._sections, self._tensors, strict=True):
            made = {**saved, **outputs}.values()
            gradient = max((bytes_of(x) for x in made if x.requires_grad), default=0)
            peak = max(peak, held + size(saved.values()) + gradient)
            held += size(outputs.values() if section.block else made)
        return Option(max(peak, held), held)

    def known_peak(self) -> int | None:
        """At best, at the sizes that were traced. None if some depend on data, as those are left out."""
        values = leaves([example_of(node) for node in self._kept.module.graph.nodes])
        if any(isinstance(x, torch.Tensor) and symbols.is_data_dependent(x.numel()) for x in values):
            return None
        return self.at_best(self._kept.hints(), are_freed=False).peak

    @cached_property
    def _starts(self) -> dict[fx.Node, tuple[Hashable, bool] | None]:
        """At each section's first node, what to enter, if it is a block."""
        return {
            section.nodes[0]: ((self._kept, place), all(map(permits_repeats, section.nodes)))
            if section.block
            else None
            for place, section in enumerate(self._sections)
            if section.nodes
        }

    @cached_property
    def _tensors(self) -> list[tuple[dict[object, torch.Tensor], dict[object, torch.Tensor]]]:
        """For each section, what it saves and what it hands on, by storage. Neither has what came before."""
        inputs = list(map(example_of, self._kept.module.graph.find_nodes(op="placeholder")))
        seen = {getattr(value, "grad_fn", None) for value in inputs}
        earlier, found = set(_by_storage(inputs)), []
        for section in self._sections:
            outputs = _by_storage(
                x for x in map(example_of, section.outputs) if getattr(x, "requires_grad", False)
            )
            saved = _by_storage(saved_by_autograd(outputs.values(), seen))
            found.append((_without(saved, earlier), _without(outputs, earlier)))
            earlier |= {*saved, *outputs}
        return found


class _Interpreter(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        starts: dict[fx.Node, tuple[Hashable, bool] | None],
        enter: Enter,
        running: ExitStack,
    ) -> None:
        super().__init__(module)
        self._starts, self._enter, self._running = starts, enter, running
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if node in self._starts:
            self._running.close()
            if block := self._starts[node]:
                self._running.enter_context(self._enter(*block))
        return super().run_node(node)


def _by_storage(values: Any) -> dict[object, torch.Tensor]:
    """Leaves out expansions and sizes that depend on data, whose bytes would be too high."""
    tensors = filter(has_storage, leaves(list(values)))
    known = (x for x in tensors if not symbols.is_data_dependent(x.numel()))
    return {x.untyped_storage(): x for x in known if 0 not in map(symbols.expression, x.stride())}


def _without(tensors: dict[object, torch.Tensor], storages: set[object]) -> dict[object, torch.Tensor]:
    return {storage: tensor for storage, tensor in tensors.items() if storage not in storages}
