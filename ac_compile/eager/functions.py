"""`recompute`, `checkpoint` and `list_operators`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from ._torch.dispatch import allowing_side_effects, break_graph, runs_uncompiled
from ._torch.operators import Operator
from .invocation import Interceptor, Invocation
from .policy import PolicyLike, as_policy, keep_matmuls_and_attention, tagging_contexts
from .recorder import Rules, region

_Output = TypeVar("_Output")


@runs_uncompiled
def recompute(policy: PolicyLike | None = None) -> contextlib.AbstractContextManager[None]:
    """Drop what autograd saves in a `with` block, and recompute each tensor when the backward asks.

    `policy` picks the operators whose results are kept instead: None for none, a list of operators
    or their names, or a function `(op, *args, **kwargs)` that returns a bool or a `CheckpointPolicy`.
    """
    if torch.compiler.is_dynamo_compiling():
        break_graph(
            "ac_compile.recompute() cannot be compiled, because Dynamo tags only functions. Move the "
            "block into a function and call ac_compile.checkpoint(function, *args, policy_fn=[])."
        )
    return region(Rules(as_policy(policy)))


def checkpoint(
    function: Callable[..., _Output],
    *args: Any,
    policy_fn: PolicyLike | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> _Output:
    """Call `function(*args, **kwargs)`, and recompute in the backward what `policy_fn` does not keep.

    `policy_fn` is as for `recompute`, except that None keeps matmuls and attention, as in xformers;
    pass `[]` to keep nothing. With `preserve_rng_state=False` random results are kept, not replayed.
    """
    policy = keep_matmuls_and_attention if policy_fn is None else policy_fn
    return call_checkpointed(function, args, kwargs, policy, preserve_rng_state)


@runs_uncompiled  # After a graph break inside `function`, the tape takes over from the tags.
def call_checkpointed(
    function: Callable[..., _Output],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    policy: PolicyLike | None,
    replays_draws: bool = True,
) -> _Output:
    _require_callable(function)
    if torch.compiler.is_dynamo_compiling():
        tags = {} if policy is None else {"context_fn": functools.partial(tagging_contexts, policy)}
        with allowing_side_effects:
            # The closure keeps keywords such as `debug` away from PyTorch's own.
            return torch.utils.checkpoint.checkpoint(
                lambda: function(*args, **kwargs), use_reentrant=False, **tags
            )
    with region(Rules(as_policy(policy), replays_draws)):
        return function(*args, **kwargs)


def list_operators(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Operator]:
    """Call `function(*args, **kwargs)` and return, in order, the operators that a policy would see."""
    _require_callable(function)
    lister = _Lister()
    with lister:
        function(*args, **kwargs)
    return lister.operators


class _Lister(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []

    def intercept(self, invocation: Invocation) -> Any:
        self.operators.append(invocation.op)
        return invocation.run()


def _require_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(
            f"Expected a function but got a {type(function).__name__}. Pass the function and its arguments "
            "apart, as in checkpoint(block, x), rather than the result of calling it."
        )
