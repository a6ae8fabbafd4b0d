"""What autograd holds in place of a saved tensor: a function that gives the tensor back."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ._torch.dispatch import runs_uncompiled
from ._torch.tensors import detached, is_plain, is_wrapper, unwrap, version

Saved = Callable[[], Tensor]


def pack(tensor: Tensor, save_part: Callable[[Tensor], Saved]) -> Saved:
    """Save a tensor with `save_part`, or each tensor inside it if it is a wrapper subclass."""
    if is_plain(tensor) or not is_wrapper(tensor):
        return save_part(tensor)
    inner, rewrap = unwrap(tensor)
    parts = [pack(part, save_part) for part in inner]
    return lambda: rewrap([part() for part in parts])


def as_autograd_would(tensor: Tensor) -> Saved:
    """Autograd does not check the version of what a hook has packed."""
    held = detached(tensor) if tensor.requires_grad else tensor  # An output would own the node that owns it.
    saved_version = version(tensor)

    def checked() -> Tensor:
        if version(held) != saved_version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {held.dtype} tensor of shape {list(held.shape)}. Modify a clone, or wait "
                "until after the backward."
            )
        return held

    return checked


@runs_uncompiled
def unpack(saved: Saved) -> Tensor:
    return saved()
