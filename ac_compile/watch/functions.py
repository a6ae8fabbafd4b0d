"""Measures the backward of custom autograd Functions, which can only be learned by running it."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..eager import generators, snapshot
from ..eager.invocation import Invocation, traits_of
from ._torch import watching
from .backward import forward_peak
from .recording import Event, Recording


class _WouldHaveEffect(Exception):
    """Ends a dry run."""


class Functions:
    """Learns over a run's steps, so that a Function's measure serves other sizes too."""

    def __init__(self) -> None:
        self.appetites: dict[type, float] = {}
        """For each kind of Function, its backward's bytes over its forward's."""

    def watch(self, recording: Recording) -> bool:
        """Has each backward measured as it runs. Says if there is any."""

        def finish(event: Event, kind: type, inner: Recording, *_: object) -> None:
            inner.watcher.stop()
            self._note(event, kind, inner)

        for event in recording.events:
            if (node := event.node()) is not None and not event.is_watched:
                event.is_watched, inner = True, Recording(recording.device)
                event.guess = int(self.appetites.get(type(node), 0) * _forward_bytes(event, recording))
                node.register_prehook(inner.watcher.start)
                node.register_hook(partial(finish, event, type(node), inner))
        return any(event.is_watched for event in recording.events)

    def beyond_guess(self, recording: Recording) -> int:
        return max((event.backward or 0) - event.guess for event in recording.events)

    def dry_run(self, recording: Recording) -> bool:
        """Runs each backward on zeros, and says if there was one. It may spoil the step, so refuse that."""
        nodes = {event: node for event in recording.events if _is_the_users(node := event.node())}
        states = generators.states_for([recording.device])
        with generators.rewound(states), snapshot.watched, torch.no_grad():
            snapshot.unseal_all()
            for event, node in nodes.items():
                inner = Recording(recording.device)
                inner.before_operator = partial(_forbid_effects, recording, inner)
                # Whatever stops it, what it has taken by then is known. The user's error is the budget's.
                with suppress(Exception):
                    inner.watcher.watching(node.apply, *watching.zero_gradients_for(node))
                inner.before_operator = None
                self._note(event, type(node), inner)
        return bool(nodes)

    def _note(self, event: Event, kind: type, inner: Recording) -> None:
        event.backward = max(forward_peak(each, inner.device) for each in inner.events)
        self.appetites[kind] = event.backward / _forward_bytes(event, inner)


def _forward_bytes(event: Event, recording: Recording) -> int:
    return max(forward_peak(event, recording.device) - event.before, 1)


def _is_the_users(node: Any) -> bool:
    """torch's own Functions drive FSDP and DDP, whose state a dry run would change."""
    return node is not None and not watching.module_of_function(node).startswith("torch.")


def _forbid_effects(
    step: Recording, inner: Recording, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """It may write only to the step's own tensors, and talk to no other rank."""
    call = Invocation(op, traits_of(op), args, kwargs)
    is_own = all(step.has_made(tensor) or inner.has_made(tensor) for tensor in call.written(Tensor))
    if not is_own or call.traits.has_effect or watching.is_accumulating_into_a_parameter():
        raise _WouldHaveEffect
