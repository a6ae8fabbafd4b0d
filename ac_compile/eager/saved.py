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


class AsAutogradWould:
    """Autograd does not check the version of what a hook has packed."""

    __slots__ = ("_tensor", "_version")  # A deep model makes thousands in each step.

    def __init__(self, tensor: Tensor) -> None:
        # An output would own the node that owns it.
        self._tensor = tensor if tensor.grad_fn is None else detached(tensor)
        self._version = version(tensor)

    def __call__(self) -> Tensor:
        tensor = self._tensor
        if version(tensor) != self._version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}. Modify a clone, or wait "
                "until after the backward."
            )
        return tensor


@runs_uncompiled
def unpack(saved: Saved) -> Tensor:
    return saved()
