"""Whether an optimizer has stepped, and so has allocated its state."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..eager import dispatch, tensors


class StepListener:
    """A fused optimizer changes no version, so there is a hook too, until it has heard of the first step.

    Versions show the optimizers that are not torch's, or that step on a copy of the parameters.
    """

    def __init__(self) -> None:
        self._has_stepped = False
        self._versions: dict[int, int] = {}
        """By the id of each trained parameter."""
        hook = register_optimizer_step_post_hook(partial(_hear, weakref.ref(self)))
        self._stop_listening = weakref.finalize(self, hook.remove)

    def has_stepped(self, trained: list[Tensor]) -> bool:
        versions = {id(parameter): tensors.version(parameter) for parameter in trained}
        if any(self._versions.get(key, now) != now for key, now in versions.items()):
            self._has_stepped = True
        self._versions = versions
        if self._has_stepped:
            self._stop_listening()  # Not in the hook, as torch is then going through them.
        return self._has_stepped


@dispatch.runs_uncompiled
def _hear(reference: Callable[[], StepListener | None], optimizer: Optimizer, *_: object) -> None:
    if (listener := reference()) and not listener._has_stepped:
        stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
        listener._has_stepped = any(id(parameter) in listener._versions for parameter in stepped)
