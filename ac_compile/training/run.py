"""One `compile` call's state across steps: forecasts each step, has it judged, and learns from it.

A step is judged after each of its forwards. It is learned from when the next one starts, since until then
another forward may join it, and its backward may show more.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..budget import Budget
from ..eager import dispatch, snapshot
from ..graph import Code
from ..integrations.engines import Engine
from ..recording import log, record
from ..segments import dynamo
from ..segments.failures import CannotCompile
from ..segments.holding import Holding
from ..step import History, Limit, Precedent, Tracing, verdict
from ..step.history import HEADROOM
from ..watch import Footprint, Gradients, Pending, Recording, Shares, Twins, reachable, watching
from . import ranks
from .batches import Batches
from .derivatives import Derivatives
from .free_memory import Forecaster, is_out_of_memory
from .hosts import Hosts
from .inputs import Inputs, Tokens
from .judge import Judge
from .largest import Largest
from .models import Models
from .outside import Outside
from .step import Step, current
from .summaries import Summarizer, Summary

AUTO_ROUNDS = 3
"""Compiling takes host memory too, so "auto" looks again afterwards."""
MOST_KINDS = 8
"""Beyond these, a small integer among the arguments is taken for a counter, and not a switch."""
_WITH_BLOCKS_APART = Tracing.BLOCKS, Tracing.APART


class Run:
    """A call that is made while earlier ones await their backward is part of their step."""

    def __init__(
        self,
        models: Models,
        budget: Budget,
        on_miss: str,
        is_module: bool,
        compiles: bool,
        largest: Largest | None = None,
        offload: int = 0,
    ) -> None:
        self.outside, self.summarizer, self._largest = Outside(), Summarizer(), largest
        self.models, self.budget, self.judge = models, budget, Judge(models, on_miss)
        self.shares: dict[Hashable, Shares] = {}
        """What the tape has shown of each kind of uncompiled block."""
        self.twins = Twins()
        self.derivatives = Derivatives()
        self.batches = Batches()
        self._hosts = Hosts(offload)
        self._is_module, self._compiles = is_module, compiles
        self._histories: dict[Hashable, History] = {}
        self._open: list[Step] = []
        self._gradients = Gradients()
        self._forecaster = Forecaster() if budget.auto else None
        self._has_overlapped = False
        self._last_tracing = self.tracing
        self._last_limit: int | None = None

    @property
    def tracing(self) -> Tracing:
        """For a kind of step that is new."""
        return Tracing.USUAL if self._compiles and self.models.engine is None else Tracing.OFF

    @property
    def why_uncompiled(self) -> str:
        if self.models.engine:
            return "the engine gathers or moves the weights as it goes"
        return "no compiled plan fits" if self._compiles else "there is no compiler"

    @property
    def repeats_every_block(self) -> bool:
        return self.models.engine is Engine.ZERO3

    def step(
        self,
        forward: Callable[[], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        earlier: Step | None = None,
    ) -> Any:
        """The forward joins `earlier`, even from another thread, if that still awaits its backward."""
        if not self.budget:
            return self.unwatched(forward)
        # With other ranks, a refusal has to wait for the end of the forward, where they all meet.
        groups = ranks.groups_of(self.models)
        # Planning needs Dynamo's lock, and Dynamo holds it as it calls us. A second lock would deadlock.
        with dynamo.compile_lock:
            step = self._joined(earlier) or self._begin(args, kwargs, may_refuse=not groups)
        step.may_overlap = self._has_overlapped
        try:
            result = self._run(step, forward)
        except BaseException as failure:
            with dynamo.compile_lock:
                self._open.remove(step)
                if is_out_of_memory(failure):
                    self._plan_lower(step)
            raise
        with dynamo.compile_lock:
            step.forwards.append(
                Pending(reachable(result), on_backward=partial(_on_backward, weakref.ref(step)))
            )
            error = self.judge.after_forward(step, result, (args, kwargs))
            error = error or self.judge.of_largest(step, self._largest)
            step.is_running = False
            if step.thread == threading.get_ident():
                step.next_node = watching.next_node_number()
        for plan in self.judge.shown(step):
            record(plan)
        is_on_its_own = bool(groups) and not ranks.are_in_step(self.models)
        if groups and not is_on_its_own:
            error = ranks.shared_verdict(groups, error)
        self.judge.refuse(error, step, must_go_on=is_on_its_own)
        return result

    def unwatched(self, forward: Callable[[], Any]) -> Any:
        """With no budget, or as an eager checkpoint runs a step's forward again."""
        tracing = self._last_tracing if self.tracing is Tracing.USUAL else Tracing.OFF
        recording = Recording(self.models.device)
        return self._run(
            Step(self, History((), tracing), (), Limit(self.budget), tracing, recording, False), forward
        )

    def summary(self) -> Summary | None:
        with dynamo.compile_lock:
            self._learn_from_ended()
            return self.summarizer.summary()

    def limit(self) -> Limit:
        host = self._hosts.host_of(self.models.device)
        if self._forecaster is None:
            return Limit(self.budget, host=host)
        allowance = self._forecaster.allowance(self.models.device, self.models.trained())
        return Limit(self.budget, allowance.limit, allowance.safe, allowance.budget, host)

    def has_no_compiler(self, step: Step) -> bool:
        return not self._compiles or any(failure.is_the_machines for failure in step.failures)

    def add_precedent(self, step: Step, precedent: Precedent) -> None:
        with dynamo.compile_lock:
            step.history.add(precedent, was_over=False)
        _log_plans(precedent)

    def switch_tracing(self, step: Step, tracing: Tracing) -> None:
        """Sizes that already have a plan that fits stay with it."""
        for precedent in step.precedents:
            step.history.forget(precedent)
        step.history.switch(step.tracing, tracing)
        step.judgement.is_superseded = True

    def go_on_without_dynamo(self, step: Step) -> None:
        step.tracing = self._last_tracing = Tracing.OFF

    def before_backward(self, step: Step) -> None:
        self.judge.catch_up(step)
        # The budget is for the backward that frees the graph.
        if step.backward != dispatch.backward_id() and not dispatch.backward_retains_graph():
            step.backward = dispatch.backward_id()
            self._gradients.before_backward()
            dispatch.call_after_backward(partial(self._after_backward, step))

    def _after_backward(self, step: Step) -> None:
        self.judge.after_backward(step, self._gradients.after_backward(step.freed, step.hooked))
        step.backward, step.hooked = None, ()

    def _learn_from_ended(self) -> None:
        for step in [each for each in self._open if not each.is_running]:
            if not (step.forwards and all(step.forwards)):
                self._open.remove(step)
                self.judge.catch_up(step)
                self._learn(step)

    def _joined(self, earlier: Step | None) -> Step | None:
        """This thread's step, if it still awaits its backward."""
        self._learn_from_ended()
        for step in self._open:
            if not step.is_running and (step is earlier or step.thread == threading.get_ident()):
                step.is_running = self._has_overlapped = True
                return step
        return None

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_refuse: bool) -> Step:
        models, trained = self.models, self.models.trained()
        freed = self._freed(trained)
        # Trainers pass a function the batch's index.
        has_switches = self._is_module and len(self._histories) < MOST_KINDS
        modes = models.modes(), bool(freed), self.tracing, torch.is_grad_enabled()
        inputs = Inputs.of(args, kwargs, modes, has_switches)
        if (history := self._histories.get(inputs.kind)) is None:
            history = self._histories[inputs.kind] = History(inputs.sizes, self.tracing)
        growth = self._largest.growth_from(args, kwargs) if self._largest else None
        self.batches.fix_if_rare(inputs.batch_size)
        largest = tuple(map(growth.of, inputs.sizes)) if growth else inputs.sizes
        history.note_step(inputs.sizes, largest, fixed=self.batches.places_to_fix(inputs))
        precedents, limit = self._forecast(history, inputs.sizes)
        if may_refuse and self.judge.on_miss == "raise":
            self.judge.vet_precedents(precedents, limit)
        tracing = precedents[0].tracing if precedents else history.tracing
        if is_trial := _has_room_for_pieces(history, precedents):
            tracing, precedents = Tracing.PIECES, []
        recording = Recording(models.device) if precedents else Recording(models.device, models.notice)
        step = Step(self, history, inputs.sizes, limit, tracing, recording, precedents=precedents)
        step.is_foreseen, step.is_trial, step.may_refuse = bool(precedents), is_trial, may_refuse
        step.freed, step.hooked = freed, self._gradients.hooked(trained)
        step.reserved = sum(parameter.nbytes for parameter in trained if id(parameter) not in freed)
        step.tokens, step.growth, step.batch_size = Tokens.of(args, kwargs), growth, inputs.batch_size
        step.is_smaller = self.batches.is_smaller(step.batch_size) and history.has_room_for_larger(step.sizes)
        step.pool = self._hosts.pool_of(models.device)
        may_hold = not (precedents or self.repeats_every_block or step.pool)
        step.holding = Holding(is_on=limit.known is not None and may_hold)
        if not precedents and tracing is Tracing.USUAL:
            self._trace_less(step)
        if step.tracing in _WITH_BLOCKS_APART or step.may_cut_blocks_out:
            step.reserved += self.outside.returned_bytes(step.tokens)
        self._last_tracing = step.tracing
        self._open.append(step)
        return step

    def _trace_less(self, step: Step) -> None:
        """Not inside an eager checkpoint, which runs the call again and must find it compiled as before."""
        if self.models.is_sharded or self.derivatives.are_expected or watching.has_saved_tensor_hooks():
            return
        self.outside.look_at(self.models.roots, self.models.generation)
        tokens = step.tokens.grown(step.growth.ratio, step.growth.of) if step.growth else step.tokens
        tracing = self.outside.tracing_for(tokens, step.reserved, step.limit)
        if not step.history.given_up.isdisjoint(_WITH_BLOCKS_APART):
            return
        step.may_cut_blocks_out = tracing is Tracing.APART
        if tracing is Tracing.BLOCKS or self.outside.is_model_broken:
            step.tracing = tracing

    def _freed(self, trained: list[Tensor]) -> frozenset[int]:
        """Gradients that hardly count are taken to stay, so that all micro-batches share their plans."""
        freed = self._gradients.freed(self.models.roots, trained)
        nbytes = sum(parameter.nbytes for parameter in trained if id(parameter) in freed)
        last = Limit(Budget(self.budget.nbytes or self._last_limit))
        return frozenset() if last.is_ample_for(nbytes) else freed

    def _forecast(self, history: History, sizes: tuple[int, ...]) -> tuple[list[Precedent], Limit]:
        """The precedents to follow, with their plans built. Solving one can narrow its sizes."""
        rounds = 0
        while True:
            limit, covering = self.limit(), history.covering(sizes)
            stale = [each for each in covering if _is_stale(each, limit if rounds < AUTO_ROUNDS else None)]
            if not stale:
                return covering, limit
            for precedent in stale:
                try:
                    precedent.solve(limit)
                    _log_plans(precedent)
                except CannotCompile:
                    history.forget(precedent)
                    continue
                if precedent.tracing in _WITH_BLOCKS_APART and not verdict.might_fit(precedent.plan, limit):
                    history.forget(precedent)
                    history.switch(precedent.tracing, Tracing.USUAL)
            history.forget_outcomes(stale)
            rounds += 1

    def _run(self, step: Step, forward: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(current.reset, current.set(step))
            if step.is_watched:
                stack.callback(snapshot.on_copy.reset, snapshot.on_copy.set(step.recording.note_copy))
                stack.enter_context(snapshot.watched)
                stack.callback(step.offloading.end_forward)
                # Each thread numbers its autograd nodes apart. If a GPU's thread took a gradient with
                # create_graph=True, the backward would not run in the reverse order that plans count on.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                snapshot.unseal_all()
            result = step.recording.watcher.watching(forward) if step.is_watched else forward()
        self._compiles = not self.has_no_compiler(step)
        self.twins.end_step()
        self._hosts.warn_of_refusal()
        self.derivatives.warn_if_in_pieces(step)
        # The last to meet a cause is the smallest part.
        for failure in {failure.cause: failure for failure in step.failures}.values():
            self.judge.warner.of_failure(failure)
            self.summarizer.failures[failure.what] = f"compiling failed: {failure.cause.rstrip('.')}"
        if step.tracing is Tracing.BLOCKS:
            step.segments.uncompiled["the code outside the blocks"] = (
                "tracing it would add more wait than speed"
            )
        return result

    def _learn(self, step: Step) -> None:
        could_be_running = step.thread != threading.get_ident() or dispatch.backward_id() is not None
        if step.backward is not None and not could_be_running:  # It failed, most likely for lack of memory.
            self._plan_lower(step)
        if not (outcome := step.judgement.outcome):
            return
        self.summarizer.note(step, outcome.ran)
        if step.judgement.is_superseded:
            return
        self._last_limit = outcome.ran.limit
        if outcome.ran.fits and step.tracing not in _WITH_BLOCKS_APART:
            self.batches.learn(step.batch_size, step.segments.calls)
        if step.tracing is Tracing.BLOCKS and not outcome.served_by and isinstance(outcome.memory, Footprint):
            self.outside.learn(step.tokens, step.recording, outcome.memory)
        if step.segments.has_put_off:
            return
        if outcome.served_by:
            step.history.note_need(outcome.served_by)
        elif step.recording.device == self.models.refreshed().device:
            history = step.history
            precedent = Precedent(
                step.sizes, step.segments.calls, step.segments.layouts, outcome.memory, history.varying
            )
            precedent.tracing, precedent.has_broken_blocks = step.tracing, step.segments.could_run_in_pieces
            precedent.headroom = HEADROOM if step.is_foreseen and history.knows(step.segments.calls) else 1.0
            is_unawares = step.is_under_way or len(step.forwards) > 1
            precedent.may_refuse = not (is_unawares or step.judgement.is_in_doubt)
            history.add(precedent, step.judgement.has_warned)

    def _plan_lower(self, step: Step) -> None:
        if self._forecaster:
            planned = [each.plan.peak for each in step.precedents]
            peak = (
                step.judgement.outcome.ran.peak
                if step.judgement.outcome
                else max(planned, default=step.limit.safe)
            )
            self._forecaster.note_out_of_memory(peak)


def _is_stale(precedent: Precedent, limit: Limit | None) -> bool:
    if precedent.solved is None or (limit and limit.has_lost_host_memory(precedent.plan)):
        return True
    pairs = zip(precedent.calls, precedent.plan.options, strict=True)
    if not all(call.kind.is_current(option.way) for call, option in pairs if call.is_compiled):
        return True
    return (
        limit is not None and limit.budget.auto and limit.has_moved_from(precedent.plan, precedent.is_slowed)
    )


def _has_room_for_pieces(history: History, precedents: list[Precedent]) -> bool:
    """Pieces on their lowest plans hold no more than a block that keeps everything, and they are fused."""
    if not precedents or Tracing.PIECES in history.given_up:
        return False
    is_broken = all(each.has_broken_blocks and each.tracing is Tracing.USUAL for each in precedents)
    return is_broken and all(each.has_room and not each.is_slowed for each in precedents)


def _log_plans(precedent: Precedent) -> None:
    for code in dict.fromkeys(option.way for option in precedent.plan.options):
        if isinstance(code, Code):
            log.info("%s", code.plan)


def _on_backward(reference: Callable[[], Step | None]) -> None:
    if step := reference():
        step.run.before_backward(step)
