"""Agreement between processes.

No plan repeats, drops or reorders a collective, so each rank may plan for its own batch and memory.
What they must share is whether the step goes on to its backward.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed as dist

from ..errors import BudgetError
from ..watch import parallel
from .models import Models


def groups_of(models: Models) -> list[Any]:
    """The process groups that train these models together, in an order that is the same on every rank."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    meshes = {id(mesh): mesh for p in models.parameters() if (mesh := getattr(p, "device_mesh", None))}
    groups = [group for mesh in meshes.values() for group in mesh.get_all_groups()]
    groups += map(parallel.data_parallel_group, models.roots)
    return [group for group in dict.fromkeys(groups) if group is not None]


def are_in_step(models: Models) -> bool:
    """False under `no_sync`, where ranks may run different numbers of micro-batches and so cannot meet."""
    return not (any(map(parallel.is_under_ddp_no_sync, models.roots)) or models.is_under_fsdp_no_sync())


def shared_verdict(groups: list[Any], own: BudgetError | None) -> BudgetError | None:
    """An error on every rank if there is one on any. Each has the highest floor."""
    votes = torch.tensor([own.floor, dist.get_rank()] if own else [0, -1], device="cpu")
    for group in groups:
        parallel.between_hosts(group).allreduce(votes, dist.ReduceOp.MAX).wait()
    floor, rank = votes.tolist()
    if rank < 0:
        return None
    elsewhere = f"Rank {rank} cannot meet its budget, and its own error has the details."
    return BudgetError(
        f"{own or elsewhere}\nAll ranks stop before the backward. {floor} bytes suit all.", floor
    )
