"""Keeps `int(index.max())` and `int(index[-1])` from breaking the graph, if `index` is one of its inputs.

Nearly every scatter is sized like that, on the way from positions to an energy. Such a number can be read
before the graph runs, so it becomes one more input, which Dynamo guards like any other.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GetItemSource
from torch._dynamo.variables import VariableTracker
from torch.utils._python_dispatch import _disable_current_modes

_EXTREMES = {"max": "max", "min": "min", torch.max: "max", torch.min: "min"}


def read_ahead(tx: Any, node: fx.Node) -> Any:
    """Dynamo's variable for `node.item()`. None unless that can be read from an input."""
    given = node.args[0] if node.args and not node.kwargs else None
    if not (isinstance(given, fx.Node) and given.op == "placeholder" and "grapharg" in given.meta):
        return None
    argument, example = given.meta["grapharg"], given.meta["example_value"]
    is_index = isinstance(example, torch.Tensor) and example.dtype in (torch.int32, torch.int64)
    if not is_index or example._version or type(argument.example) is not torch.Tensor:
        return None
    with _disable_current_modes():
        if len(node.args) == 1 and (name := _EXTREMES.get(node.target)):
            source, value = _called(argument.source, name), getattr(argument.example, name)()
        elif node.target is operator.getitem and type(place := node.args[1]) is int:
            source, value = GetItemSource(argument.source, place), argument.example[place]
        else:
            return None
        number = value.item()
    return VariableTracker.build(tx, number, _called(source, "item")).realize()


def _called(source: Any, method: str) -> Any:
    return CallFunctionNoArgsSource(AttrSource(source, method))
