"""A model as it is with LoRA adapters and quantized weights, made of meta tensors.

The layers here are traced and never run. They hold and allocate what PEFT's and bitsandbytes' do.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import experts
from .capture import Example
from .checks import require_count, require_one_of

QUANTIZATIONS = ("nf4", "int8")
MOST_RANK = 4096
ALL_LINEAR = "all-linear"
HEADS = ("lm_head", "head", "score", "classifier")
WEIGHTS_FOR_A_SCALE, SCALES_FOR_A_SCALE = 64, 256
"""bitsandbytes' blocks of four-bit weights, and of their scales under double quantization."""
NAMES_SHOWN = 12


@dataclass(frozen=True)
class Tuning:
    lora: int | None = None
    targets: tuple[str, ...] = ()
    """Empty for every linear layer but the head."""
    quantize: str | None = None
    quantizes_scales: bool = False

    @classmethod
    def of(cls, lora: object, targets: str | Collection[str] | None, quantize: object) -> Tuning:
        words = [targets] if isinstance(targets, str) else targets or ()
        if not isinstance(words, Collection) or not all(isinstance(word, str) for word in words):
            raise TypeError(
                f"lora_targets={targets!r} is not a list of names. Pass, say, ['q_proj', 'v_proj']."
            )
        names = tuple(name for word in words for name in re.findall(r"""[^\s,;'"\[\]]+""", word))
        if names and lora is None:
            raise ValueError(f"The LoRA targets {', '.join(names)} have no rank. Give one, such as 16.")
        return cls(
            None if lora is None else require_count("lora", lora, MOST_RANK),
            () if names == (ALL_LINEAR,) else names,
            None if quantize is None else require_one_of("quantize", quantize, QUANTIZATIONS),
        )

    def words(self) -> list[str]:
        return [word for word in (self.quantize, self.lora and f"LoRA rank {self.lora}") if word]

    def notes(self, step: Example) -> list[str]:
        frozen = "quantized weights are frozen, so only the others are trained here: add LoRA to adapt them"
        outliers = (
            "load the model with llm_int8_threshold=0 to get this plan: looking for outliers breaks the "
            "graph at every layer, so that only gradient checkpointing applies"
        )
        found = [frozen] * bool(self.quantize and not self.lora) + [outliers] * (self.quantize == "int8")
        for model in step.modules() if self != Tuning() else ():
            found += experts.notes(model, self.quantize, bool(self.lora))
        return found


def adapted(step: Example, tuning: Tuning) -> Example:
    """A copy. The user's model stays as it is."""
    if tuning == Tuning():
        return step
    if not step.modules():
        raise ValueError(
            f"{step.name} is no nn.Module, so its layers cannot be found for {tuning.words()[0]}. "
            "Pass the module itself as the model, or among the arguments."
        )
    known = {id(x): x for x in step.input_tensors()} | {id(x): _on_meta(x) for x in step.model_tensors()}
    twin = copy.deepcopy(step, known)
    layers, heads = _linear_layers(twin)
    body = [place for place, layer in layers.items() if layer not in heads]
    if not body and not tuning.targets:
        raise ValueError(f"{step.name} has no linear layer but a head, so leave {tuning.words()[0]} out.")
    mixtures = [model for model in twin.modules() if tuning.lora and experts.target_names(model)]
    also_known = {name for model in mixtures for name in experts.target_names(model)}
    targeted = _targeted(layers, tuning.targets, also_known) if tuning.targets else body
    for module in twin.modules() if tuning.lora else ():
        module.requires_grad_(False)
    made: dict[nn.Module, nn.Module] = {}
    for (owner, path), layer in layers.items():
        if layer not in made:
            made[layer] = _Quantized(layer, tuning) if tuning.quantize and layer not in heads else layer
            if tuning.lora and (owner, path) in targeted:
                made[layer] = _Adapted(made[layer], *_features(layer), tuning.lora)
        owner.set_submodule(path, made[layer])
    for model in mixtures:
        experts.adapt(model, tuning.targets, tuning.lora or 0)
    return twin


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(empty, tensor.requires_grad)
    return empty.requires_grad_(tensor.requires_grad)


def _linear_layers(step: Example) -> tuple[dict[tuple[nn.Module, str], nn.Module], set[nn.Module]]:
    """By their models and their paths there, and those that are heads."""
    layers, heads = {}, set()
    for owner in step.modules():
        for path, module in owner.named_modules(remove_duplicate=False):
            # Attention reads its output projection's weight, and never calls it.
            is_called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
            if path and is_called and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"):
                layers[owner, path] = module
            if path.rpartition(".")[2] in HEADS:
                heads.add(module)
            if hasattr(module, "get_output_embeddings"):
                heads.add(module.get_output_embeddings())
    return layers, heads


def _targeted(
    layers: Iterable[tuple[nn.Module, str]], targets: tuple[str, ...], also_known: set[str]
) -> list[tuple[nn.Module, str]]:
    """As in PEFT, a target is the end of a layer's path."""
    found = []
    for target in targets:
        matches = [place for place in layers if f".{place[1]}".endswith(f".{target}")]
        if not matches and target.rpartition(".")[2] not in also_known:
            names = [*dict.fromkeys(path.rpartition(".")[2] for _, path in layers)]
            raise ValueError(
                f"The LoRA target {target!r} matches no linear layer. Use {ALL_LINEAR}, or some of "
                f"{', '.join(names[:NAMES_SHOWN])}."
            )
        found += matches
    return found


def _features(layer: nn.Module) -> tuple[int, int]:
    """Those that go in and those that come out. Transformers' Conv1D has its weight the other way round."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)


class _Adapted(nn.Module):
    """PEFT keeps adapters in float32, whatever the model's type, and casts their inputs."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=torch.float32)
        self.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=torch.float32)

    @property
    def weight(self) -> Tensor:
        """Some models ask a layer for the type of its weight."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        result = self.base_layer(x)
        return (result + self.lora_B(self.lora_A(x.float())) * 2.0).to(result.dtype)


class _Quantized(nn.Module):
    def __init__(self, layer: nn.Module, tuning: Tuning) -> None:
        super().__init__()
        self.shape = inputs, outputs = _features(layer)
        if tuning.quantize == "int8":
            packed, scales = inputs * outputs, 4 * outputs
        else:
            packed, blocks = (
                math.ceil(inputs * outputs / 2),
                math.ceil(inputs * outputs / WEIGHTS_FOR_A_SCALE),
            )
            scales = (
                blocks + 4 * math.ceil(blocks / SCALES_FOR_A_SCALE) if tuning.quantizes_scales else 4 * blocks
            )
        self.weight = nn.Parameter(torch.empty(packed, 1, dtype=torch.uint8, device="meta"), False)
        self.scales = nn.Buffer(torch.empty(scales, dtype=torch.uint8, device="meta"))
        self.bias, self.writes_to_itself = layer.bias, tuning.quantize == "int8"

    def forward(self, x: Tensor) -> Tensor:
        if self.writes_to_itself:  # bitsandbytes' layer sets its weight in each call, so no block runs twice.
            self.scales.zero_()
        result = _UnpackingProduct.apply(x, self.weight, *self.shape)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _UnpackingProduct(torch.autograd.Function):
    """Each pass unpacks the whole weight, and keeps none of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, inputs: int, outputs: int) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = inputs, outputs
        return F.linear(x, _unpacked(packed, inputs, outputs, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (packed,), (inputs, outputs) = ctx.saved_tensors, ctx.shape
        return gradient @ _unpacked(packed, inputs, outputs, gradient.dtype), None, None, None


def _unpacked(packed: Tensor, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    each = packed.expand(-1, -(-inputs * outputs // len(packed))).to(dtype).flatten()
    return each[: inputs * outputs].view(outputs, inputs)
