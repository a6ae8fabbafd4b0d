"""The other ways to trade time for memory under torch.compile. Each changes a fresh workload in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_remat
from models import Predictor, Workload
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

CHUNKS = 8
Patches = dict[str, dict[str, Any]]
"""Settings to hold while compiling, for "functorch" and for "inductor"."""


def _wrap(module: nn.Module, around: Callable[..., Any]) -> None:
    inner = module.forward
    module.forward = lambda *args: around(inner, *args)


def _checkpoint(blocks: list[nn.Module], **options: Any) -> Patches:
    for block in blocks:
        _wrap(block, partial(checkpoint, use_reentrant=False, **options))
    return {}


def _selective(every: int) -> Any:
    """Saves attention, convolutions and one in `every` matmuls."""
    matmuls = itertools.count()

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = op.__name__.split(".")[0]
        is_saved = (
            next(matmuls) % every == 0
            if name in ("mm", "addmm")
            else "attention" in name or name == "convolution"
        )
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _save_matmuls() -> Any:
    return _selective(1)


def _save_every_second_matmul() -> Any:
    return _selective(2)


def _remat(workload: Workload) -> Patches:
    """Checkpoints each block, and keeps the layers whose results are no wider than their inputs."""

    def keep(name: str, inner: Callable[..., Tensor], *args: Any) -> Tensor:
        result = torch_remat.region(inner, name, recompute=False)(*args)
        torch_remat.recompute_needs_tensor(result)
        return result

    for block in workload.blocks:
        for name, layer in block.named_modules():
            if isinstance(layer, (nn.Linear, nn.Conv2d)) and layer.weight.shape[0] <= layer.weight.shape[1]:
                _wrap(layer, partial(keep, name))
        _wrap(block, lambda inner, *args: torch_remat.checkpoint()(inner)(*args))
    return {}


def _chunked_loss(workload: Workload) -> Patches:
    """Every block checkpointed, and the head and loss run a few sequences at a time."""
    model = workload.model
    assert isinstance(model, Predictor)

    def part(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model.head(hidden).flatten(0, -2), labels.flatten(), reduction="sum")

    def forward(inputs: Tensor, labels: Tensor) -> Tensor:
        hidden = model.stem(inputs)
        for block in model.blocks:
            hidden = block(hidden)
        chunks = zip(hidden.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True)
        return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks) / labels.numel()

    model.forward = forward
    return _checkpoint(workload.blocks)


PEERS: dict[str, Callable[[Workload], Patches]] = {
    "default": lambda workload: {},
    "activation_memory_budget 0.5": lambda workload: {"functorch": {"activation_memory_budget": 0.5}},
    "every block": lambda workload: _checkpoint(workload.blocks),
    "selective": lambda workload: _checkpoint(workload.blocks, context_fn=_save_matmuls),
    "torchtitan's policy": lambda workload: _checkpoint(
        workload.blocks, context_fn=_save_every_second_matmul
    ),
    "torch-remat": _remat,
    "auto_chunker": lambda workload: (
        _checkpoint(workload.blocks) | {"inductor": {"auto_chunker.enable": True}}
    ),
    "hand-chunked loss": _chunked_loss,
}


def peers_for(model: str, compiler: str) -> list[str]:
    """Chunking the loss only matters where the logits are large."""
    skipped = set() if "vocab" in model else {"auto_chunker", "hand-chunked loss"}
    if compiler != "inductor" or not hasattr(torch._inductor.config, "auto_chunker"):
        skipped.add("auto_chunker")
    return [name for name in PEERS if name not in skipped]
