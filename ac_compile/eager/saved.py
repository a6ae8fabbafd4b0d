"""What autograd holds in place of a saved tensor: a function that gives the tensor back."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ._torch.dispatch import runs_uncompiled
from ._torch.tensors import is_plain, is_wrapper, unwrap

Saved = Callable[[], Tensor]


def pack(tensor: Tensor, save_part: Callable[[Tensor], Saved]) -> Saved:
    """Save a tensor with `save_part`, or each tensor inside it if it is a wrapper subclass."""
    if is_plain(tensor) or not is_wrapper(tensor):
        return save_part(tensor)
    inner, rewrap = unwrap(tensor)
    parts = [pack(part, save_part) for part in inner]
    return lambda: rewrap([part() for part in parts])


@runs_uncompiled
def unpack(saved: Saved) -> Tensor:
    return saved()
