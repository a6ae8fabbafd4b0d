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
from ..eager import dispatch, generators, snapshot, tensors
from ..eager.invocation import Invocation, find, traits_of
from ..joint import ops
from ._torch import parallel, watching
from .repeats import TapeLog
from .twins import Tally

MOST_OBJECTS = 10_000
"""That are searched for tensors. An argument may lead to a whole data set."""
WORTH_PROBING = 2**15
"""Bytes. A smaller operator's temporaries are guessed, as learning them would take longer than it runs."""
RESHAPING = frozenset({"view", "_unsafe_view", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"})
"""Views whose backward is a view too. That of a slice allocates, even if it takes everything."""
SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)
REDUCING_SUMS = (torch.ops.aten.sum.default, torch.ops.aten.sum.dim_IntList)
SCALING, WRAPPED_NUMBER = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor), 8
"""Autograd saves a Python factor as a tensor of this many bytes, which no operator has made."""
CUDNN_RNN = torch.ops.aten._cudnn_rnn.default
SAVED_BY_A_TWIN = "what a block saves"


@dataclass(slots=True, eq=False)
class Allocation:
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
    """It outlives the backward, as far as is known."""
    is_returned: bool = False
    """The caller has it, and may let go of it before the backward."""


@dataclass(slots=True, eq=False)
class Flow:
    """A tensor's gradient. It exists from the backward of the tensor's last reader to that of its maker."""

    born: int
    reference: Any
    nbytes: int = 0


@dataclass(slots=True, eq=False)
class Event:
    kind: str
    """One of "graph", "twin", "operator" or "function"."""
    before: int
    """The eager bytes alive as it starts."""
    name: object = "eager code"
    flows: list[Flow] = field(default_factory=list)
    made: list[Flow] = field(default_factory=list)
    """Those of its results."""
    writes: bool = False
    parameters: list[tuple[int, int]] = field(default_factory=list)
    """The id and the bytes of each trained one that it reads."""
    moments: list[tuple[int, int, Call | None]] = field(default_factory=list)
    """For each kernel, the eager bytes alive as it ends, those that it made, and its call if it is large."""
    results: int = 0
    """The bytes of those that can have a gradient."""
    released: int = 0
    """The recording's, as it starts."""
    repeated: int = 0
    """What an eager checkpoint around it holds by then, when it runs again."""
    node: Callable[[], Any] = lambda: None
    """A custom Function's."""
    handed_on: frozenset[Flow] = frozenset()
    """Those of its flows that are its result's own gradient, and no new tensor."""
    is_watched: bool = False
    backward: int | None = None
    """What that Function's backward allocates, once it has been seen."""
    guess: int = 0
    """The least that it was taken to, before that."""


class Recording:
    """One step's forwards. `live` is the bytes that eager code holds now, saved or not."""

    def __init__(self, device: torch.device, notice: Callable[[list[Tensor]], None] = lambda _: None) -> None:
        """`notice` is shown the trained parameters as they are used."""
        self.device, self.notice, self.allocated = device, notice, profile_of(device).allocated
        self.watcher = watching.Watcher(self._prepare, self._operator)
        self.before_operator: Callable[..., None] | None = None
        # The first event is the start of the step, and so the end of its backward.
        self.events = [Event("operator", 0)]
        self.allocations: dict[int, Allocation] = {}
        self.held: list[Allocation] = []
        """Those that have left `allocations`, but still count."""
        self.live = 0
        self.released = 0
        """The bytes of graphs' outputs that nothing holds any more, though their plans count them as held."""
        self.let_go = 0
        """The bytes that were returned, and that the caller has dropped."""
        self.has_returned_loss = False
        self.has_created_graph = False
        """Autograd has run a backward with `create_graph=True`, during the forward."""
        self.copied = 0
        """The bytes of copies that were made for a repeat."""
        self.digest = 0
        """Equal for forwards that allocated and freed alike."""
        self.returned: list[Flow] = []
        self.settled: list[tuple[Allocation, int]] = []
        """What was held as the last forward ended, each with the first event whose backward may need it."""
        self.live_at_end = 0
        self.tape_log: TapeLog | None = None
        """Of the block that is running, if it is on the tape."""
        self.tally: Tally | None = None
        """Of the block that is running, if it may have twins."""
        self.is_under_a_mode = watching.has_dispatch_mode()
        """Of the user's, which the backward is then likely to run under too."""
        self._flows: dict[int, Flow] = {}
        self._function: int | None = None

    def graph(
        self,
        activations: list[Tensor],
        parameters: Iterable[tuple[int, int]],
        outputs: Sequence[Any],
        state: int,
    ) -> None:
        """`state` is memory that no operator made, and that is held for the backward."""
        event = self._begin_whole("graph", activations, parameters)
        self._hold(state)
        self._note(event, activations, find(Tensor, outputs), is_eager=False)
        event.moments.append((self.live, 0, None))

    def twin(self, inputs: list[Tensor], trained: list[Tensor], outputs: list[Tensor], held: int) -> None:
        """A block that was only tallied. It counts as holding `held`, even if it is repeated."""
        event = self._begin_whole("twin", inputs, ((id(each), self.bytes_of(each)) for each in trained))
        self._hold(held, SAVED_BY_A_TWIN)
        self._note(event, inputs, outputs, maker="a block's output")
        event.moments.append((self.live, 0, None))

    def _begin_whole(self, kind: str, inputs: list[Tensor], parameters: Iterable[tuple[int, int]]) -> Event:
        event = Event(kind, self.live, parameters=list(parameters), released=self.released)
        self.events.append(event)
        for allocation in self._allocations_of(inputs):
            allocation.pinned_at = allocation.pinned_at or len(self.events) - 1
        return event

    def opaque(self, inputs: list[Tensor], outputs: Sequence[Any], peak: int) -> None:
        """Code with no backward, which takes this much beyond what was there before it."""
        self.events.append(event := Event("operator", self.live, released=self.released))
        self._note(event, [], find(Tensor, outputs), given=inputs)
        event.moments.append((max(event.before + peak, self.live), 0, None))

    def mark(self) -> int:
        """Adds an event in which nothing happens, so that what follows is apart from what came before."""
        self.opaque([], [], 0)
        return len(self.events) - 1

    def note_saved(self, tensor: Tensor) -> None:
        """By autograd, in a block on the tape. It counts as held, whatever is saved in its place."""
        assert self.tape_log is not None
        # An operator's inputs are saved before it runs, and an in-place one may clone first.
        asked_at = len(self.events) + 1
        for allocation, view in self._views_of(tensor):
            allocation.pinned_at, self.tape_log.saves[allocation] = (
                allocation.pinned_at or allocation.born,
                asked_at,
            )
            self.tape_log.first_saves.setdefault(allocation, len(self.events) - 1)
            self.tape_log.views.setdefault(allocation, []).append(view)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For a checkpoint region that is no part of the running block, nor of the region before it."""
        self.mark()
        tape_log, self.tape_log = self.tape_log, None
        try:
            yield
        finally:
            self.tape_log = tape_log

    def note_copy(self, storage: torch.UntypedStorage) -> None:
        """Of what a repeat reads, as that is overwritten."""
        if storage.device == self.device:
            self.copied += self.allocated(storage.nbytes())
            self._hold(self.allocated(storage.nbytes()), "a copy for a repeat", is_kept=True)

    def leave(self, returned: Any, kept: Any) -> None:
        """Ends a forward. `kept` is whatever outlives it besides its result."""
        for allocation in self._allocations_of(reachable((returned, kept))):
            allocation.is_kept = allocation.is_returned = True
        results = [tensor for tensor in reachable(returned) if tensor.requires_grad]
        has_loss = self.has_returned_loss = not all(tensor.dim() for tensor in results)
        for tensor in results:
            flow = self._flow(tensor)
            if not has_loss:
                self.returned.append(flow)

    def hold_through_backward(self) -> None:
        """As a graph's backward runs during the forward: all that is alive now lies beside it."""
        for allocation in list(self.allocations.values()):
            allocation.pinned_at, allocation.is_kept = allocation.pinned_at or allocation.born, True

    def settle(self) -> None:
        """Takes what is held now to be held for the backward."""
        self.settled = [(allocation, allocation.born) for allocation in list(self.allocations.values())]
        self.settled += [(allocation, allocation.pinned_at or allocation.born) for allocation in self.held]
        self.live_at_end = self.live

    def bytes_of(self, tensor: Tensor) -> int:
        return sum(self.allocated(part.numel() * part.element_size()) for part in self._parts([tensor]))

    def has_made(self, tensor: Tensor) -> bool:
        return bool(self._allocations_of([tensor]))

    def made_since(self, event: int, value: Any) -> int:
        """The bytes that `value` leads to, of those that this event or a later one made."""
        return sum(
            allocation.nbytes
            for allocation in set(self._allocations_of(reachable(value)))
            if allocation.born >= event
        )

    def _hold(self, nbytes: int, what: str = "state", is_kept: bool = False) -> None:
        if nbytes:
            self.live += nbytes
            self.held.append(Allocation(len(self.events) - 1, nbytes, True, None, what, is_kept=is_kept))

    def _prepare(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.before_operator:
            self.before_operator(op, args, kwargs)
        if (traits := traits_of(op)).written:
            snapshot.preserve_written(Invocation(op, traits, args, kwargs), for_autograd=False)

    def _operator(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if tally := self.tally:
            tally.note(op, result)
            if tally.is_all:
                return
        results = find(Tensor, [result])
        # Autograd detaches what it saves. But a custom Function may return just that, as DeepSpeed's do.
        is_saving = op is torch.ops.aten.detach.default and not dispatch.inside_custom_function()
        if not results or is_saving or parallel.inside_gather():
            return
        inputs, last = find(Tensor, [*args, *kwargs.values()]), self.events[-1]
        kind = "function" if dispatch.inside_custom_function() else "operator"
        number = watching.next_node_number() if kind == "function" else None
        if (event := last).kind != "function" or number != self._function:
            self.events.append(event := Event(kind, self.live, op, released=self.released))
        self._function = number
        is_recorded = kind == "function" or torch.is_grad_enabled()
        sources = [tensor for tensor in inputs if tensor.requires_grad] if is_recorded else []
        if sources and kind == "operator" and dispatch.backward_id() is not None:
            self.has_created_graph = True
        if sources and op in SCALING and not isinstance(args[1], Tensor) and self.device.type == "cpu":
            self._hold(WRAPPED_NUMBER)
        made = self._note(event, sources, results, given=inputs, maker=op)
        if kind == "operator" and sources and _hands_gradient_on(op, kwargs):
            event.handed_on = self._flows_like(results[0], sources, event)
        elif kind == "operator" and op in REDUCING_SUMS and not kwargs:
            event.handed_on = frozenset(filter(self._can_stay_expanded, event.flows))
        event.writes = bool(traits_of(op).written)
        event.results = sum(map(self.bytes_of, filter(_is_differentiable, results))) if sources else 0
        # An eager checkpoint runs its region again in the backward, and then keeps all of it.
        if kind == "function" and watching.inside_reentrant_checkpoint():
            event.repeated += made
        elif sources and watching.offloading_hooks():  # Its backward gets copies of what it has saved.
            event.repeated += max(sum(map(self.bytes_of, inputs)), made) if made else 0
        elif watching.has_saved_tensor_hooks() and not (self.tape_log and watching.saves_to_tape()):
            event.repeated = last.repeated + made
        if self.tape_log:
            self._extend(self.tape_log, Invocation(op, traits_of(op), tuple(args), kwargs), inputs, results)
        largest = max(made, event.results, *(flow.nbytes for flow in event.flows[-len(sources) :]))
        # cuDNN takes megabytes for the smallest RNN.
        is_large = op is CUDNN_RNN or (not getattr(op, "is_view", True) and largest >= WORTH_PROBING)
        is_plain = is_large and all(map(tensors.is_plain, (*inputs, *results)))
        call = Call.made(op, args, kwargs, results, torch.is_grad_enabled()) if is_plain else None
        event.moments.append((self.live, made, call))

    def _flows_like(self, result: Tensor, sources: list[Tensor], event: Event) -> frozenset[Flow]:
        computed = [tensor for tensor in sources if not isinstance(tensor, nn.Parameter)]
        if len(set(event.flows)) != len(computed):  # As in `x + x`.
            return frozenset()
        pairs = zip(computed, event.flows, strict=True)
        return frozenset(flow for x, flow in pairs if (x.numel(), x.dtype) == (result.numel(), result.dtype))

    def _can_stay_expanded(self, flow: Flow) -> bool:
        """A sum's backward only expands its gradient. A pointwise one reads that as it is; others copy."""
        maker = self.events[max(flow.born, 0)]
        return ops.is_pointwise(maker.name) and not (maker.handed_on or maker.writes)

    def _extend(
        self, tape_log: TapeLog, call: Invocation, inputs: list[Tensor], results: list[Tensor]
    ) -> None:
        op = call.op
        if generators.draws(call):
            self._hold(nbytes := self.bytes_of(torch.get_rng_state()))
            tape_log.states += self.held[-1:] if nbytes else []
        if not getattr(op, "is_view", False):
            read, filled = self._allocations_of(inputs), self._allocations_of(results)
            tape_log.note_operator(len(self.events) - 1, read, filled, op is torch.ops.aten.clone.default)
        if inputs and results[0] is inputs[0] and watching.saves_to_tape():
            for allocation, view in self._views_of(results[0]):
                tape_log.note_write(allocation, view)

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
            if (key := id(storage)) not in self.allocations and all(storage is not each for each in old):
                reference = weakref.ref(storage, partial(_release, weakref.ref(self), key))
                nbytes = self.allocated(storage.nbytes())
                self.allocations[key] = Allocation(
                    now, nbytes, is_eager, reference, maker, (part.shape, part.dtype)
                )
                made += nbytes
        for tensor in results:
            if not (tensor.is_leaf and tensor.requires_grad):
                flow = self._flows[id(tensor)] = Flow(now, weakref.ref(tensor))
                event.made += [flow] if _is_differentiable(tensor) else []
        self.live += made * is_eager
        self.digest = hash(
            (self.digest, self.live - self.released, made, len(event.flows), len(event.parameters))
        )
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

    def _allocations_of(self, values: Iterable[Tensor]) -> list[Allocation]:
        return [
            allocation
            for storage in self._storages(values)
            if (allocation := self.allocations.get(id(storage)))
        ]

    def _views_of(self, tensor: Tensor) -> list[tuple[Allocation, tensors.View]]:
        return [
            (allocation, tensors.View.of(part))
            for part in self._parts([tensor])
            for allocation in self._allocations_of([part])
        ]

    def _storages(self, values: Iterable[Tensor]) -> list[torch.UntypedStorage]:
        return [part.untyped_storage() for part in self._parts(values)]

    def _parts(self, values: Iterable[Tensor]) -> list[Tensor]:
        return [
            part for tensor in values for part in tensors.plain_parts(tensor) if part.device == self.device
        ]


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _hands_gradient_on(op: Any, kwargs: dict[str, Any]) -> bool:
    return ops.name_of(op) in RESHAPING or (op in SUMS and kwargs.get("alpha", 1) == 1)


@dispatch.runs_uncompiled
def _release(owner: Callable[[], Recording | None], key: int, _: object) -> None:
    if (recording := owner()) and (allocation := recording.allocations.pop(key, None)):
        if recording.tape_log:
            recording.tape_log.freed[allocation] = len(recording.events)
        if allocation.is_returned:
            allocation.is_kept = False
            recording.let_go += allocation.nbytes
        if allocation.pinned_at is not None or allocation.is_returned:
            recording.held.append(allocation)
        elif allocation.is_eager:
            recording.live -= allocation.nbytes
        else:
            recording.released += allocation.nbytes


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
