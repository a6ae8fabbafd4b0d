"""What the rewrites need from torch's private API: schemas, fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._sympy.functions import FloorDiv

__all__ = ["FloorDiv"]


@functools.cache
def op_name(target: Any) -> str:
    """Such as "mm" for any overload of ATen's, or "prims.fma"; "" for any other target."""
    if isinstance(target, OpOverload) and target.namespace in ("aten", "prims"):
        return target._schema.name.removeprefix("aten::").replace("::", ".")
    return ""


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


def expression(size: int | torch.SymInt) -> int | sympy.Expr:
    if isinstance(size, int):
        return size
    found = size.node.expr
    return int(found) if found.is_Integer else found


def traced_value(size: int | torch.SymInt) -> int:
    """The size in the call that is being compiled. Reading it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def is_data_dependent(size: int | torch.SymInt) -> bool:
    return not isinstance(size, int) and not size.node.has_hint()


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
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        try:
            torch.empty_strided(sizes, strides, device="meta").view(wanted)
        except (RuntimeError, ValueError):
            return False
    return True


def dropout_is_bernoulli(device: torch.device) -> bool:
    """Whether `native_dropout` draws its mask as `bernoulli` does. Accelerators have a fused kernel."""
    return device.type == "cpu"


def copy_calling_convention(source: torch.fx.Graph, target: torch.fx.Graph) -> None:
    target._codegen = copy.copy(source._codegen)


def module_like(original: torch.fx.GraphModule, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A module whose Python code is written only if something runs it."""
    module = _LazyGraphModule(original, graph)
    module.meta.update(original.meta)
    return module


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased
