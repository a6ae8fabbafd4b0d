"""A small Llama as the command's options describe it, and as the real libraries make it."""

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

GPUS, RANK = 4, 4


class Setup(NamedTuple):
    layers: int = 2
    rows: int = 1
    length: int = 2048
    words: int = 1024
    quantize: str = ""
    strategy: str = ""

    def config(self) -> dict[str, Any]:
        widths = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": self.words}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        return {"model_type": "llama", "num_hidden_layers": self.layers, "use_cache": False} | widths | heads

    def options(self) -> str:
        quantized = f" --lora {RANK} --quantize {self.quantize}" * bool(self.quantize)
        spread = f" --gpus {GPUS} --strategy {self.strategy}" * bool(self.strategy)
        return f"--batch {self.rows} --seq {self.length}{quantized}{spread}"

    def batch(self) -> dict[str, Tensor]:
        tokens = torch.randint(self.words, (self.rows, self.length))
        return {"input_ids": tokens, "labels": tokens.clone()}

    def before_compiling(self) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**self.config())
        )
        if self.quantize:
            for path, layer in list(model.model.named_modules()):
                if isinstance(layer, nn.Linear):
                    model.model.set_submodule(path, _packed(layer, self.quantize))
            setattr(model, "is_loaded_in_4bit" if self.quantize == "nf4" else "is_loaded_in_8bit", True)
            model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
            model(**self.batch())  # An int8 layer's first call changes it.
        if self.strategy == "fsdp":
            mesh = init_device_mesh("cpu", (GPUS,))
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        return model

    def after_compiling(self, model: nn.Module) -> nn.Module:
        if self.strategy == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
            model.register_comm_hook(None, noop_hook)  # A fake process group returns no sums.
        return model


SETUPS = {
    "FSDP": Setup(strategy="fsdp"),
    "FSDP, 12 layers, 8,192 words": Setup(layers=12, words=8192, strategy="fsdp"),
    "DDP": Setup(strategy="ddp"),
    "nf4, LoRA": Setup(quantize="nf4"),
    "int8, LoRA": Setup(quantize="int8"),
    "12 layers": Setup(layers=12),
    "12 layers, 8 rows": Setup(layers=12, rows=8, length=256),
}


def _packed(layer: nn.Linear, kind: str) -> nn.Module:
    sizes = layer.in_features, layer.out_features
    if kind == "int8":
        made = bitsandbytes.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False)
    else:
        made = bitsandbytes.nn.Linear4bit(*sizes, False, torch.float32, False, "nf4")
    made.load_state_dict(layer.state_dict())
    return made.to("cpu")
