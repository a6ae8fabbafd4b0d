"""Which ops Inductor generates code for, and which of those it can fold into their readers."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate
from typing import Any

from torch import fx

from ..cost.calls import Call
from ..cost.times import loop_length
from ..joint import ops
from ..rounding import rounded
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
# A mix-order reduction aims at eight partial sums for each of an H100's processors, of 16 to 128 rows.
LEAST_MIXED_ROWS, PARTIAL_SUMS = 4096, 8 * 132


def is_elementwise(target: Any) -> bool:
    return ops.is_builtin(target) and (ops.is_pointwise(target) or ops.name_of(target) in ELEMENTWISE)


def is_fusible(target: Any) -> bool:
    return ops.is_builtin(target) and ops.name_of(target) not in LIBRARY_CALLS and has_lowering(target)


def workspaces_on_gpu(calls: dict[fx.Node, Call]) -> dict[fx.Node, int]:
    """Between two library calls, ops of one length may share a kernel, which has all their workspaces."""
    stages = accumulate(not is_fusible(node.target) for node in calls)
    kernels = {node: (stage, loop_length(calls[node])) for node, stage in zip(calls, stages, strict=True)}
    totals: Counter[tuple[int, int]] = Counter()
    for node, kernel in kernels.items():
        totals[kernel] += _partial_sums(calls[node])
    return {node: totals[kernel] for node, kernel in kernels.items() if is_fusible(node.target)}


def _partial_sums(call: Call) -> int:
    """A sum over rows, as for a norm's weight, joins a sum along them by keeping partial sums in float32."""
    if call.name != "sum" or not call.inputs or (columns := call.results[0].numel) < 2:
        return 0
    rows = call.inputs[0].numel // columns
    if call.results[0].shape[-1] != columns or call.inputs[0].shape[-1] != columns or rows < LEAST_MIXED_ROWS:
        return 0
    each = min(max(rounded(max(rows // PARTIAL_SUMS, 1), 1, up=False), 16), 128)
    return -(-rows // each) * columns * 4
