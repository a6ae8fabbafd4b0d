"""Dynamo's side of `compile`: entering a module, and the settings that hold while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._guards import TracingContext

OutOfRecompiles = FailOnRecompileLimitHit


def redirect_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """Sends `module(...)` to `call`, as `Module.compile` does. Copies and pickles do not inherit it."""
    module._compiled_call_impl = torch.compiler.disable(call)


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def strict_limits(frames_per_code: int) -> AbstractContextManager[Any]:
    """Out of recompiles, Dynamo would run a frame eagerly and only log it. This makes it raise."""
    return config.patch(
        recompile_limit=config.recompile_limit * frames_per_code,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
    )


@contextmanager
def ignoring_log_calls(function: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(
            config.patch(ignore_logging_functions={*config.ignore_logging_functions, function})
        )
        # An older Dynamo would write the function to JSON, and log the failure for each frame.
        if torch.__version__ < "2.13":
            stack.enter_context(
                patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None)
            )
        yield


def side_effects_in_regions() -> AbstractContextManager[Any]:
    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


@contextmanager
def without_forward_hooks(model: nn.Module, is_unwanted: Callable[[object], bool]) -> Iterator[None]:
    tables = [module._forward_hooks for module in model.modules()]
    changed = [(table, dict(table)) for table in tables if any(map(is_unwanted, table.values()))]
    for table, before in changed:
        table.clear()
        table.update({key: hook for key, hook in before.items() if not is_unwanted(hook)})
    try:
        yield
    finally:
        for table, before in changed:
            table.clear()
            table.update(before)


def is_tracing() -> bool:
    """DDP's graph splitting calls each compiled part once on fake tensors."""
    return TracingContext.try_get() is not None
