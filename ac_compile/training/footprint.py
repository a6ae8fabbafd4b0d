"""The memory around the graphs of a step: eager tensors, gradients under way, and what is returned.

It is read from one forward, as a list of events: graph calls and eager operators. The backward is
inferred, so that a budget can be refused before it runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..eager import dispatch, generators, tensors
from ..joint import leaves
from ._torch import parallel, watching
from .sharded import Sharding
from .sharing import Surroundings
from .spared import versions_of

# The caller's loss and its gradient, which are held all through the backward.
SCALARS, SCALAR_BYTES = 4, 8
FORMULA_TEMPORARIES = 2
"""Tensors the size of its result that an eager operator's backward is allowed."""


@dataclass(frozen=True)
class Footprint:
    """Bytes at each event."""

    fixed: np.ndarray
    """Set by the parameters."""
    growing: np.ndarray
    """Set by the batch."""
    calls: tuple[int, ...]
    """The events that are graph calls."""

    def surroundings(self, growth: float = 1.0) -> Surroundings:
        total = self.fixed + np.ceil(self.growing * growth).astype(np.int64)
        gaps = zip((-1, *self.calls), (*self.calls, len(total)), strict=True)
        return Surroundings(
            tuple(int(total[event]) for event in self.calls),
            tuple(int(total[start + 1 : stop].max(initial=0)) for start, stop in gaps),
        )


@dataclass
class _Storage:
    born: int
    nbytes: int
    is_eager: bool
    """Otherwise it is a graph's output, which that graph's plan counts."""
    reference: Any
    is_pinned: bool = False
    """A graph read it, and may save it on another plan."""


@dataclass
class _Gradient:
    """It exists from the backward of its tensor's last reader to that of its maker."""

    born: int
    nbytes: int = 0
    parameter: int | None = None
    readers: list[int] = field(default_factory=list)


class Surveyor:
    def __init__(self, device: torch.device, allocated: Callable[[int], int]) -> None:
        self.device, self.allocated = device, allocated
        self.watcher = watching.Watcher(self._operator)
        self._storages: dict[int, _Storage] = {}
        self._gradient_of: Any = WeakIdKeyDictionary()
        self._gradients: list[_Gradient] = []
        self._live = self._replayed = 0
        # The first event is the start of the step, and so the end of its backward.
        self._fixed, self._growing = [0], [0]
        self._calls: list[int] = []

    def call(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        inputs, results = _tensors(args), _tensors(outputs)
        for storage in self._storages_of(inputs):
            if known := self._storages.get(id(storage)):
                known.is_pinned = True
        self._calls.append(len(self._fixed))
        self._track(inputs, results, is_eager=False)
        self._link([tensor for tensor in inputs if tensor.requires_grad], results)
        self._add_event(0, 0)

    def keep(self, nbytes: int) -> None:
        """Counts memory that no operator makes, from now on."""
        self._live += nbytes

    def inference(
        self, by_operator: Callable[..., Any], compiled: Callable[..., Any], args: Sequence[Any]
    ) -> Any:
        """A graph with no backward has no plan. Run op by op, its memory is seen as eager code's is."""
        with self.watcher.paused():
            states, versions = generators.states_for(args), versions_of(args)
        results = by_operator(*args)
        with self.watcher.paused():
            # Inductor draws in its own way, so the compiled graph has the last word where it can run again.
            if not generators.have_moved(states) or versions_of(args) != versions:
                return results
            del results
            generators.restore(states)
            results = compiled(*args)
            self._operator(args, results)
        return results

    def alone(self) -> Footprint:
        """For a model that is one graph, whose plan counts all that the step returns."""
        return Footprint(np.zeros(3, np.int64), np.array([0, self._live, 0]), (1,))

    def finish(self, returned: Any, kept: Any, sharding: Sharding) -> Footprint:
        """`returned` is the model's result, and `kept` whatever else outlives the forward."""
        self._add_event(0, 0)
        fixed, growing = np.array(self._fixed, np.int64), np.array(self._growing, np.int64)
        for storage in self._storages_of(list(_reachable((returned, kept)))):
            if known := self._storages.get(id(storage)):
                growing[: known.born] += known.nbytes
        results = [tensor for tensor in _reachable(returned) if tensor.requires_grad]
        if all(tensor.dim() for tensor in results):  # The caller computes the loss.
            for tensor in results:
                others = np.arange(len(growing)) != self._gradient(tensor).born
                growing[others] += self._bytes(tensor)
        self._add_gradients(fixed, growing, sharding)
        fixed[: max(self._calls, default=len(fixed))] += SCALARS * self.allocated(SCALAR_BYTES)
        fixed += sharding.throughout
        fixed[0] += sharding.at_ends
        self._storages.clear()
        return Footprint(fixed, growing, tuple(self._calls))

    def _add_gradients(self, fixed: np.ndarray, growing: np.ndarray, sharding: Sharding) -> None:
        sums = np.zeros((2, len(fixed)), np.int64)
        for gradient in self._gradients:
            grows = gradient.parameter is None
            totals, first, last = (growing if grows else fixed), gradient.readers[0], gradient.readers[-1]
            totals[first:last] += gradient.nbytes
            totals[gradient.born + 1 : first] += sharding.kept_gradients.get(
                gradient.parameter, gradient.nbytes
            )
            # Autograd may add a second reader's share out of place, one tensor at a time.
            earlier = gradient.readers[:-1]
            sums[int(grows), earlier] = np.maximum(sums[int(grows), earlier], gradient.nbytes)
        fixed += sums[0]
        growing += sums[1]

    def _operator(self, args: Any, result: Any) -> None:
        inputs, results = _tensors(args), _tensors(result)
        if not results or parallel.inside_gather():
            return
        made = self._track(inputs, results, is_eager=True)
        # An eager checkpoint runs its region again in the backward, and then keeps all of it.
        in_region = dispatch.inside_custom_function() or watching.has_saved_tensor_hooks()
        self._replayed = self._replayed + made if in_region else 0
        is_recorded = torch.is_grad_enabled() or in_region
        sources = [tensor for tensor in inputs if tensor.requires_grad and is_recorded]
        self._link(sources, results)
        fixed = sum(self._bytes(tensor) for tensor in sources if _is_parameter(tensor))
        flowing = sum(self._bytes(tensor) for tensor in sources if not _is_parameter(tensor))
        arriving = sum(map(self._bytes, results)) if sources or in_region else 0
        hands_on = not made and arriving == fixed + flowing  # As a view of the whole tensor does.
        own = flowing if hands_on or not arriving else flowing + arriving + FORMULA_TEMPORARIES * made
        # Even with no backward, a kernel may work in a buffer as large as its result.
        self._add_event(fixed, max(own, made) + self._replayed)

    def _add_event(self, fixed: int, growing: int) -> None:
        self._fixed.append(fixed)
        self._growing.append(self._live + growing)

    def _track(self, inputs: list[Tensor], results: list[Tensor], is_eager: bool) -> int:
        """Notes the storages that an event made, and returns their bytes."""
        made, given = 0, set(map(id, self._storages_of(inputs)))
        for storage in self._storages_of(results):
            if (key := id(storage)) not in given and key not in self._storages:
                nbytes = self.allocated(storage.nbytes())
                reference = weakref.ref(storage, lambda _, key=key: self._release(key))  # type: ignore[misc]
                self._storages[key] = _Storage(len(self._fixed), nbytes, is_eager, reference)
                made += nbytes
        self._live += made * is_eager
        return made

    def _release(self, key: int) -> None:
        if (storage := self._storages.pop(key, None)) and storage.is_eager and not storage.is_pinned:
            self._live -= storage.nbytes

    def _link(self, sources: list[Tensor], results: list[Tensor]) -> None:
        event = len(self._fixed)
        for tensor in {id(tensor): tensor for tensor in sources}.values():
            gradient = self._gradient(tensor)
            if not gradient.readers:
                gradient.nbytes = self._bytes(tensor)
                gradient.parameter = id(tensor) if _is_parameter(tensor) else None
                self._gradients.append(gradient)
            gradient.readers.append(event)
        for tensor in results:
            if not (tensor.is_leaf and tensor.requires_grad):
                self._gradient_of[tensor] = _Gradient(event if sources else -1)

    def _gradient(self, tensor: Tensor) -> _Gradient:
        return self._gradient_of.setdefault(tensor, _Gradient(-1))

    def _bytes(self, tensor: Tensor) -> int:
        parts = (part for part in tensors.plain_parts(tensor) if part.device == self.device)
        return sum(self.allocated(part.numel() * part.element_size()) for part in parts)

    def _storages_of(self, values: list[Tensor]) -> list[torch.UntypedStorage]:
        parts = (
            part for tensor in values for part in tensors.plain_parts(tensor) if part.device == self.device
        )
        return list({id(storage): storage for storage in (part.untyped_storage() for part in parts)}.values())


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def _reachable(value: Any) -> Iterator[Tensor]:
    """The tensors in containers and in plain objects, such as a key/value cache."""
    waiting, seen = [value], set()
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, (list, tuple)):
            waiting += item
        elif not callable(item) and not isinstance(item, type(torch)):
            waiting += getattr(item, "__dict__", {}).values()
