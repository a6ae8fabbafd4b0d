"""How long an op takes on a device, from its FLOPs and its bytes."""

from __future__ import annotations

import torch

from .._torch.symbols import Sizes
from ..compilers.calls import Call, Layout
from ..compilers.devices import Profile

# The work per element, in additions.
WEIGHTS = {
    name: weight
    for weight, names in (
        (4, "div sqrt rsqrt reciprocal where cat index gather embedding"),
        (8, "var_mean var native_layer_norm native_group_norm avg_pool2d _unsafe_index upsample_nearest2d"),
        (15, "exp exp2 log log2 log1p expm1 sigmoid silu"),
        (15, "native_layer_norm_backward native_group_norm_backward"),
        (15, "_native_batch_norm_legit_functional _native_batch_norm_legit native_batch_norm_backward"),
        (25, "_softmax _log_softmax _safe_softmax _log_softmax_backward_data prepare_softmax_online"),
        (30, "sin cos erf gelu silu_backward softplus elu _low_memory_max_pool_with_offsets"),
        (60, "tanh gelu_backward mish max_pool2d_with_indices"),
        (300, "sort topk"),
        (100, "inductor_random inductor_randint"),  # For folding; `compute_seconds` has their price.
    )
    for name in names.split()
}
# The share of a matrix product's speed that other dense kernels reach.
EFFICIENCY = {"attention": 0.6, "convolution": 0.8}


def weight_of(name: str) -> float:
    return WEIGHTS.get(name, 1)


def compute_seconds(call: Call, profile: Profile, draws: bool) -> float:
    """The time spent on arithmetic, without that of moving the tensors."""
    made = max((result.numel for result in call.results), default=0)
    seconds = made * profile.draw if draws else 0.0
    if flops := call.flops():
        speed = profile.half_flops if call.inputs[0].dtype.itemsize <= 2 else profile.flops
        share = next((share for word, share in EFFICIENCY.items() if word in call.name), 1.0)
        return seconds + flops / (speed * share)
    if call.name in ("inductor_random", "inductor_randint"):
        return made * profile.fused_draw
    return seconds + loop_length(call) * weight_of(call.name) * profile.element


def loop_length(call: Call) -> int:
    """The elements that an op visits: those of its result, or for a reduction, of its input."""
    visited = call.results if _is_table(call) else (*call.results, *call.inputs)
    return max([1, *(layout.numel for layout in visited)])


def bytes_read(call: Call, tensor: torch.Tensor, sizes: Sizes) -> int:
    size = Layout.of(tensor, sizes).nbytes
    return min(size, sum(result.nbytes for result in call.results)) if _is_table(call) else size


def _is_table(call: Call) -> bool:
    """A lookup touches only as much of its input as it returns."""
    return (
        call.name in ("embedding", "gather", "index", "index_select", "nll_loss_forward")
        or "_like" in call.name
    )
