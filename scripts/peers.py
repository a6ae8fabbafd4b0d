"""The other ways to trade time for memory. Each changes a fresh workload in place."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch_remat
from models import Workload
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

CHUNKS = 16
WIDE_LOGITS = ("llama_vocab", "llama_long")
ONE_BATCH = ("llama_long", "resnet")
"""A single row cannot be split, and BatchNorm would give other gradients."""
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


@torch.library.custom_op("bench::scored_head", mutates_args=())
def _scored_head(rows: Tensor, table: Tensor, labels: Tensor) -> list[Tensor]:
    """The summed cross-entropy with its gradients, as fused kernels give them: no logits are kept."""
    total, for_table, for_rows = rows.new_zeros(()), torch.zeros_like(table), []
    for some, wanted in zip(rows.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True):
        scores = F.linear(some, table).log_softmax(1)
        total += F.nll_loss(scores, wanted, reduction="sum")
        scores.exp_()[torch.arange(len(wanted)), wanted] -= 1
        for_rows.append(scores @ table)
        for_table.addmm_(scores.T, some)
        del scores
    return [total, torch.cat(for_rows), for_table]


def _keep_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor, Tensor, None]:
    for_rows, for_table = ctx.saved_tensors
    return for_rows * incoming[0], for_table * incoming[0], None


_scored_head.register_fake(lambda rows, table, _: [rows.new_empty(()), *map(torch.empty_like, (rows, table))])
_scored_head.register_autograd(_scale_gradients, setup_context=_keep_gradients)


def _fuse_loss(workload: Workload) -> None:
    model = workload.model
    norm, head = model.head

    def forward(inputs: Tensor, labels: Tensor) -> Tensor:
        hidden = model.stem(inputs)
        for block in model.blocks:
            hidden = block(hidden)
        return _scored_head(norm(hidden).flatten(0, 1), head.weight, labels.flatten())[0] / labels.numel()

    model.forward = forward


def _unchanged(workload: Workload) -> Patches:
    return {}


def _every_block(workload: Workload) -> Patches:
    return _checkpoint(workload.blocks)


@dataclass(frozen=True)
class Peer:
    change: Callable[[Workload], Patches] = _unchanged
    parts: Callable[[int], int] = lambda batch: 1
    """The number of micro-batches."""
    is_expert: bool = False
    """It also fuses the loss, where the logits are wide."""
    is_compiled: bool = True

    def apply(self, workload: Workload, model: str) -> Patches:
        if self.is_expert and model in WIDE_LOGITS:
            _fuse_loss(workload)
        return self.change(workload)


PEERS = {
    "default": Peer(),
    "activation_memory_budget 0.5": Peer(lambda _: {"functorch": {"activation_memory_budget": 0.5}}),
    "every block": Peer(_every_block),
    "every block, eager": Peer(_every_block, is_compiled=False),
    "selective": Peer(lambda workload: _checkpoint(workload.blocks, context_fn=_save_matmuls)),
    "torchtitan's policy": Peer(lambda w: _checkpoint(w.blocks, context_fn=_save_every_second_matmul)),
    "torch-remat": Peer(_remat),
    "auto_chunker": Peer(lambda w: _every_block(w) | {"inductor": {"auto_chunker.enable": True}}),
    "fused loss": Peer(is_expert=True),
    "fused loss, every block": Peer(_every_block, is_expert=True),
    "4 micro-batches": Peer(parts=lambda batch: 4, is_expert=True),
    "single rows, every block": Peer(_every_block, parts=lambda batch: batch, is_expert=True),
}


def peers_for(model: str, compiler: str) -> list[str]:
    skipped = set() if model in WIDE_LOGITS else {"auto_chunker", "fused loss", "fused loss, every block"}
    if model in ONE_BATCH:
        skipped |= {"4 micro-batches", "single rows, every block"}
    if compiler != "inductor" or not hasattr(torch._inductor.config, "auto_chunker"):
        skipped.add("auto_chunker")
    return [name for name in PEERS if name not in skipped]
