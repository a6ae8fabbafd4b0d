"""Measures the backward of custom autograd Functions, which can only be learned by running it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..eager import generators, snapshot
from ..eager.invocation import Invocation, traits_of
from ._torch import watching
from .footprint import forward_peak
from .survey import Event, Survey


class _WouldHaveEffect(Exception):
    """Ends a dry run."""


class Functions:
    def __init__(self) -> None:
        self.appetites: dict[type, float] = {}
        """For each kind of Function, its backward's bytes over its forward's."""

    def watch(self, survey: Survey, on_measured: Callable[[], None]) -> None:
        """Measures each backward as it runs."""

        def finish(event: Event, kind: type, inner: Survey, *_: object) -> None:
            inner.watcher.stop()
            self._note(event, kind, inner)
            on_measured()

        for event in survey.events:
            if (node := event.node()) is not None and not event.is_watched:
                event.is_watched, inner = True, Survey(survey.device)
                node.register_prehook(inner.watcher.start)
                node.register_hook(partial(finish, event, type(node), inner))

    def dry_run(self, survey: Survey) -> bool:
        """Runs each backward on zeros, and says if there was one. It may spoil the step, so refuse that."""
        nodes = {event: node for event in survey.events if _is_the_users(node := event.node())}
        states = generators.states_for([survey.device])
        with generators.rewound(states), snapshot.watched, torch.no_grad():
            snapshot.unseal_all()
            for event, node in nodes.items():
                inner = Survey(survey.device)
                inner.before_operator = partial(_forbid_effects, survey, inner)
                # Whatever stops it, what it has taken by then is known. The user's error is the budget's.
                with suppress(Exception):
                    inner.watcher.watching(node.apply, *watching.zero_gradients_for(node))
                inner.before_operator = None
                self._note(event, type(node), inner)
        return bool(nodes)

    def _note(self, event: Event, kind: type, inner: Survey) -> None:
        event.backward = max(forward_peak(each, inner.device) for each in inner.events)
        self.appetites[kind] = event.backward / max(forward_peak(event, inner.device) - event.before, 1)


def _is_the_users(node: Any) -> bool:
    """torch's own Functions drive FSDP and DDP, whose state a dry run would change."""
    return node is not None and not watching.module_of_function(node).startswith("torch.")


def _forbid_effects(
    step: Survey, inner: Survey, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """It may write only to the step's own tensors, and talk to no other rank."""
    call = Invocation(op, traits_of(op), args, kwargs)
    is_own = all(step.has_made(tensor) or inner.has_made(tensor) for tensor in call.written(Tensor))
    if not is_own or call.traits.has_effect or watching.is_accumulating_into_a_parameter():
        raise _WouldHaveEffect
