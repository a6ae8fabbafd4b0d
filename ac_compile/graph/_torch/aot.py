"""Calling AOTAutograd, and reaching into its cache."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config
from torch._guards import CompileContext
from torch._higher_order_ops.utils import redirect_to_mode
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from ...inductor import calling

current_compile = CompileContext.try_get
"""Tells one compilation of a frame from another."""


def run_as_it_is(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A compiler that does nothing, but frees each input after its last use."""
    calling.withdraw_donations()  # Nothing here overwrites a saved tensor.
    return boxed_nop(graph, inputs)


def compile_eagerly(
    module: fx.GraphModule, inputs: Sequence[Any], partition: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """The "aot_eager" backend, with another partition. `options` are aot_autograd's."""
    options = {"fw_compiler": run_as_it_is, "keep_inference_input_mutations": True} | options
    with cond_in_regions():
        return aot_autograd(partition_fn=partition, **options)(module, inputs)


def both_passes_now() -> AbstractContextManager[None]:
    """The backward would be compiled when it first runs, too late to learn its peak or to plan again."""
    return config.patch(force_non_lazy_backward_lowering=True)


def uncached() -> AbstractContextManager[None]:
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


@contextmanager
def cond_in_regions() -> Iterator[None]:
    """torch has no rule for tracing `cond` inside a checkpoint region. Lends it the usual one."""
    cond = torch.ops.higher_order.cond
    missing = [
        m for m in (_CachingTorchDispatchMode, _CachedTorchDispatchMode) if m not in cond.python_key_table
    ]
    for mode in missing:
        redirect_to_mode(cond, mode)
    try:
        yield
    finally:
        for mode in missing:
            del cond.python_key_table[mode]
        cond._dispatch_cache.clear()


def attach_to_cache_entry(value: object) -> None:
    """Pickles `value` into AOTAutograd's cache entry for the graph being compiled.

    The entry keeps the graph's metadata, which a partitioner is not handed, but its caller holds.
    If no caller does, the entry goes without, and whoever loads it has to notice.
    """
    for frame, _ in traceback.walk_stack(None):
        if "fw_metadata" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            frame.f_locals["fw_metadata"].ac_compile = value
            return
