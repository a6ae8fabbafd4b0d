"""Which ops Inductor generates code for, and which of those it can fold into their readers."""

from __future__ import annotations

from typing import Any

from ..joint import ops
from ._torch.calling import has_lowering

# Inductor has lowerings for these, but they call a library or a template.
LIBRARY_CALLS = frozenset({
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_grouped_mm", "convolution",
    "convolution_backward", "_convolution", "sort", "topk", "cumsum", "cumprod", "inductor_seeds",
    "rand", "randn", "randint", "bernoulli", "native_dropout",
})  # fmt: skip
# Not tagged pointwise, but each element of the result is computed from an index alone.
ELEMENTWISE = frozenset({
    "convert_element_type", "_to_copy", "clone", "copy", "full", "full_like", "zeros_like", "ones_like",
    "scalar_tensor", "iota", "arange", "embedding", "gather", "index", "_unsafe_index", "index_select",
    "_unsafe_masked_index", "constant_pad_nd", "slice_scatter", "select_scatter", "rev", "repeat", "fma",
    "inductor_random", "inductor_randint", "inductor_lookup_seed", "_low_memory_max_pool_offsets_to_indices",
})  # fmt: skip


def is_elementwise(target: Any) -> bool:
    return ops.is_builtin(target) and (ops.is_pointwise(target) or ops.name_of(target) in ELEMENTWISE)


def is_fusible(target: Any) -> bool:
    return ops.is_builtin(target) and ops.name_of(target) not in LIBRARY_CALLS and has_lowering(target)
