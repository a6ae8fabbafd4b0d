"""What PEFT and bitsandbytes do with experts, whose matrices Transformers stacks in one parameter.

bitsandbytes replaces linear layers, and so leaves those as they are. PEFT adapts them only in two
families of models, whose checkpoints still have a linear layer for each expert.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..plan import format_bytes

_FAMILIES = {
    "qwen2_moe": {"gate_up_proj": {"gate_proj", "up_proj"}, "down_proj": {"down_proj"}},
    "mixtral": {"gate_up_proj": {"w1", "w3"}, "down_proj": {"w2"}},
}
"""The layouts of checkpoints that PEFT knows: each stack, with the names that its parts have there."""
ROUTER = "gate"


def stacks_in(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters(recurse=False) if each.dim() == 3}


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    return {path: each for path, each in model.named_modules() if "expert" in path and stacks_in(each)}


def target_names(model: nn.Module) -> set[str]:
    """Beyond its linear layers. Empty if PEFT does not adapt its experts."""
    parts = _parts_in_checkpoints(model).values()
    return {name for names in parts for name in (*names, ROUTER)}


def adapt(model: nn.Module, targets: Iterable[str], rank: int) -> None:
    """With no `targets`, the routers too. Two matrices in one stack get twice the rank."""
    named = {target.rpartition(".")[2] for target in targets}
    ranks = {
        stack: rank * len(parts)
        for stack, parts in _parts_in_checkpoints(model).items()
        if not named or parts <= named
    }
    for path, experts in experts_in(model).items():
        if own := {name: each for name, each in ranks.items() if name in stacks_in(experts)}:
            model.set_submodule(path, _Merging(experts, own))
        parent = model.get_submodule(path.rpartition(".")[0])
        if (not named or ROUTER in named) and _is_plain_router(getattr(parent, ROUTER, None)):
            parent.set_submodule(ROUTER, _Merging(parent.get_submodule(ROUTER), {"weight": rank}))


def notes(model: nn.Module, quantize: str | None, has_lora: bool) -> Iterator[str]:
    nbytes = sum(stack.nbytes for each in experts_in(model).values() for stack in stacks_in(each).values())
    if nbytes and quantize:
        yield (
            f"the experts' {format_bytes(nbytes)} of weights are not counted as {quantize}: Transformers "
            "stacks them in parameters, and bitsandbytes quantizes only linear layers"
        )
    if nbytes and has_lora and not target_names(model):
        yield "the experts have no adapters: in this model PEFT reaches them only through target_parameters"


def _parts_in_checkpoints(model: nn.Module) -> dict[str, set[str]]:
    kinds = [each.config.model_type for each in model.modules() if hasattr(each, "save_pretrained")]
    if not kinds or not experts_in(model):
        return {}
    return next((parts for family, parts in _FAMILIES.items() if _layout(family) == _layout(kinds[0])), {})


def _layout(model_type: str) -> list[list[str]]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    return [each.source_patterns for each in get_checkpoint_conversion_mapping(model_type) or ()]


def _is_plain_router(module: object) -> bool:
    """One that is or holds a linear layer is adapted as that."""
    has_weight = isinstance(module, nn.Module) and "weight" in dict(module.named_parameters(recurse=False))
    return has_weight and not isinstance(module, nn.Linear)


class _Merging(nn.Module):
    """PEFT adds the adapters' product to the whole parameter, in each call."""

    def __init__(self, base: nn.Module, ranks: dict[str, int]) -> None:
        super().__init__()
        self.base_layer, self.lora_A, self.lora_B = base, nn.ParameterDict(), nn.ParameterDict()
        for name, rank in ranks.items():
            *experts, rows, columns = base.get_parameter(name).shape
            self.lora_A[name] = torch.empty(*experts, rank, columns, dtype=torch.float32, device="meta")
            self.lora_B[name] = torch.empty(*experts, rows, rank, dtype=torch.float32, device="meta")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        merged = {}
        for name in self.lora_A:
            weight = getattr(self.base_layer, name)
            add_product = torch.baddbmm if weight.dim() == 3 else torch.addmm
            factors = self.lora_B[name].to(weight.dtype), self.lora_A[name].to(weight.dtype)
            merged[name] = add_product(weight, *factors, alpha=2.0)
        return torch.func.functional_call(self.base_layer, merged, args, kwargs)
