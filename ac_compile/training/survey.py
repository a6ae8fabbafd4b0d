"""Records the memory around a step's graphs as its forward runs. Every step has one, so it only takes notes.

The forward is a list of events: a graph call, an eager operator, or a whole custom Function. Eager storages
are followed from birth to release. `footprint` works out the backward from the notes, if they are new.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ..cost.calls import Call
from ..cost.devices import profile_of
from ..eager import dispatch, snapshot, tensors
from ..eager.invocation import Invocation, find, traits_of
from ..joint import ops
from ._torch import parallel, watching
from .stretches import Trail

MOST_OBJECTS = 10_000
"""That are searched for tensors. An argument may lead to a whole data set."""
WORTH_PROBING = 2**15
"""Bytes. A smaller operator's temporaries are guessed, as learning them would take longer than it runs."""
RESHAPING = frozenset({"view", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"})
"""Views whose backward is a view too. That of a slice allocates, even if it takes everything."""
SCALING, WRAPPED_NUMBER = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor), 8
"""Autograd saves a Python factor as a tensor of this many bytes, which no operator has made."""


@dataclass(slots=True, eq=False)
class Block:
    """A storage that the step made."""

    born: int
    nbytes: int
    is_eager: bool
    """Otherwise it is a graph's output, which that graph's plan counts."""
    reference: Any
    maker: object = "state"
    """An operator, or what else it is."""
    form: tuple[Sequence[int], torch.dtype] | None = None
    pinned_at: int | None = None
    """From this event on it counts as held for the backward, as another plan might save it."""
    is_kept: bool = False
    """It outlives the backward."""


@dataclass(slots=True, eq=False)
class Flow:
    """A tensor's gradient. It exists from the backward of the tensor's last reader to that of its maker."""

    born: int
    reference: Any
    nbytes: int = 0


@dataclass(slots=True, eq=False)
class Event:
    kind: str
    """One of "graph", "operator" or "function"."""
    before: int
    """The eager bytes alive as it starts."""
    name: object = "eager code"
    flows: list[Flow] = field(default_factory=list)
    parameters: list[tuple[int, int]] = field(default_factory=list)
    """The id and the bytes of each trained one that it reads."""
    moments: list[tuple[int, int, Call | None]] = field(default_factory=list)
    """For each kernel, the eager bytes alive as it ends, those that it made, and its call if it is large."""
    results: int = 0
    """Bytes."""
    repeated: int = 0
    """What an eager checkpoint around it holds by then, when it runs again."""
    node: Callable[[], Any] = lambda: None
    """A custom Function's."""
    hands_gradient_on: bool = False
    is_watched: bool = False
    backward: int | None = None
    """What that Function's backward allocates, once it has been seen."""


class Survey:
    def __init__(self, device: torch.device, notice: Callable[[list[Tensor]], None] = lambda _: None) -> None:
        """`notice` is shown the trained parameters as they are used."""
        self.device, self.notice, self._allocated = device, notice, profile_of(device).allocated
        self.watcher = watching.Watcher(self._prepare, self._operator)
        self.before_operator: Callable[..., None] | None = None
        # The first event is the start of the step, and so the end of its backward.
        self.events = [Event("operator", 0)]
        self.blocks: dict[int, Block] = {}
        self.held: list[Block] = []
        """Those that have left `blocks`, but still count."""
        self.live = 0
        self.digest = 0
        """Equal for forwards that allocated and freed alike."""
        self.returned: list[Flow] = []
        self.settled: list[tuple[Block, int]] = []
        """What was held as the last forward ended, each with the first event whose backward may need it."""
        self.live_at_end = 0
        self.trail: Trail | None = None
        """Of the stretch that is running, if it will be made again."""
        self._flows: dict[int, Flow] = {}

    def graph(
        self,
        activations: list[Tensor],
        parameters: Iterable[tuple[int, int]],
        outputs: Sequence[Any],
        state: int,
    ) -> None:
        """`state` is memory that no operator made, and that is held for the backward."""
        self.events.append(event := Event("graph", self.live, parameters=list(parameters)))
        for block in self._blocks_of(activations):
            block.pinned_at = block.pinned_at or len(self.events) - 1
        self._hold(state)
        self._note(event, activations, find(Tensor, outputs), is_eager=False)
        event.moments.append((self.live, 0, None))

    def opaque(self, inputs: list[Tensor], outputs: Sequence[Any], peak: int) -> None:
        """Code with no backward, which takes this much beyond what was there before it."""
        self.events.append(event := Event("operator", self.live))
        self._note(event, [], find(Tensor, outputs), given=inputs)
        event.moments.append((max(event.before + peak, self.live), 0, None))

    def note_saved(self, tensor: Tensor) -> None:
        """By autograd, inside a stretch. It counts as held, whatever has been saved in its place."""
        assert self.trail is not None
        # An operator's inputs are saved before it runs, and an in-place one may clone first.
        asked_at = len(self.events) + 1
        for block, view in self._views_of(tensor):
            block.pinned_at, self.trail.saves[block] = block.pinned_at or block.born, asked_at
            self.trail.views.setdefault(block, []).append(view)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For a checkpoint region that is no part of the running stretch, nor of the region before it."""
        self.opaque([], [], 0)
        trail, self.trail = self.trail, None
        try:
            yield
        finally:
            self.trail = trail

    def note_copy(self, storage: torch.UntypedStorage) -> None:
        """Of what a repeat reads, as that is overwritten."""
        if storage.device == self.device:
            self._hold(self._allocated(storage.nbytes()), "a copy for a repeat", is_kept=True)

    def leave(self, returned: Any, kept: Any) -> None:
        """Ends a forward. `kept` is whatever outlives it besides its result."""
        for block in self._blocks_of(reachable((returned, kept))):
            block.is_kept = True
        results = [tensor for tensor in reachable(returned) if tensor.requires_grad]
        has_loss = not all(tensor.dim() for tensor in results)
        for tensor in results:
            flow = self._flow(tensor)
            if not has_loss:
                self.returned.append(flow)

    def settle(self) -> None:
        """Takes what is held now to be held for the backward."""
        self.settled = [(block, block.born) for block in list(self.blocks.values())]
        self.settled += [(block, block.pinned_at or block.born) for block in self.held]
        self.live_at_end = self.live

    def bytes_of(self, tensor: Tensor) -> int:
        return sum(self._allocated(part.numel() * part.element_size()) for part in self._parts([tensor]))

    def has_made(self, tensor: Tensor) -> bool:
        return bool(self._blocks_of([tensor]))

    def made_since(self, event: int, value: Any) -> int:
        """The bytes that `value` leads to, of those that this event or a later one made."""
        return sum(block.nbytes for block in set(self._blocks_of(reachable(value))) if block.born >= event)

    def _hold(self, nbytes: int, what: str = "state", is_kept: bool = False) -> None:
        if nbytes:
            self.live += nbytes
            self.held.append(Block(len(self.events) - 1, nbytes, True, None, what, is_kept=is_kept))

    def _prepare(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.before_operator:
            self.before_operator(op, args, kwargs)
        if (traits := traits_of(op)).written:
            snapshot.preserve_written(Invocation(op, traits, args, kwargs), for_autograd=False)

    def _operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        results = find(Tensor, [result])
        # Autograd detaches what it saves.
        if not results or op is torch.ops.aten.detach.default or parallel.inside_gather():
            return
        inputs, last = find(Tensor, [*args, *kwargs.values()]), self.events[-1]
        kind = "function" if dispatch.inside_custom_function() else "operator"
        if (event := last).kind != "function" or kind != "function":
            self.events.append(event := Event(kind, self.live, op))
        is_recorded = kind == "function" or torch.is_grad_enabled()
        sources = [tensor for tensor in inputs if tensor.requires_grad] if is_recorded else []
        if sources and op in SCALING and not isinstance(args[1], Tensor) and self.device.type == "cpu":
            self._hold(WRAPPED_NUMBER)
        made = self._note(event, sources, results, given=inputs, maker=op)
        event.hands_gradient_on = getattr(op, "is_view", False) and ops.name_of(op) in RESHAPING
        event.results = sum(map(self.bytes_of, results)) if sources else 0
        # An eager checkpoint runs its region again in the backward, and then keeps all of it.
        if kind == "function" and watching.inside_reentrant_checkpoint():
            event.repeated += made
        elif watching.has_saved_tensor_hooks() and not (self.trail and watching.saves_to_tape()):
            event.repeated = last.repeated + made
        if self.trail:
            self._extend(self.trail, op, inputs, results)
        is_large = not getattr(op, "is_view", True) and max(made, event.results) >= WORTH_PROBING
        is_plain = is_large and all(map(tensors.is_plain, (*inputs, *results)))
        call = Call.made(op, args, kwargs, results, torch.is_grad_enabled()) if is_plain else None
        event.moments.append((self.live, made, call))

    def _extend(self, trail: Trail, op: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            self._hold(nbytes := self.bytes_of(torch.get_rng_state()))
            trail.states += self.held[-1:] if nbytes else []
        if not getattr(op, "is_view", False):
            read, filled = self._blocks_of(inputs), self._blocks_of(results)
            trail.note_operator(len(self.events) - 1, read, filled, op is torch.ops.aten.clone.default)
        if inputs and results[0] is inputs[0] and watching.saves_to_tape():
            for block, view in self._views_of(results[0]):
                trail.note_write(block, view)

    def _note(
        self,
        event: Event,
        sources: list[Tensor],
        results: list[Tensor],
        given: list[Tensor] | None = None,
        is_eager: bool = True,
        maker: object = "a graph's output",
    ) -> int:
        """Links the gradients of an event, and returns the bytes of the storages that it made."""
        made, now = 0, len(self.events) - 1
        for tensor in sources:
            if not tensor.requires_grad:
                continue
            if isinstance(tensor, nn.Parameter):
                event.parameters.append((id(tensor), self.bytes_of(tensor)))
                self.notice([tensor])
            else:
                event.flows.append(self._flow(tensor))
        old = self._storages(sources if given is None else given)
        for part in self._parts(results):
            storage = part.untyped_storage()
            if (key := id(storage)) not in self.blocks and all(storage is not each for each in old):
                reference = weakref.ref(storage, partial(_release, weakref.ref(self), key))
                nbytes = self._allocated(storage.nbytes())
                self.blocks[key] = Block(now, nbytes, is_eager, reference, maker, (part.shape, part.dtype))
                made += nbytes
        for tensor in results:
            if not (tensor.is_leaf and tensor.requires_grad):
                self._flows[id(tensor)] = Flow(now, weakref.ref(tensor))
        self.live += made * is_eager
        self.digest = hash((self.digest, self.live, made, len(event.flows), len(event.parameters)))
        return made

    def _flow(self, tensor: Tensor) -> Flow:
        flow = self._flows.get(id(tensor))
        if flow is None or flow.reference() is not tensor:
            flow = self._flows[id(tensor)] = Flow(-1, weakref.ref(tensor))
        if not flow.nbytes:
            flow.nbytes, maker = self.bytes_of(tensor), self.events[max(flow.born, 0)]
            if maker.kind == "function" and isinstance(tensor.grad_fn, BackwardCFunction):
                maker.node = weakref.ref(tensor.grad_fn)
                maker.name = type(tensor.grad_fn).__name__.removesuffix("Backward")
        return flow

    def _blocks_of(self, values: Iterable[Tensor]) -> list[Block]:
        return [block for storage in self._storages(values) if (block := self.blocks.get(id(storage)))]

    def _views_of(self, tensor: Tensor) -> list[tuple[Block, tensors.View]]:
        return [
            (block, tensors.View.of(part))
            for part in self._parts([tensor])
            for block in self._blocks_of([part])
        ]

    def _storages(self, values: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        return [part.untyped_storage() for part in self._parts(values)]

    def _parts(self, values: Iterable[Tensor]) -> list[Tensor]:
        return [
            part for tensor in values for part in tensors.plain_parts(tensor) if part.device == self.device
        ]


@dispatch.runs_uncompiled
def _release(owner: Callable[[], Survey | None], key: int, _: object) -> None:
    if (survey := owner()) and (block := survey.blocks.pop(key, None)):
        if survey.trail:
            survey.trail.freed[block] = len(survey.events)
        if block.pinned_at is not None or block.is_kept:
            survey.held.append(block)
        elif block.is_eager:
            survey.live -= block.nbytes


def reachable(value: Any) -> Iterator[Tensor]:
    """The tensors in containers and in plain objects, such as a key/value cache."""
    waiting, seen = deque([value]), set[int]()
    while waiting and len(seen) < MOST_OBJECTS:
        if id(item := waiting.popleft()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (dict, list, tuple)):
            waiting += islice(item.values() if isinstance(item, dict) else item, MOST_OBJECTS)
        elif not callable(item) and not isinstance(item, type(torch)):
            waiting += getattr(item, "__dict__", {}).values()
