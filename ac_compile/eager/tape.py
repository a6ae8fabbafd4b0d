"""Knows, for each live storage, which recorded entry gave it its present contents.

A storage that the tape does not know is simply held by whoever needs it. That one rule covers a
region's inputs, what a policy keeps, and whatever cannot be repeated. Views need no record at all.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import generators
from ._torch import fsdp as eager_fsdp
from ._torch import zero
from ._torch.dispatch import inside_custom_function, inside_inductor_code
from ._torch.tensors import View, is_plain, plain_parts, version
from .entries import Entry, Result, Template
from .foreign import is_foreign, sharing_memory
from .invocation import Invocation, Operand, find
from .sharded import ShardedWeight
from .snapshot import Snapshot, preserve_exposed, preserve_written

MOST_LEVELS = 12
"""Of regions that recompute on their own. Each level has an entry for every operator inside it, so deeper
regions count as part of the twelfth, and the cost stays linear. Halving 4,096 steps needs no more."""
MOST_PARTS = 64
"""In which a new buffer may be filled and still be repeated. Each is compared with all the others."""


@dataclass(slots=True)
class _Origin:
    entries: list[Entry]
    """One per open region, outermost first: each region recomputes on its own, as nesting should."""
    output: int
    writes: int
    """A tensor with a higher version was written behind the dispatcher's back."""
    uninitialized: bool
    filled: list[View] = field(default_factory=list)
    """While it is uninitialized, the parts that operators have set. An unseen kernel may set the others."""
    saved: list[weakref.ref[Result]] = field(default_factory=list)
    """The parts of the storage that autograd has saved, and that are as they were."""
    clones: list[weakref.ref[Entry]] = field(default_factory=list)
    """The entries of its latest clone, one per open region."""


class Tape:
    def __init__(self) -> None:
        self.depth = 0
        self.lock = threading.RLock()  # Each device has a backward thread of its own.
        self._origins: weakref.WeakKeyDictionary[UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def open_region(self) -> None:
        self.depth += 1

    def close_region(self) -> None:
        self.depth -= 1
        if not self.depth:
            self.forget_all()
        for origin in self._origins.values() if self.depth < MOST_LEVELS else ():
            del origin.entries[self.depth :]

    def forget(self, tensor: Tensor) -> None:
        """From now on, hold this tensor's storage instead of recomputing it."""
        for part in plain_parts(tensor):
            for storage in sharing_memory(part.untyped_storage(), self._origins):
                self._origins.pop(storage, None)

    def forget_all(self) -> None:
        if self._origins:
            self._origins.clear()

    def expose(self, tensor: Tensor) -> None:
        """Code that the tape cannot see has this tensor, and may write to it."""
        self.forget(tensor)
        preserve_exposed(tensor)

    def note_wrapper(self, tensor: Tensor) -> None:
        if not is_plain(tensor):
            for part in plain_parts(tensor):
                self._wrappers[part.untyped_storage()] = weakref.ref(tensor)

    def refer_to(self, tensor: Tensor, level: int = -1, for_replay: bool = True) -> Operand:
        """A plain tensor's present value, as the region at `level` will obtain it."""
        if (parameter := zero.parameter_behind(tensor)) is not None and tensor.numel():
            return ShardedWeight(parameter, tensor)
        storage = tensor.untyped_storage()
        origin = self._origins.get(storage)
        if origin is not None:
            if not origin.uninitialized and version(tensor) <= origin.writes:
                entry = origin.entries[min(level, len(origin.entries) - 1)]
                result = Result(entry, origin.output, View.of(tensor))
                if not for_replay:
                    origin.saved.append(weakref.ref(result))
                return result
            del self._origins[storage]  # A kernel that the dispatcher did not see has filled it.
        wrapper = self._wrappers.get(storage)
        at_once = tensor.is_inference() or (for_replay and is_foreign(tensor))  # The first has no version.
        return Snapshot(tensor, wrapper() if wrapper else None, at_once, for_replay)

    def run_unrecorded(self, invocation: Invocation) -> Any:
        if invocation.traits.written:
            preserve_written(invocation)
            for tensor in invocation.written(Tensor):
                self.forget(tensor)
        return invocation.run()

    def record(self, invocation: Invocation) -> Any:
        """Run the operator, and remember how to run it again if that is safe and of any use."""
        repeat = invocation.without_running_statistics()
        operands, written = repeat.operands(Tensor), repeat.written(Tensor)
        if repeat.traits.is_higher_order or not all(map(is_plain, operands)):
            for tensor in operands:  # The result may wrap them, and be written to later.
                self.forget(tensor)
            return self.run_unrecorded(invocation)
        useful = repeat.traits.returns_new or any(t.untyped_storage() in self._origins for t in written)
        if not (useful and _can_repeat(repeat, operands, written)):
            return self.run_unrecorded(invocation)
        return self._run_recorded(invocation, repeat, operands, written)

    def _run_recorded(
        self, invocation: Invocation, repeat: Invocation, operands: list[Tensor], written: list[Tensor]
    ) -> Any:
        unfinished = [self._expect_write(tensor, repeat, operands) for tensor in written]
        states = (
            generators.states_for((*repeat.args, *repeat.kwargs.values())) if generators.draws(repeat) else []
        )
        entries = [self._entry(repeat, states, level) for level in range(min(self.depth, MOST_LEVELS))]
        before = [self._origins.get(tensor.untyped_storage()) for tensor in written]
        self._link_clones(repeat, entries, operands, written)
        result = self.run_unrecorded(invocation)
        for output, (tensor, origin) in enumerate(zip(written, before, strict=True)):
            if origin is not None:
                after = _Origin(list(entries), output, origin.writes, unfinished[output], origin.filled)
                self._assign(tensor, after)
                if len(written) == 1:
                    _carry_over(origin, after, View.of(tensor))
        blank = repeat.traits.leaves_uninitialized
        for output, tensor in enumerate(find(Tensor, [result]), start=len(written)):
            if _is_new(tensor, operands) and (not states or generators.covers(states, tensor.device)):
                self._assign(tensor, _Origin(list(entries), output, version(tensor), blank))
        return result

    def _link_clones(
        self, invocation: Invocation, entries: list[Entry], operands: list[Tensor], written: list[Tensor]
    ) -> None:
        if not operands or (origin := self._origins.get(operands[0].untyped_storage())) is None:
            return
        if invocation.op is torch.ops.aten.clone.default:
            origin.clones = [weakref.ref(entry) for entry in entries]
        elif written and written[0] is operands[0]:
            for entry, clone in zip(entries, origin.clones, strict=False):
                entry.clone_before = clone

    def _expect_write(self, tensor: Tensor, invocation: Invocation, operands: list[Tensor]) -> bool:
        """Says if it fills only a part of a new buffer. A write that reads none of it can be repeated."""
        storage = tensor.untyped_storage()
        if (origin := self._origins.get(storage)) is None:
            return False
        origin.writes += 1
        if not origin.uninitialized or not _sets_every_element(invocation, tensor, operands):
            return False
        view = View.of(tensor)
        if tensor.nbytes == storage.nbytes():
            origin.filled = [view]
        elif len(origin.filled) < MOST_PARTS and all(_are_apart(view, part) for part in origin.filled):
            origin.filled.append(view)
        origin.uninitialized = False
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in origin.filled) < storage.nbytes()

    def _entry(self, invocation: Invocation, states: generators.States, level: int) -> Entry:
        refer = (
            _template if invocation.traits.ignores_values else functools.partial(self.refer_to, level=level)
        )
        return Entry(invocation.replacing(Tensor, refer), states)

    def _assign(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins[tensor.untyped_storage()] = origin
        for entry in origin.entries:
            entry.add_output(origin.output, tensor)


def _carry_over(before: _Origin, after: _Origin, written: View) -> None:
    """A GRU writes its gates one at a time. Unless all come from the last write, each needs its own copy."""
    for reference in before.saved:
        if (result := reference()) and result.entry is before.entries[-1] and result.view.is_beside(written):
            result.read_from(after.entries[min(len(before.entries), len(after.entries)) - 1], after.output)
            after.saved.append(reference)


def _sets_every_element(invocation: Invocation, written: Tensor, operands: list[Tensor]) -> bool:
    """Without reading its storage. A scatter of as many elements as there are is a permutation."""
    if any(other.untyped_storage() is written.untyped_storage() for other in _without(written, operands)):
        return False
    if not invocation.traits.scatters:
        return invocation.traits.overwrites
    is_plain_write = not (invocation.argument("accumulate") or invocation.argument("reduce"))
    counted = (
        invocation.argument("index") if invocation.op.name().startswith("aten::scatter_") else operands[-1]
    )
    return is_plain_write and counted.numel() == written.numel()


def _are_apart(one: View, other: View) -> bool:
    (start, end), (other_start, other_end) = one.byte_range(), other.byte_range()
    return end <= other_start or other_end <= start or one.is_beside(other)


def _template(tensor: Tensor) -> Template:
    return Template(View.of(tensor), tensor.device)


def _can_repeat(invocation: Invocation, operands: list[Tensor], written: list[Tensor]) -> bool:
    if not invocation.traits.repeatable or invocation.argument("non_blocking") or inside_inductor_code():
        return False
    if (
        invocation.traits.keeps_dropout_state
        and invocation.argument("dropout")
        and invocation.argument("train")
    ):
        return False
    if not operands or invocation.traits.ignores_values:
        # In a custom Function, a new buffer is likely to be an extension's accumulator.
        return not written and not inside_custom_function()
    # It would have to be copied, and may be a whole data set. Keeping the result is likely to take less.
    if any(map(is_foreign, operands)) and is_foreign(max(operands, key=_bytes_spanned)):
        return False
    if not written:
        return True
    # A replay writes to a copy, which would part a written operand from its aliases among the others.
    aliased = any(
        other.untyped_storage() is tensor.untyped_storage()
        and (len(written) > 1 or not View.of(other).is_beside(View.of(tensor)))
        for tensor in written
        for other in _without(tensor, operands)
    )
    return not aliased and eager_fsdp.gathering_group() is None


def _without(tensor: Tensor, operands: list[Tensor]) -> list[Tensor]:
    """Less one of its occurrences."""
    place = next(place for place, operand in enumerate(operands) if operand is tensor)
    return operands[:place] + operands[place + 1 :]


def _bytes_spanned(tensor: Tensor) -> int:
    start, end = View.of(tensor).byte_range()
    return end - start


def _is_new(tensor: Tensor, operands: list[Tensor]) -> bool:
    if not is_plain(tensor) or tensor.is_inference():
        return False
    return tensor.untyped_storage() not in map(Tensor.untyped_storage, operands)
