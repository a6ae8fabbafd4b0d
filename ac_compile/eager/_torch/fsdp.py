"""`fully_shard` frees a parameter's storage and later refills it, which is not a mutation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from .dispatch import frame_running

_PARAM_GROUP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def gathering_group() -> Any | None:
    """The parameter group whose all-gather is being copied out right now, if any.

    The copy uses ordinary operators, so only the call stack tells it from a user's write.
    """
    groups = getattr(sys.modules.get(_PARAM_GROUP_MODULE), "FSDPParamGroup", None)
    frame = groups and frame_running(_code_of(groups.wait_for_unshard))
    return frame.f_locals["self"] if frame else None


@functools.cache
def _code_of(function: Callable[..., Any]) -> CodeType:
    return inspect.unwrap(function).__code__


@contextlib.contextmanager
def gathered(group: Any) -> Iterator[None]:
    """Gather a sharded group's parameters. Left gathered, they would miss the optimizer's step."""
    group.unshard()
    group.wait_for_unshard()
    try:
        yield
    finally:
        group._to_sharded()
