"""A weight that ZeRO-3 frees between the passes. Holding its memory for a repeat would undo the sharding."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._torch import zero
from ._torch.tensors import View
from .invocation import Operand


class ShardedWeight(Operand):
    __slots__ = ("_parameter", "_view")

    def __init__(self, parameter: Any, tensor: Tensor) -> None:
        """`tensor` is the parameter as it is gathered now, or a view of it."""
        view = View.of(tensor)
        self._parameter, self._view = (
            parameter,
            view._replace(offset=view.offset - parameter.storage_offset()),
        )

    def read(self) -> Tensor:
        whole = zero.whole(self._parameter)
        return self._view._replace(offset=whole.storage_offset() + self._view.offset).on(
            whole.untyped_storage()
        )
