"""The memory that a kernel takes and gives back while it runs.

No formula holds across libraries, processors and thread counts (oneDNN's convolutions alone can
triple an op's memory), so each distinct call is run once on dummy tensors and watched. A large
call is run at a smaller size and scaled up.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch

from ..joint import ops
from ..rounding import rounded
from ._torch import allocations, in_clean_thread, owns_its_memory
from .calls import Call, Layout
from .devices import uses_async_allocator, uses_tf32
from .dummies import has_dummies, with_dummies

# The largest call that is run as it is: its bytes, and its FLOPs.
LIMITS = {"cpu": (96 * 2**20, 4e9), "cuda": (2**30, 2e12)}
MOST_PROBES = 8192
SCALARS = 1024  # Scratch below this holds a few numbers, whatever the size of the tensors.
# Dummy arguments would stop the process: these assert on values, or follow an opaque workspace.
_NEED_REAL_VALUES = ("assert", "rnn", "lstm", "_print", "sym_", "ctc_loss", "_local_scalar_dense")
# A packed tensor's shape hides its sizes, so the last two would read past one that was halved.
UNSAFE_TO_RUN = (*_NEED_REAL_VALUES, "_4bit", "_blockwise")
WHOLE_RNNS = ("mkldnn_rnn_layer", "_cudnn_rnn")
"""Their forwards make the workspace that their backwards follow."""


@dataclass(frozen=True)
class Probe:
    scratch: int = 0
    results: Any = None
    """What the kernel returned, as Layouts. None unless it ran at its full size."""
    backward: int | None = None
    """The most that its backward allocates, if an argument requires a gradient."""
    saves_results: bool = True
    gradient_is_new: bool = False
    """Whether its largest gradient is no view, so that autograd can add another to it in place."""


_rough: dict[object, tuple[Call, Probe]] = {}


def _can_run(call: Call, device: torch.device) -> bool:
    on_device = any(layout.device == device for layout in (*call.inputs, *call.results))
    if not on_device or not call.results or device.type not in LIMITS or not ops.known_name(call.target):
        return False
    return call.name in WHOLE_RNNS or not any(word in call.name for word in UNSAFE_TO_RUN)


def _can_watch(device: torch.device) -> bool:
    """cudaMallocAsync tells the profiler of no allocation."""
    return device.type != "cuda" or not uses_async_allocator()


def probe(call: Call, device: torch.device) -> Probe:
    if ops.known_name(call.target) == "bitsandbytes.gemm_4bit" and call.results[0].device == device:
        return Probe(_unpacked_weight(call))
    if not _can_run(call, device) or (device.type != "cpu" and ops.is_pointwise(call.target)):
        return Probe()
    if not _can_watch(device):  # Only a plain product is sure to need nothing but cuBLAS's lasting workspace.
        return Probe(0 if call.name.endswith("mm") else sum(result.nbytes for result in call.results))
    if "attention" in call.name and "backward" in call.name:
        # With dropout it would follow the forward's seed, which a dummy tensor does not hold.
        call = call.map(lambda value: 0.0 if isinstance(value, float) and 0 < value < 1 else value)
    # 1 and 1.0 are equal, but give other dtypes.
    return _probe(call, device, (kernel_settings(), tuple(map(type, call.args))))


def _unpacked_weight(call: Call) -> int:
    """Scales that are themselves quantized are unpacked too, and then shifted out of place."""
    count = math.prod(call.argument("shapeB"))
    scales = 2 * 4 * count // call.argument("blocksize") if call.argument("absmax_8bit") else 0
    return count * call.inputs[0].dtype.itemsize + scales


def probe_roughly(call: Call, device: torch.device) -> Probe | None:
    """For eager code, whose sizes may be new in every step: scaled from a call of about the same size."""
    given = (*call.args, *dict(call.kwargs).values())
    has_state = any(isinstance(x, (torch.Generator, torch.UntypedStorage)) for x in given)
    if has_state or not (_can_run(call, device) and _can_watch(device)):
        return None
    forms = tuple(
        (*(rounded(size, 2) for size in x.shape), x.dtype, x.requires_grad, x.strides[-1:] == (1,))
        for x in (*call.inputs, *call.results)
    )
    key = call.target, forms, tuple(x for x in given if isinstance(x, bool)), device, kernel_settings()
    if key not in _rough:
        if len(_rough) >= MOST_PROBES:
            del _rough[next(iter(_rough))]
        _rough[key] = call, in_clean_thread(lambda: _measure_scaled(call, device))
    measured, found = _rough[key]
    return _scaled(found, call, measured)


def results_on_meta(call: Call) -> Any:
    return in_clean_thread(lambda: _as_layouts(call.map(_on_meta).run(), call.results[0].device))


def kernel_settings() -> tuple[object, ...]:
    """The settings that change which kernels run, and how much room they take."""
    cudnn = torch.backends.cudnn
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (uses_tf32("matmul"), uses_tf32("convolution")),
    )


@lru_cache(maxsize=MOST_PROBES)
def _probe(call: Call, device: torch.device, _settings: object) -> Probe:
    return in_clean_thread(lambda: _measure_scaled(call, device))


def _measure_scaled(call: Call, device: torch.device) -> Probe:
    most_bytes, most_flops = LIMITS[device.type]
    small: Call | None = call
    if sum(layout.span * layout.dtype.itemsize for layout in call.inputs) > most_bytes:
        small = call.map(_with_narrow_gaps)
    while small and (_footprint(small) > most_bytes or small.flops() > most_flops):
        small = _halved(small)
    while small and has_dummies(small):
        try:
            found = _measure(small, device)
            return found if small is call else _scaled(found, call, small)
        except torch.OutOfMemoryError:  # That says nothing of the kernel, so it must not become an answer.
            if not (small := _halved(small)):
                raise
        except (RuntimeError, ValueError, IndexError, TypeError):  # It needs particular values.
            break
    return Probe(_footprint(call))


def _scaled(found: Probe, call: Call, measured: Call) -> Probe:
    pairs = zip((*call.inputs, *call.results), (*measured.inputs, *measured.results), strict=False)
    # A meta kernel leaves a library's workspace empty.
    scale = max((whole.numel / part.numel for whole, part in pairs if part.numel), default=1.0)
    scratch = found.scratch if found.scratch < SCALARS else int(found.scratch * scale)
    return replace(
        found, scratch=scratch, results=None, backward=found.backward and int(found.backward * scale)
    )


def _footprint(call: Call) -> int:
    return sum(layout.nbytes for layout in (*call.inputs, *call.results))


def _measure(call: Call, device: torch.device) -> Probe:
    gpus = [device] if device.type == "cuda" else []
    results = []
    # A write would change the tensor that the gradient is asked for.
    has_backward = any(x.requires_grad for x in call.inputs) and not ops.is_mutating(call.target)
    with torch.random.fork_rng(gpus), torch.set_grad_enabled(has_backward), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ready = with_dummies(call)
        first = _first_scratch(ready, device) if gpus else 0
        scratch = max(first, _scratch(lambda: results.append(ready.run()), device))
        nodes = (x.grad_fn for x in ops.leaves(results[0]) if isinstance(x, torch.Tensor))
        saves_results = not has_backward or any(
            "_saved_result" in name for node in nodes for name in dir(node)
        )
        backward, is_new = _measure_backward(ready, results[0], device) if has_backward else (None, False)
    layouts = _as_layouts(results[0])
    is_as_traced = [r.shape for r in call.results] == [r.shape for r in ops.leaves(layouts) if r is not None]
    return Probe(scratch, layouts if is_as_traced else None, backward, saves_results, is_new)


def _scratch(run: Callable[[], object], device: torch.device) -> int:
    """`run` has to keep its results. Workspaces that stay are not counted either."""
    changes = allocations(run)[device.type]
    return max(accumulate(changes, initial=0)) - sum(changes)


def _first_scratch(ready: Call, device: torch.device) -> int:
    """cuDNN chooses its plan anew in each thread, so the backward's first call will be like this one.

    Under `benchmark` it tries every plan that has room, and so needs no more than the one that it keeps.
    """
    kept = []
    scratch = _scratch(lambda: kept.append(ready.run()), device)
    return 0 if torch.backends.cudnn.benchmark else scratch


def _measure_backward(ran: Call, result: Any, device: torch.device) -> tuple[int, bool]:
    inputs, outputs = (
        [x for x in ops.leaves(each) if isinstance(x, torch.Tensor) and x.requires_grad]
        for each in ((ran.args, ran.kwargs), result)
    )
    outputs = [x for x in outputs if x.numel()]  # cuDNN refuses a gradient for a GRU's empty cell.
    if not outputs:
        return 0, False
    incoming, found = list(map(torch.ones_like, outputs)), []
    # The device's own autograd thread may be the caller, in a backward hook, and waiting for this answer.
    with torch.autograd.set_multithreading_enabled(False):
        changes = allocations(
            lambda: found.extend(torch.autograd.grad(outputs, inputs, incoming, allow_unused=True))
        )
    most = max(x.numel() for x in inputs)
    largest = [gradient for x, gradient in zip(inputs, found, strict=True) if x.numel() == most]
    is_new = all(x is not None and owns_its_memory(x) and not any(x is y for y in incoming) for x in largest)
    return max(accumulate(changes[device.type], initial=0)), is_new


def _as_layouts(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_as_layouts(item, device) for item in value)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    storage = 0 if device else value.untyped_storage().nbytes()
    return Layout(tuple(value.shape), value.stride(), value.dtype, device or value.device, storage)


def _halved(call: Call) -> Call | None:
    """The same call with one size halved wherever it appears, if that still makes sense."""
    if call.name in WHOLE_RNNS:
        return _with_half_the_steps(call)
    layouts = sorted((*call.inputs, *call.results), key=lambda layout: -layout.nbytes)
    sizes = sorted(set(layouts[0].shape), reverse=True)
    # Convolutions choose their algorithm by everything but the batch.
    batch = list(layouts[0].shape[:1]) if "convolution" in call.name else []
    for size in (size for size in batch + sizes if size >= 4):
        smaller = call.map(lambda value, size=size: _with_half(value, size))  # type: ignore[misc]
        try:
            results = ops.leaves(smaller.map(_on_meta).run())
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        shapes = [tuple(result.shape) for result in results if isinstance(result, torch.Tensor)]
        resized = tuple(_resized(old, shape) for old, shape in zip(call.results, shapes, strict=False))
        smaller = replace(smaller, results=resized)
        if _footprint(smaller) < _footprint(call) and has_dummies(smaller):
            return smaller
    return None


def _with_half_the_steps(call: Call) -> Call | None:
    """An RNN's other sizes are tied to its packed weights, and no meta kernel knows its workspace's."""
    source, batch_sizes = call.args[0], call.argument("batch_sizes")
    is_batch_first = call.name == "_cudnn_rnn" and call.argument("batch_first") and not batch_sizes
    dim = 1 if is_batch_first else 0  # oneDNN's input has been transposed already.
    steps = (len(batch_sizes) or source.shape[dim]) // 2
    if steps < 2:
        return None
    length = sum(batch_sizes[:steps]) or steps

    def shortened(layout: Layout) -> Layout:
        return _resized(layout, (*layout.shape[:dim], length, *layout.shape[dim + 1 :]))

    def if_workspace(layout: Layout) -> Layout:
        is_workspace = layout.dtype == torch.uint8
        return _resized(layout, (layout.numel * length // source.shape[dim],)) if is_workspace else layout

    args = (batch_sizes[:steps] if arg is batch_sizes else arg for arg in call.args[1:])
    results = shortened(call.results[0]), *map(if_workspace, call.results[1:])
    return replace(call, args=(shortened(source), *args), results=results)


def _with_half(value: Any, size: int) -> Any:
    if isinstance(value, Layout):
        return _resized(value, tuple(_with_half(old, size) for old in value.shape))
    return size // 2 if type(value) is int and value == size else value


def _with_narrow_gaps(value: Any) -> Any:
    """A dummy for a few columns of a huge tensor would else take all the memory between them."""
    has_gaps = isinstance(value, Layout) and value.span > value.numel
    return _resized(value, value.shape) if has_gaps else value


def _resized(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """Keeps the order of the strides, broadcasts and gaps: they decide whether a kernel copies."""
    strides, step, old_step = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape))[::-1], key=layout.strides.__getitem__):
        if old := layout.strides[dim]:
            strides[dim] = step + (old > old_step)
            if shape[dim] > 1:
                step, old_step = strides[dim] * shape[dim], old * layout.shape[dim]
    return replace(layout, shape=shape, strides=tuple(strides))


def _on_meta(value: Any) -> Any:
    if isinstance(value, Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
