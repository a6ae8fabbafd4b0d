"""A small Llama as `explain`'s options describe it, and as the real libraries make it."""

from __future__ import annotations

from typing import Any, NamedTuple

import bitsandbytes
import peft
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANKS, RANK = 4, 4


class Setup(NamedTuple):
    layers: int
    rows: int
    length: int
    options: dict[str, Any]
    """For `explain`."""
    words: int = 1024


SETUPS = {
    "nf4, LoRA": Setup(2, 1, 2048, {"lora": RANK, "quantize": "nf4"}),
    "int8, LoRA": Setup(2, 1, 2048, {"lora": RANK, "quantize": "int8"}),
    "DDP": Setup(2, 1, 2048, {"gpus": RANKS, "strategy": "ddp"}),
    "FSDP": Setup(2, 1, 2048, {"gpus": RANKS, "strategy": "fsdp"}),
    "FSDP, 12 layers, 8,192 words": Setup(12, 1, 2048, {"gpus": RANKS, "strategy": "fsdp"}, 8192),
    "12 layers": Setup(12, 1, 2048, {}),
    "12 layers, 8 rows": Setup(12, 8, 256, {}),
}


class Loss(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.inner(input_ids=tokens, labels=labels).loss


def plain(setup: Setup) -> tuple[Loss, tuple[Tensor, Tensor]]:
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=setup.words, num_hidden_layers=setup.layers, use_cache=False, **sizes
    )
    tokens = torch.randint(config.vocab_size, (setup.rows, setup.length))
    return Loss(transformers.LlamaForCausalLM(config)), (tokens, tokens.clone())


def real(setup: Setup) -> Loss:
    """All but DDP, which comes after `compile`. FSDP needs a process group."""
    model, batch = plain(setup)
    inner = model.inner
    if kind := setup.options.get("quantize"):
        for path, layer in list(inner.model.named_modules()):
            if isinstance(layer, nn.Linear):
                inner.model.set_submodule(path, _packed(layer, kind))
        setattr(inner, "is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit", True)  # For PEFT.
        model.inner = peft.get_peft_model(inner, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        model(*batch)  # An int8 layer's first call changes it.
    if setup.options.get("strategy") == "fsdp":
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*inner.model.layers, inner):
            fully_shard(module, mesh=mesh)
    return model


def replicated(model: nn.Module) -> nn.Module:
    """A fake process group gives DDP no reduced gradients."""
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def _packed(layer: nn.Linear, kind: str) -> nn.Module:
    sizes = layer.in_features, layer.out_features
    if kind == "int8":
        made = bitsandbytes.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False)
    else:
        made = bitsandbytes.nn.Linear4bit(*sizes, False, torch.float32, False, "nf4")
    made.load_state_dict(layer.state_dict())
    return made.to("cpu")
