"""Fake tensors: running operators on them, and stepping outside their mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from .ops import leaves
from .symbols import traced_value


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


@contextlib.contextmanager
def faking(values: list[Any]) -> Iterator[None]:
    """Run operators on these fake values as tracing did, but leave no guard behind."""
    mode = detect_fake_mode(values)
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.no_grad())
        stack.enter_context(mode)
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
        if any(isinstance(value, torch.SymInt) for value in values):
            stack.enter_context(enable_python_dispatcher())
        yield


def can_view(tensor: torch.Tensor, shape: list[int | torch.SymInt]) -> bool:
    """Whether the strides let `tensor` take this shape with no copy."""
    sizes, strides, wanted = ([*map(traced_value, each)] for each in (tensor.shape, tensor.stride(), shape))
    with unset_fake_temporarily():
        try:
            torch.empty_strided(sizes, strides, device="meta").view(wanted)
        except (RuntimeError, ValueError):
            return False
    return True


def generator_state(device: torch.device) -> torch.Tensor:
    with unset_fake_temporarily():
        return (
            torch.get_rng_state()
            if device.type == "cpu"
            else torch.get_device_module(device).get_rng_state(device)
        )


def fake_like(real: torch.Tensor, sibling: Any) -> torch.Tensor:
    """A new fake tensor, in the mode that the value `sibling` belongs to."""
    with detect_fake_mode(leaves(sibling)):
        return torch.empty(real.shape, dtype=real.dtype, device=real.device)
