"""Inductor times some choices on the GPU, inside the user's first step and outside any plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.fx_passes import pad_mm

ALIGNMENT = 16
"""Bytes. cuBLAS has its fastest kernels only for matrices whose rows begin at multiples of this."""
LEAST_SIDE = 256
"""A thinner product is bound by its memory traffic, which padding would add to."""
ONE_CONFIG_FOR_A_KERNEL = {
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "test_configs.force_filter_reduction_configs": True,
}
"""Timing several takes a buffer as large as the L2 cache and clones of what the kernel writes, mid-step."""
_ASKS_FOR_TUNING = "max_autotune", "max_autotune_pointwise", "coordinate_descent_tuning"


def without_tuning(settings: dict[str, Any]) -> dict[str, Any]:
    """Inductor's `settings`, with no kernel left to be tuned unless the user has asked for that."""
    is_wanted = any(settings.get(name, getattr(config, name)) for name in _ASKS_FOR_TUNING)
    return settings if is_wanted else ONE_CONFIG_FOR_A_KERNEL | settings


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


@contextmanager
def tuning_within_the_peak() -> Iterator[None]:
    """Tuning a kernel clones what it changes. Only a backward's clones go to the host to spare the peak."""
    usual = TritonKernel.inductor_meta_common

    def settings(*_: object) -> dict[str, Any]:
        return usual() | {"optimize_mem": True}

    with patch.object(TritonKernel, "inductor_meta_common", staticmethod(settings)):
        yield
