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
    """A context manager that drops what autograd saves, and recomputes each tensor when the backward asks.

    Args:
        policy: The operators whose results are kept instead: a list of them or their names, or a function
            `(op, *args, **kwargs)` that returns a bool or a `CheckpointPolicy`. By default, none.

    Raises:
        TypeError: For a policy of another kind.
        ValueError: For an operator's name that is not known.

    Example:
        >>> x = torch.randn(8, requires_grad=True)
        >>> with ac_compile.recompute():
        ...     y = x.sin().sin()
        >>> y.sum().backward()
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
    """Calls `function(*args, **kwargs)`, and recomputes in the backward what `policy_fn` does not keep.

    Args:
        function: What to call.
        *args: Its arguments.
        policy_fn: As for `recompute`, but `None` keeps matmuls and attention. `[]` keeps nothing.
        preserve_rng_state: If false, random results are kept and not replayed.
        **kwargs: Its keyword arguments.

    Raises:
        TypeError: If `function` cannot be called, or for a policy of another kind.
        ValueError: For an operator's name that is not known.

    Example:
        >>> block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> ac_compile.checkpoint(block, torch.randn(4, 8), policy_fn=[]).sum().backward()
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
    """Calls `function(*args, **kwargs)`, and returns in order the operators that a policy would see.

    Args:
        function: What to call.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Raises:
        TypeError: If `function` cannot be called.

    Example:
        >>> [str(op) for op in ac_compile.list_operators(torch.sin, torch.ones(2))]
        ['aten.sin.default']
    """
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
