"""What DDP, both FSDPs, DeepSpeed and DTensor know of a model, and do not make public."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import distributed as dist
from torch import fx, nn
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.nn.parallel import DistributedDataParallel

from ...eager import fsdp

_FSDP = "torch.distributed.fsdp._fully_shard"
_GATHERING = frozenset({f"{_FSDP}._fsdp_collectives", f"{_FSDP}._fsdp_param"})
# From an operator's caller to the function that asks: a dispatch mode and its wrappers.
_FRAMES_TO_CALLER = 8
_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def data_parallel_group(model: nn.Module) -> Any | None:
    """The group of the engine that is or runs this model. Under `join`, ranks do not keep in step."""
    if is_fsdp1(model):
        return model.process_group
    if _is_deepspeed(model):
        return model.data_parallel_group or dist.group.WORLD
    ddp = _ddp_of(model)
    return None if ddp is None or ddp._join_config.enable else ddp.process_group


def is_under_ddp_no_sync(model: nn.Module) -> bool:
    ddp = _ddp_of(model)
    return ddp is not None and not ddp.require_backward_grad_sync


def is_fsdp1(module: nn.Module) -> bool:
    fsdp1 = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    return fsdp1 is not None and isinstance(module, fsdp1.FullyShardedDataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    """FSDP1's own forward gathers and frees, which is no part of a block."""
    return module.module if is_fsdp1(module) else module


def _is_deepspeed(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def _ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    is_ddp = isinstance(model, DistributedDataParallel)
    return model if is_ddp else DistributedDataParallel._get_active_ddp_module()  # type: ignore[return-value]


def between_hosts(group: Any) -> Any:
    """The group, or a Gloo twin if it is only NCCL's. An answer from a GPU would wait for all its kernels."""
    if any(device.type == "cpu" for device in group._device_types):
        return group
    if group not in _twins:
        # Made directly, it takes no name from torch's count, which other ranks' groups depend on.
        store = dist.PrefixStore("ac_compile/", group.get_group_store())
        _twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size())
    return _twins[group]


def is_inside_ddp() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def keeps_gradients_in_buckets(model: nn.Module) -> bool:
    """DDP then copies each gradient to memory that is there already, and frees it."""
    ddp = _ddp_of(model)
    return ddp is not None and ddp.gradient_as_bucket_view and ddp.require_backward_grad_sync


@contextmanager
def before_splitting(prepare: Callable[[fx.GraphModule, Sequence[Any]], bool]) -> Iterator[None]:
    """Under DDP a backend is shown only the parts of a graph, and torch has no hook for the whole.

    `prepare` says whether to split it.
    """
    split = DDPOptimizer.compile_fn

    def compile_fn(optimizer: Any, module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if prepare(module, inputs):
            return split(optimizer, module, inputs, **options)
        return optimizer.backend_compile_fn(module, inputs, **options)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[assignment]
    try:
        yield
    finally:
        DDPOptimizer.compile_fn = split  # type: ignore[method-assign]


@dataclass(frozen=True)
class ShardedUnit:
    """The parameters that FSDP gathers together."""

    path: str
    """The module's name in the model."""
    gathered: int
    reduced: int
    """The bytes of the buffer that its gradients are reduced from."""
    stays_gathered: bool
    kept_gradients: dict[int, int]
    """By the id of a gathered parameter, the bytes of its gradient that outlast the unit's backward."""


def sharded_units(model: nn.Module) -> list[ShardedUnit]:
    """Only after a forward, which sets FSDP up."""
    flat = [_flat_unit(wrapper, path) for path, wrapper in _fsdp1_wrappers(model).items()]
    return [*flat, *(_unit(group, path) for group, path in _groups(model).items())]


def is_sharded(model: nn.Module) -> bool:
    return bool(_groups(model) or _fsdp1_wrappers(model))


def syncs_gradients(model: nn.Module) -> bool:
    wrappers = _fsdp1_wrappers(model).values()
    return all(group.reduce_grads for group in _groups(model)) and all(w._sync_gradients for w in wrappers)


def _fsdp1_wrappers(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if is_fsdp1(module) and module._handle}


def _flat_unit(wrapper: Any, path: str) -> ShardedUnit:
    handle = wrapper._handle
    flat, ranks = handle.flat_param, handle.world_size if handle.uses_sharded_strategy else 1
    shard = flat._sharded_size.numel()
    gathered = ranks * shard * handle._fwd_bwd_param_dtype.itemsize * handle.uses_sharded_strategy
    reduced = ranks * shard * handle._reduce_dtype.itemsize * flat.requires_grad
    kept = shard * handle._orig_param_dtype.itemsize if wrapper._sync_gradients else reduced
    stays = wrapper.sharding_strategy.name not in ("FULL_SHARD", "HYBRID_SHARD")
    return ShardedUnit(path, gathered, reduced, stays, {id(flat): kept})


def _groups(model: nn.Module) -> dict[Any, str]:
    states: Any = sys.modules.get(f"{_FSDP}._fsdp_state")
    groups: dict[Any, str] = {}
    for path, module in model.named_modules() if states else ():
        if (state := states._get_module_fsdp_state(module)) is not None:
            groups |= {group: path for group in fsdp.param_groups(state) if group not in groups}
    return groups


def _unit(group: Any, path: str) -> ShardedUnit:
    ranks = getattr(group.mesh_info, "shard_mesh_size", 1)
    gathered, reduced, kept = 0, 0, {}
    for param in group.fsdp_params:
        shard, stored = param.padded_sharded_param_size.numel(), param.sharded_param.dtype
        computed = getattr(param, "param_dtype", None) or stored
        gathered += ranks * shard * computed.itemsize
        if param.sharded_param.requires_grad:
            whole = ranks * shard * (getattr(param, "reduce_dtype", None) or computed).itemsize
            reduced += whole
            kept[id(getattr(param, "_unsharded_param", None))] = (
                shard * stored.itemsize if group.reduce_grads else whole
            )
    stays = not group._reshard_after_forward or not group.reshard_after_backward
    return ShardedUnit(path, gathered, reduced, stays, kept)


def inside_gather() -> bool:
    """Whether FSDP2 itself called the operator that is being dispatched."""
    if f"{_FSDP}._fsdp_param" not in sys.modules:
        return False
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_TO_CALLER):
        if (frame := frame.f_back) is None:
            return False
        if frame.f_globals.get("__name__") in _GATHERING:
            return True
    return False
