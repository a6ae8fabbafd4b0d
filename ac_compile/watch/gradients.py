"""Which parameters' gradients are freed as soon as autograd has them.

One that is added to an existing `.grad` is, and so is one that DDP copies into its bucket. A hook may apply a
gradient and drop it, or only look. That cannot be told beforehand, so it is taken to drop it until a backward
has shown otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from ._torch import parallel, watching


class Gradients:
    """Learns over a run's steps."""

    def __init__(self) -> None:
        self._left_by_hooks: set[int] = set()
        self._are_returned = False

    def freed(self, models: Sequence[nn.Module], trained: Sequence[Tensor]) -> frozenset[int]:
        """The ids of those parameters, for a step that is about to begin."""
        if self._are_returned:
            return frozenset()
        bucketed = [model for model in models if parallel.keeps_gradients_in_buckets(model)]
        found = [parameter for model in bucketed for parameter in model.parameters()]
        found += [
            parameter for parameter in trained if parameter.grad is not None or self._is_hooked(parameter)
        ]
        return frozenset(map(id, found))

    def hooked(self, trained: Sequence[Tensor]) -> list[Tensor]:
        """Those that only a hook is expected to free."""
        return [parameter for parameter in trained if parameter.grad is None and self._is_hooked(parameter)]

    def before_backward(self) -> None:
        """Call it from one of its nodes."""
        self._are_returned = not watching.backward_fills_every_grad()

    def after_backward(self, expected: frozenset[int], hooked: Sequence[Tensor]) -> frozenset[int]:
        """Those that really were freed."""
        left = {id(parameter) for parameter in hooked if parameter.grad is not None}
        self._left_by_hooks |= left
        return frozenset() if self._are_returned else expected - left

    def _is_hooked(self, parameter: Tensor) -> bool:
        return watching.has_hook_after_accumulation(parameter) and id(parameter) not in self._left_by_hooks
