"""DeepSpeed's ZeRO-3 swaps a parameter's data for an empty tensor once a module has run."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch import distributed as dist


def parameter_behind(tensor: Tensor) -> Any | None:
    """If it is such a parameter, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return base if hasattr(base, "ds_id") else None


def whole(parameter: Any) -> Tensor:
    """Gathers it if need be, apart from DeepSpeed's own prefetching. All ranks must ask in one order."""
    if parameter.ds_status.name == "AVAILABLE":
        return parameter.data
    shard, group = parameter.ds_tensor.to(parameter.device), parameter.ds_process_group
    gathered = shard.new_empty(shard.numel() * dist.get_world_size(group))
    dist.all_gather(list(gathered.split(shard.numel())), shard, group)
    return gathered
