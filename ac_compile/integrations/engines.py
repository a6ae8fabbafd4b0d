"""The ways to spread a model over devices that Dynamo cannot follow, and what each of them needs.

Their hooks move or swap weights as the forward runs. The blocks then run uncompiled, where the tape sees each
weight as it is at the moment of its use.
"""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel

from ..watch import parallel


class Engine(enum.Enum):
    FSDP1 = enum.auto()
    ZERO3 = enum.auto()
    """A repeat gathers weights, so all ranks must repeat the same blocks. They repeat every one."""
    DEVICE_MAP = enum.auto()


def engine_of(modules: Sequence[nn.Module]) -> Engine | None:
    """Raises if the step cannot keep a budget at all."""
    for module in modules:
        if isinstance(module, DataParallel) and len(module.device_ids) > 1:
            raise _data_parallel_error()
    parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
    if sharded := [parameter for parameter in parameters if hasattr(parameter, "ds_id")]:
        _require_shards_in_memory(sharded)
        return Engine.ZERO3
    if any(map(parallel.is_fsdp1, modules)):
        return Engine.FSDP1
    places = {str(place) for module in modules for place in getattr(module, "hf_device_map", {}).values()}
    return Engine.DEVICE_MAP if len(places) > 1 else None


def refuse_replicas() -> None:
    """DataParallel's copies of a compiled module would all call the original, each from its own thread."""
    if threading.current_thread() is threading.main_thread():
        return
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_globals.get("__name__") == "torch.nn.parallel.parallel_apply":
            raise _data_parallel_error()


def _data_parallel_error() -> RuntimeError:
    return RuntimeError(
        "nn.DataParallel runs copies of the model in several threads, and no budget can follow them. Use "
        "DistributedDataParallel, with one process for each GPU. Trainer wraps a model so whenever one "
        "process sees several GPUs: start it with torchrun, or set CUDA_VISIBLE_DEVICES to one."
    )


def _require_shards_in_memory(parameters: Sequence[Any]) -> None:
    for parameter in parameters:
        shard = parameter.ds_tensor
        if str(getattr(shard, "final_location", "")).endswith("nvme") or hasattr(shard, "ds_quant_scale"):
            raise RuntimeError(
                "ZeRO-3 keeps this model's weights on NVMe or quantized, so recomputing cannot gather them. "
                'Set the device of offload_param to "cpu" or "none", and turn '
                "zero_quantized_nontrainable_weights off."
            )
