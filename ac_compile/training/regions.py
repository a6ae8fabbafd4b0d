"""A `torch.utils.checkpoint` region that runs eagerly. It goes on the tape, so its Python runs once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from ..cost.calls import Call
from ..graph import selective_policy
from ..segments.holding import run_on_meta
from . import uncompiled
from .step import current


@contextmanager
def checkpoint_region(context_fn: Callable[[], Any]) -> Iterator[None]:
    forward_context, _ = context_fn()
    policy = None
    if selective := selective_policy(forward_context):
        policy, forward_context = partial(_ask, selective), nullcontext()
    step = current.get()
    if step:  # Under `backend` there is none.
        step.segments.has_regions = True
    if step and uncompiled.can_repeat(step):
        region = uncompiled.uncompiled_block(step, ("region", len(step.segments.calls)), policy)
    else:
        region = uncompiled.always_repeated(step, policy)
    with region, forward_context:
        yield


def _ask(selective: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return selective(_PolicyContext(Call.made(op, args, kwargs, [], False)), op, *args, **kwargs)


class _PolicyContext:
    """Like `SelectiveCheckpointContext`. The tape asks before the operator runs."""

    is_recompute = False

    def __init__(self, call: Call) -> None:
        self._call = call

    @cached_property
    def op_output(self) -> Any:
        return run_on_meta(self._call)
