"""Blocks are the modules that a user would checkpoint."""

import pytest
import torch
import transformers as hf
from torch import nn

from ac_compile.segments.blocks import Standing, find_blocks


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return x


def found(model, standing=Standing.STACKED):
    return [block.name.split()[0] for block in find_blocks([model]) if block.standing is standing]


def several(make, count=2, kind=nn.ModuleList):
    parts = [make() for _ in range(count)]
    return nn.Sequential(*parts) if kind is nn.Sequential else kind(parts)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (several(mlp, kind=nn.Sequential), ["0", "1"]),
        (Holder(layers=nn.ModuleDict({"a": mlp(), "b": mlp()})), ["layers.a", "layers.b"]),
        (Holder(layers=nn.ModuleList([mlp()] * 3)), ["layers.0"]),
        (several(lambda: nn.ModuleList([mlp(), mlp()])), ["0.0", "0.1", "1.0", "1.1"]),
        (several(lambda: Holder(inner=several(mlp))), ["0.inner.0", "0.inner.1", "1.inner.0", "1.inner.1"]),
        (several(lambda: Holder(attention=mlp(), experts=several(mlp, 8))), ["0", "1"]),
        (several(lambda: nn.Sequential(Holder(a=mlp()), nn.GELU(), Holder(a=mlp()))), ["0", "1"]),
    ],
    ids=["Sequential", "dict", "shared", "lists of lists", "stages", "experts", "adapters"],
)
def test_the_members_of_a_stack(model, expected):
    assert found(model) == expected


def test_what_stands_outside_any_stack():
    model = Holder(stem=mlp(), head=nn.Linear(4, 4), memory=nn.GRU(4, 4))
    assert found(model, Standing.LONE) == ["stem"] and found(model, Standing.OUTER) == ["Holder"]
    assert found(model, Standing.UNTRACEABLE) == ["memory"]
    assert found(mlp(), Standing.LONE) == ["Sequential"]


@pytest.mark.parametrize("kind", ["llama", "t5", "bart", "mixtral", "vit"])
def test_those_of_transformers_are_the_layers_that_it_checkpoints(kind):
    with torch.device("meta"):
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind))
    layers = [
        path for path, module in model.named_modules() if isinstance(module, hf.GradientCheckpointingLayer)
    ]
    assert found(model) == layers
