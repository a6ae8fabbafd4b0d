"""Running one training step of any function, and leaving no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..graph import with_own_cache
from ..joint import leaves, ops


def module_of(function: Callable[..., Any]) -> torch.nn.Module:
    """The module whose state a step changes. An empty one for a plain function."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def fresh_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches by code object, so a new one is compiled anew and uses up nobody's limit."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return with_own_cache(call, "call")


@contextmanager
def isolated(function: Callable[..., Any], args: Sequence[Any], seed: int = 0) -> Iterator[Any]:
    """Yields copies of `args`, seeded and with no gradients. Afterwards everything is as it was."""
    module = module_of(function)
    buffers = {name: (buffer, buffer.clone()) for name, buffer in module.named_buffers()}
    gradients = {parameter: parameter.grad for parameter in module.parameters()}
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return copies.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

    module.zero_grad(set_to_none=True)
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            yield ops.map_tensors(copy, args)
    finally:
        for name, (buffer, value) in buffers.items():
            owner, _, attribute = name.rpartition(".")
            buffer.detach().copy_(value)
            setattr(module.get_submodule(owner), attribute, buffer)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def run_backward(outputs: Any) -> bool:
    """Differentiates every output that can be, and says whether there was one.

    Each element gets a weight of its own, as a plain sum hides errors (a softmax sums to one).
    """
    roots = [out for out in leaves(outputs) if isinstance(out, torch.Tensor) and out.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [
        (0.5 + torch.rand(root.shape, generator=generator)).to(root.device, root.dtype) for root in roots
    ]
    if roots:
        torch.autograd.backward(roots, weights)
    return bool(roots)
