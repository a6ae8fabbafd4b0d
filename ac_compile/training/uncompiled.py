"""Runs one uncompiled block of a step, kept or on the tape, and notes what it ran."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..eager import dispatch, tape_region
from ..eager.invocation import find
from ..eager.policy import Policy
from ..eager.recorder import OnSave
from ..eager.saved import Saved
from ..segments.holding import bytes_to_be_made
from ..step import Call, Uncompiled
from ..watch import Original, Place, Span, Tally, TapeLog, reachable, watching
from .step import Step

LEFT_BEHIND = 0.05
"""Of what a block saves. One that leaves more than that elsewhere, as in a cache, can have no twin."""


@dispatch.runs_uncompiled
def can_repeat(step: Step) -> bool:
    """Whether a block may begin. The user's own saved-tensor hooks must get the real tensors."""
    is_free = step.is_watched and not step.is_in_block
    return is_free and dispatch.can_hook_saved_tensors() and not watching.has_saved_tensor_hooks()


def run_block(
    step: Step,
    kind: Hashable,
    policy: Policy | None,
    module: nn.Module,
    run: Callable[[], Any],
    arguments: Any,
) -> Any:
    """One that Python calls. It is only tallied if an earlier call of this step stands for it."""
    inputs = find(Tensor, arguments)
    forms = tuple((x.shape, x.dtype, x.requires_grad) for x in inputs if not x.is_nested)
    parameters = list(module.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    likeness = kind, forms, torch.is_grad_enabled(), tuple(each.requires_grad for each in parameters)
    original, twins = step.segments.originals.get(likeness), step.run.twins
    if original and twins.are_alike(kind):
        tally = Tally(is_all=True)
        result = _run_twin(step, Call(kind), policy, original, tally, run, inputs, trained)
    else:
        tally, before = Tally(is_all=False), step.recording.live
        with _tallying(step, tally), uncompiled_block(step, kind, policy, likeness):
            result = run()
        place = step.segments.places[-1]
        held = step.recording.live - before - step.recording.made_since(place.start, result)
        step.segments.originals.setdefault(likeness, Original(place, tally, held))
        if not _can_have_twins(step, place, held, trained):
            twins.rule_out(kind)
    if original:
        twins.compare(kind, original, tally)
    return result


def _can_have_twins(step: Step, place: Place, held: int, trained: list[nn.Parameter]) -> bool:
    """A twin is known by its arguments, its result and its module's parameters alone."""
    models, events = step.run.models, step.recording.events[place.start : place.stop]
    used = {key for event in events for key, _ in event.parameters}
    is_self_contained = used == set(map(id, trained)) or not torch.is_grad_enabled()
    leaves_little = held <= (1 + LEFT_BEHIND) * place.saved
    return is_self_contained and leaves_little and not (models.is_sharded or models.engine)


def _run_twin(
    step: Step,
    call: Call,
    policy: Policy | None,
    original: Original,
    tally: Tally,
    run: Callable[[], Any],
    inputs: list[Tensor],
    trained: list[Any],
) -> Any:
    recording, is_kept = step.recording, _is_kept(step, call)
    step.make_room(original.tally.made)
    recording.before_operator = None
    start, hold = recording.mark(), step.holding.hold if step.holding.is_on else None
    with _inside_block(step), _tallying(step, tally), nullcontext() if is_kept else _taping(policy, hold):
        result = run()
    excess = original.excess_of(tally)
    differentiated = trained if torch.is_grad_enabled() else []
    recording.twin(inputs, differentiated, list(reachable(result)), original.held)
    recording.digest = hash((recording.digest, excess))
    place = Place(start, recording.mark() + 1, None, original.place.likeness, original.place, excess)
    step.segments.add(call, _way(step, is_kept), place)
    return result


@contextmanager
def uncompiled_block(
    step: Step, kind: Hashable, policy: Policy | None, likeness: Hashable = None
) -> Iterator[None]:
    """It goes on the tape, which repeats operators and not Python, unless all precedents have room."""
    call, recording = Call(kind), step.recording
    is_kept = _is_kept(step, call)
    start, before = recording.mark(), recording.live
    log = TapeLog(start)
    with _inside_block(step), nullcontext() if is_kept else _on_tape(step, log, policy):
        yield
    stop, grown = recording.mark() + 1, max(recording.live - before, 1)
    if is_kept:
        span = Span.at_once(start, stop, step.run.shares[kind], grown)
    else:
        span = log.span(stop, grown)
        step.run.shares[kind] = span.shares
    step.segments.add(call, _way(step, is_kept), Place(start, stop, span, likeness))


def _is_kept(step: Step, call: Call) -> bool:
    ways = {each.plan.options[len(step.segments.calls)].way for each in step.expect(call)}
    return ways == {Uncompiled.KEPT} and not step.run.repeats_every_block


def _way(step: Step, is_kept: bool) -> Uncompiled:
    return Uncompiled.KEPT if is_kept or step.holding.is_on else Uncompiled.REPEATED


@contextmanager
def _inside_block(step: Step) -> Iterator[None]:
    step.is_in_block = True
    try:
        with step.saving():
            yield
    finally:
        step.is_in_block = False


@contextmanager
def _tallying(step: Step, tally: Tally) -> Iterator[None]:
    step.recording.tally = tally
    try:
        yield
    finally:
        step.recording.tally = None


@contextmanager
def _taping(policy: Policy | None, on_save: OnSave | None = None) -> Iterator[None]:
    with watching.allowing_transforms, tape_region(policy, on_save):
        yield
    # Autocast would hold the casts of the block's weights until the forward ends. The tape repeats them.
    torch.clear_autocast_cache()


@contextmanager
def always_repeated(step: Step | None, policy: Policy | None) -> Iterator[None]:
    """For a user's region that is no segment, as it lies inside one or no step is watched."""
    apart = step.recording.apart() if step and step.is_watched else nullcontext()
    with apart, _taping(policy):
        yield


@contextmanager
def _on_tape(step: Step, log: TapeLog, policy: Policy | None) -> Iterator[None]:
    recording, holding = step.recording, step.holding

    def on_save(tensor: Tensor, repeat: Saved) -> Saved:
        recording.note_saved(tensor)
        return holding.hold(tensor, repeat)

    if holding.is_on:
        recording.before_operator = partial(_make_room_for_operator, weakref.ref(step))
    recording.tape_log = log
    try:
        with _taping(policy, on_save):
            yield
    finally:
        recording.tape_log = None
    for storage in holding.held_by_nothing_else():
        if allocation := recording.allocations.get(id(storage)):
            log.freed[allocation] = len(recording.events)


def _make_room_for_operator(reference: Callable[[], Step | None], *call: Any) -> None:
    if (step := reference()) and step.holding.holds_any:
        step.make_room(bytes_to_be_made(*call))
