"""`checkpoint_module`.

It sets `forward` on the instance. A pair of hooks would not do: no hook runs after a
KeyboardInterrupt, and Dynamo cannot tag what lies between two hooks.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .functions import call_checkpointed
from .policy import Policy, PolicyLike, as_policy

_Module = TypeVar("_Module", bound=nn.Module)


def checkpoint_module(module: _Module, policy: PolicyLike | None = None) -> _Module:
    """Checkpoints every call of `module`, in place, and returns it. Its class and `state_dict` stay the same.

    `module.forward.enabled = False` switches this off, and `module.forward.remove()` takes it away.

    Args:
        module: An `nn.Module` with a `forward`.
        policy: As for `recompute`.

    Raises:
        TypeError: For anything else, such as a bare `nn.ModuleList`.

    Example:
        >>> block = ac_compile.checkpoint_module(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()))
        >>> block(torch.randn(4, 8)).sum().backward()
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"checkpoint_module needs an nn.Module but got a {type(module).__name__}. "
            "For a function, use ac_compile.checkpoint(function, *args)."
        )
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(
            f"{type(module).__name__} has no forward, so checkpointing it would save nothing. "
            "Call checkpoint_module on each module inside it."
        )
    replaced = vars(module).get("forward")
    if isinstance(replaced, CheckpointedForward):
        replaced = replaced.replaced
    module.forward = CheckpointedForward(module, as_policy(policy), replaced)
    return module


class CheckpointedForward:
    """A module's `forward`, checkpointed while `enabled`."""

    def __init__(
        self,
        module: nn.Module,
        policy: Policy | None,
        replaced: Callable[..., Any] | None,
        enabled: bool = True,
    ) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's weights allocated.
        self.policy = policy
        self.replaced = replaced
        self.enabled = enabled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self._plain_forward()(*args, **kwargs)
        return call_checkpointed(self._plain_forward(), args, kwargs, self.policy)

    def remove(self) -> None:
        """Give the module back the `forward` that it had."""
        self.enabled = False  # All that can be done if another library has since wrapped this one.
        module = self._live_module()
        if vars(module).get("forward") is not self:
            return
        del module.forward
        if self.replaced is not None:
            module.forward = self.replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which trainers decide what to pass."""
        return self._plain_forward()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._live_module(), self.policy, self.replaced, self.enabled)

    def _plain_forward(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        module = self._live_module()
        return functools.partial(type(module).forward, module)

    def _live_module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise RuntimeError(
                "The module that this checkpointed forward belongs to has been deleted. Keep a reference "
                "to it, and copy it with copy.deepcopy rather than copy.copy."
            )
        return module
