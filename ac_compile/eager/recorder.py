"""Installs the modes and hooks that put a region's operators on the tape."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import generators, replay, saved
from ._torch.dispatch import backward_id, innermost_mode
from ._torch.tensors import is_plain
from .entries import Result
from .foreign import RawAccessWatcher
from .invocation import Interceptor, Invocation
from .policy import Policy, keeps
from .snapshot import Snapshot, preserve_written, watched
from .tape import Tape

OnSave = Callable[[Tensor, saved.Saved], saved.Saved]
"""Sees a tensor that autograd saves and the tape's stand-in for it, and returns what autograd is to hold."""


@dataclass(frozen=True)
class Rules:
    policy: Policy | None
    replays_draws: bool = True
    on_save: OnSave | None = None
    """It serves the regions inside this one too, unless they have their own."""

    def keep(self, invocation: Invocation) -> bool:
        if self.policy is not None and keeps(self.policy, invocation):
            return True
        return not self.replays_draws and generators.draws(invocation)


class Recorder(Interceptor):
    """One serves all the regions nested in each other. The innermost one's rules decide."""

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.rules: list[Rules] = []
        self._backward = backward_id()

    def in_own_pass(self) -> bool:
        """False in a backward that was started inside the region."""
        return backward_id() == self._backward

    def intercept(self, invocation: Invocation) -> Any:
        if not self.in_own_pass():
            self.tape.forget_all()  # Or a training loop inside a region would grow the tape for ever.
            return self.tape.run_unrecorded(invocation)
        keep = self.rules[-1].keep(invocation)
        if invocation.traits.is_view:
            if keep:
                self.tape.forget(invocation.args[0])
            return invocation.run()
        return self.tape.run_unrecorded(invocation) if keep else self.tape.record(invocation)

    def before_unwrapping(self, invocation: Invocation) -> None:
        preserve_written(invocation)
        for tensor in invocation.operands(Tensor):
            self.tape.note_wrapper(tensor)

    def pack(self, tensor: Tensor) -> saved.Saved:
        self.tape.note_wrapper(tensor)
        packed = saved.pack(tensor, self._save_part)
        on_save = next((rules.on_save for rules in reversed(self.rules) if rules.on_save), None)
        return on_save(tensor, packed) if on_save else packed

    def _save_part(self, tensor: Tensor) -> saved.Saved:
        reference = self.tape.refer_to(tensor, for_replay=False) if is_plain(tensor) else Snapshot(tensor)
        if isinstance(reference, Result):
            return functools.partial(_recompute, self.tape, reference)
        if isinstance(reference, Snapshot):
            reference.saved_by_autograd = True
        return reference.read


def _recompute(tape: Tape, result: Result) -> Tensor:
    with tape.lock:
        tape.forget_all()  # An entry that has run for good must gain no new readers.
        return replay.value_of(result)


def current_recorder() -> Recorder | None:
    recorder = innermost_mode(Recorder)
    return recorder if recorder is not None and recorder.in_own_pass() else None


@contextlib.contextmanager
def region(rules: Rules) -> Iterator[None]:
    with contextlib.ExitStack() as installed:
        recorder = current_recorder()
        if recorder is None:
            if not torch.is_grad_enabled():
                yield
                return
            installed.enter_context(watched)
            recorder = installed.enter_context(Recorder())
            installed.enter_context(RawAccessWatcher(recorder.tape.expose))
        recorder.rules.append(rules)
        installed.callback(recorder.rules.pop)
        recorder.tape.open_region()
        installed.callback(recorder.tape.close_region)
        installed.enter_context(torch.autograd.graph.saved_tensors_hooks(recorder.pack, saved.unpack))
        yield


@contextlib.contextmanager
def tape_region(policy: Policy | None, on_save: OnSave | None = None) -> Iterator[None]:
    """A region that has nothing to do with one around it: each holds what it reads of the other."""
    outer = current_recorder()
    forget = outer.tape.forget_all if outer else lambda: None
    forget()
    try:
        with region(Rules(policy, on_save=on_save or _as_packed)):
            yield
    finally:
        forget()


def _as_packed(_: Tensor, packed: saved.Saved) -> saved.Saved:
    return packed
