"""Hearing of the `torch.utils.checkpoint` regions that run eagerly, because Dynamo could not trace them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import TracingContext
from torch.utils import checkpoint as theirs

from ...lasting import WhileNeeded

Region = AbstractContextManager[None]
Handler = Callable[[Callable[[], Any]], Region | None]
"""Is given a region's `context_fn`. Returns what its function is to run in, or None to leave it to torch."""

_handler: ContextVar[Handler | None] = ContextVar("ac_compile_checkpoint_handler", default=None)
_GENERATOR = "_checkpoint_without_reentrant_generator"
_GENERATOR += "_impl" if hasattr(theirs, f"{_GENERATOR}_impl") else ""  # Since 2.14.
_reentrant, _non_reentrant = theirs.CheckpointFunction, getattr(theirs, _GENERATOR)
_signature = inspect.signature(_non_reentrant)


@contextmanager
def handling_eager_checkpoints(handler: Handler) -> Iterator[None]:
    """Those of this thread."""
    token = _handler.set(handler)
    try:
        with _intercepting:
            yield
    finally:
        _handler.reset(token)


def selective_policy(forward_context: object) -> Callable[..., Any] | None:
    """The policy behind what `create_selective_checkpoint_contexts` made."""
    return (
        forward_context.policy_fn if isinstance(forward_context, theirs._CachingTorchDispatchMode) else None
    )


def _region(context_fn: Callable[[], Any]) -> Region | None:
    handler = _handler.get()
    # AOTAutograd runs a traced region through the same functions, to tag it.
    if handler is None or not torch.is_grad_enabled() or TracingContext.try_get() is not None:
        return None
    return handler(context_fn)


class _Reentrant(_reentrant):  # type: ignore[misc, valid-type]
    @classmethod
    def apply(cls, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if (region := _region(theirs.noop_context_fn)) is None:
            return _reentrant.apply(function, preserve_rng_state, *args)
        with region:
            return function(*args)


def _around_function(*args: Any, **kwargs: Any) -> Iterator[None]:
    """`checkpoint` calls the user's function at the yield."""
    context_fn = _signature.bind(*args, **kwargs).arguments.get("context_fn", theirs.noop_context_fn)
    if (region := _region(context_fn)) is None:
        yield from _non_reentrant(*args, **kwargs)
        return
    del args, kwargs
    with region:
        yield


# Users import `checkpoint` by name, so it is what that calls which has to change.
_replacements: dict[str, Any] = {"CheckpointFunction": _Reentrant, _GENERATOR: _around_function}
_intercepting = WhileNeeded(lambda: patch.multiple(theirs, **_replacements))
