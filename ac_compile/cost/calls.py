"""An operator's call at concrete sizes: what prices and scratch space are worked out from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ..joint import Sizes, ops


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int = field(default=0, compare=False)
    """The bytes that a real one was seen to hold: a mean can keep the memory of all its terms."""
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, sizes: Sizes) -> Layout:
        return sizes.remembered(cls._measured, tensor)

    @staticmethod
    def _measured(tensor: torch.Tensor, sizes: Sizes) -> Layout:
        shape = tuple(max(sizes(size), 0) for size in tensor.shape)
        if tensor.layout != torch.strided:
            return Layout.dense(shape, range(len(shape))[::-1], tensor.dtype, tensor.device)
        return Layout(shape, tuple(map(sizes, tensor.stride())), tensor.dtype, tensor.device)

    @classmethod
    def dense(
        cls, shape: tuple[int, ...], inner_first: Any, dtype: torch.dtype, device: torch.device
    ) -> Layout:
        strides, step = [0] * len(shape), 1
        for dim in inner_first:
            strides[dim] = step
            step *= max(shape[dim], 1)
        return cls(shape, tuple(strides), dtype, device)

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def span(self) -> int:
        """Elements from the first to the last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + reach if self.numel else 0

    @cached_property
    def nbytes(self) -> int:
        """The bytes that reading it all touches."""
        return min(self.numel, self.span) * self.dtype.itemsize


@dataclass(frozen=True)
class Call:
    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Layout, ...]

    @classmethod
    def of(cls, node: fx.Node, sizes: Sizes, known: Mapping[fx.Node, Any] | None = None) -> Call:
        """`known` has layouts that are to be believed over the fake tensors'."""

        def concrete(value: Any) -> Any:
            if known and isinstance(value, fx.Node) and value in known:
                return known[value]
            value = value.meta.get("val") if isinstance(value, fx.Node) else value
            return Layout.of(value, sizes) if isinstance(value, torch.Tensor) else sizes(value)

        results = tuple(Layout.of(tensor, sizes) for tensor in ops.tensors_of(node))
        return cls(node.target, node.args, tuple(node.kwargs.items()), results).map(concrete)

    @classmethod
    def made(
        cls,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[torch.Tensor],
        has_backward: bool,
    ) -> Call:
        """From real tensors."""

        def layout(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            needs_grad = has_backward and value.requires_grad
            return Layout(tuple(value.shape), value.stride(), value.dtype, value.device, 0, needs_grad)

        return cls(op, tuple(args), tuple(kwargs.items()), tuple(map(layout, results))).map(layout)

    @cached_property
    def name(self) -> str:
        return ops.name_of(self.target)

    @cached_property
    def inputs(self) -> list[Layout]:
        return list(_layouts((self.args, self.kwargs)))

    def argument(self, name: str) -> Any:
        """None if it was left at its default, or the op has no such parameter."""
        names = ops.parameters(self.target) if ops.is_operator(self.target) else ()
        return dict((*zip(names, self.args, strict=False), *self.kwargs)).get(name)

    def map(self, change: Callable[[Any], Any]) -> Call:
        """Applies `change` to each argument, inside lists too."""

        def apply(value: Any) -> Any:
            return tuple(map(apply, value)) if isinstance(value, (list, tuple)) else change(value)

        kwargs = tuple((name, apply(value)) for name, value in self.kwargs)
        return Call(self.target, apply(self.args), kwargs, self.results)

    def run(self) -> Any:
        return self.target(*self.args, **dict(self.kwargs))

    def flops(self) -> float:
        """Multiply-adds times two, in matrix products, convolutions and attention."""
        name, inputs = self.name, self.inputs
        if name in ("mm", "bmm", "_int_mm", "_scaled_mm", "mv", "_grouped_mm", "gemm_4bit", "int8_scaled_mm"):
            return 2.0 * self.results[0].numel * inputs[0].shape[-1]
        if name in ("addmm", "baddbmm", "addmv", "_addmm_activation"):
            return 2.0 * self.results[0].numel * inputs[1].shape[-1]
        if name == "convolution":
            image = inputs[0] if self.args[6] else self.results[0]
            return 2.0 * image.numel * math.prod(inputs[1].shape[1:])
        if name == "convolution_backward":
            image = inputs[1] if self.args[7] else inputs[0]
            return 2.0 * image.numel * math.prod(inputs[2].shape[1:]) * sum(self.args[10][:2])
        if name.startswith("_scaled_dot_product") or name.startswith("flex_attention"):
            backward = "backward" in name
            query, key = inputs[1:3] if backward and name.startswith("_") else inputs[:2]
            return (10.0 if backward else 4.0) * query.numel * key.shape[-2]
        return 0.0


def _layouts(value: Any) -> Iterator[Layout]:
    if isinstance(value, Layout):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _layouts(item)
