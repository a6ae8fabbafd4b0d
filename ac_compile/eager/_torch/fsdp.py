"""`fully_shard` frees a parameter's storage and later refills it, which is not a mutation."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping

from .dispatch import frame_running

_PARAM_GROUP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def gathering_group() -> Any | None:
    """The parameter group whose all-gather is being copied out right now, if any.

    The copy uses ordinary operators, so only the call stack tells it from a user's write.
    """
    groups = getattr(sys.modules.get(_PARAM_GROUP_MODULE), "FSDPParamGroup", None)
    frame = groups and frame_running(_code_of(groups.wait_for_unshard))
    return frame.f_locals["self"] if frame else None


def gathered_storages() -> set[int]:
    """The ids of those that FSDP is going to free."""
    if _PARAM_GROUP_MODULE not in sys.modules:
        return set()
    states = (reference() for reference in list(_module_state_mapping.values()))
    groups = (group for state in states for group in param_groups(state) if group.is_unsharded)
    outputs = (
        output for group in groups for param in group.fsdp_params for output in param.all_gather_outputs
    )
    return {id(output.untyped_storage()) for output in outputs}


def param_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


def is_flat_parameter(tensor: Tensor) -> bool:
    """Or a view of one. The first FSDP frees these."""
    return hasattr(tensor if tensor._base is None else tensor._base, "_is_flat_param")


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
