"""Pads products by rule. Inductor would time them on the GPU, inside the user's first step."""

from __future__ import annotations

from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from torch._inductor import config
from torch._inductor.fx_passes import pad_mm

ALIGNMENT = 16
"""Bytes. cuBLAS has its fastest kernels only for matrices whose rows begin at multiples of this."""
LEAST_SIDE = 256
"""A thinner product is bound by its memory traffic, which padding would add to."""


def padding_by_rule() -> AbstractContextManager[object]:
    """To decide on padding, Inductor multiplies real matrices of the full size, which tiles would avoid."""
    return patch.object(pad_mm, "_should_pad", _is_worth_padding)


def is_padded_on_gpu(weight: torch.Tensor) -> bool:
    is_uneven = any(side * weight.itemsize % ALIGNMENT for side in weight.shape)
    return weight.dim() == 2 and is_uneven and min(weight.shape) >= LEAST_SIDE


def _is_worth_padding(_: object, left: torch.Tensor, right: torch.Tensor, *__: object, **___: object) -> bool:
    """Dynamic sizes are never padded, and comparing one would add a guard."""
    sides = [size for size in (*left.shape[-2:], right.shape[-1]) if isinstance(size, int)]
    rows = (*left.stride()[-2:], *right.stride()[-2:], right.shape[-1])
    is_uneven = any(isinstance(row, int) and row > 1 and row * left.itemsize % ALIGNMENT for row in rows)
    return config.force_shape_pad or (is_uneven and min(sides, default=0) >= LEAST_SIDE)
