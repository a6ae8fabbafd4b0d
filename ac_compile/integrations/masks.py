"""Attention masks that say no more than `is_causal` does, or nothing at all.

While it is traced, a model cannot see that its batch has no padding, so it builds a mask of length x length.
Here the ops that make a mask are run on the call's real inputs, with bounds in place of each square value. If
the mask is plain, the attention does without it. A guard makes the same test before each call, so a padded or
packed batch gets a graph of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from ..eager import tensors
from ..joint import fakes, ops, symbols
from ..segments import example_of
from . import mask_bounds
from ._torch import guards
from .mask_bounds import RULES, Bounds, Pattern
from .vmapped_masks import broadcast_vmapped_masks

_CASTS = frozenset({"to", "bool"})
_KEEP_VALUES = frozenset({"contiguous", "expand", "getitem"})
# These neither write nor draw, so running them once more changes nothing.
_HARMLESS = RULES.keys() | _CASTS | _KEEP_VALUES | {
    "arange", "unsqueeze", "view", "reshape", "cumsum", "diff", "pad", "cat", "ones", "zeros", "ones_like",
    "zeros_like", "new_ones", "new_zeros", "long", "int", "where", "mul", "floordiv", "mod", "abs", "clamp",
    "flatten", "gather", "index",
}  # fmt: skip
_CPU = torch.device("cpu")
_MASK, _IS_CAUSAL = 3, 5  # Places among the attention's arguments.
_TESTED = "ac_compile_masks_tested"


@dataclass(frozen=True)
class _Use:
    attention: fx.Node
    region: fx.Node | None
    """The call of the checkpoint region that it is in."""


def drop_needless_masks(module: fx.GraphModule, inputs: Sequence[Any], will_run: bool = True) -> None:
    """The inputs of a graph that is only planned may have no values."""
    if module.meta.get(_TESTED):
        return
    module.meta[_TESTED] = True
    broadcast_vmapped_masks(module)
    uses: dict[fx.Node, list[_Use]] = {}
    for mask, use in _masks(module):
        uses.setdefault(mask, []).append(use)
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for mask, readers in uses.items():
        if not (recipe := _Recipe.of(mask)) or not all(guards.can_guard(n, given[n]) for n in recipe.inputs):
            continue
        values = [_real(given[node]) for node in recipe.inputs]
        if not will_run and not all(tensors.is_plain(x) for x in values if isinstance(x, Tensor)):
            continue
        with fakes.unset_fake_temporarily():
            pattern = recipe.pattern(values)
        guards.add_guard(
            recipe.inputs,
            lambda values, recipe=recipe, pattern=pattern: recipe.pattern(values) is pattern,  # type: ignore[misc]
            f"the attention mask is {pattern.name.lower()}",
        )
        if pattern is not Pattern.OTHER:
            _drop(mask, readers, pattern)
    for inner in module.modules() if uses else ():
        if isinstance(inner, fx.GraphModule):
            inner.recompile()


def _masks(module: fx.GraphModule) -> Iterator[tuple[fx.Node, _Use]]:
    """Each boolean mask of the outermost graph that an attention reads."""
    regions = (node for node in module.graph.nodes if ops.name_of(node.target) == "tag_activation_checkpoint")
    bodies = [(body.graph, node) for node in regions for body in ops.subgraphs(node)]
    for graph, region in [(module.graph, None), *bodies]:
        outer = dict(zip(graph.find_nodes(op="placeholder"), region.args[1:], strict=False)) if region else {}
        for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            mask = _argument(node, _MASK, "attn_mask")
            mask = outer.get(mask) if region else mask
            is_boolean = _is_square(mask) and example_of(mask).dtype == torch.bool
            if is_boolean and not _argument(node, _IS_CAUSAL, "is_causal"):
                yield mask, _Use(node, region)


def _drop(mask: fx.Node, uses: list[_Use], pattern: Pattern) -> None:
    for use in uses:
        inner = _argument(use.attention, _MASK, "attn_mask")
        for place, name, value in (
            (_MASK, "attn_mask", None),
            (_IS_CAUSAL, "is_causal", pattern is Pattern.CAUSAL),
        ):
            if place < len(use.attention.args):
                use.attention.update_arg(place, value)
            else:
                use.attention.update_kwarg(name, value)
        if use.region and not inner.users:
            place = 1 + inner.graph.find_nodes(op="placeholder").index(inner)
            use.region.args = (*use.region.args[:place], *use.region.args[place + 1 :])
            inner.graph.erase_node(inner)
    unused = [mask]
    for node in unused:
        if not node.users and _is_square(node) and node.op != "placeholder" and node in node.graph.nodes:
            unused += node.all_input_nodes
            node.graph.erase_node(node)


@dataclass(frozen=True)
class _Recipe:
    """How a mask is made from the graph's inputs, copied out of the graph, which is about to change."""

    inputs: list[fx.Node]
    mask: fx.Node
    steps: list[fx.Node]
    square: dict[fx.Node, tuple[torch.dtype, torch.device]]
    """The steps that compute something with the mask's rows and columns."""
    sizes: dict[fx.Node, Any]
    """Symbolic numbers, worked out from the inputs' and not from the tensors that gave them."""
    shape: tuple[Any, Any]

    @classmethod
    def of(cls, mask: fx.Node) -> _Recipe | None:
        needed, shape = {mask}, tuple(map(symbols.as_sympy, example_of(mask).shape[-2:]))
        graph, steps = fx.Graph(), []
        for node in reversed(mask.graph.nodes):
            if node in needed and not isinstance(example_of(node), torch.SymInt):
                if not _can_rerun(node, shape):
                    return None
                needed.update(node.all_input_nodes)
        numbers = [
            n for n in mask.graph.find_nodes(op="placeholder") if isinstance(example_of(n), torch.SymInt)
        ]
        known = {symbols.as_sympy(example_of(node)) for node in numbers}
        inputs = [n for n in mask.graph.find_nodes(op="placeholder") if n in needed or n in numbers]
        # A mask that only sizes decide is worked out on the host, which then need not wait for the device.
        on_host = all(node in numbers for node in inputs)
        copies: dict[fx.Node, fx.Node] = {}
        sizes, square = {}, {}
        for node in (*inputs, *(n for n in mask.graph.nodes if n in needed and n not in inputs)):
            value = example_of(node)
            if node in inputs or isinstance(value, torch.SymInt):
                copies[node] = graph.placeholder(node.name)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.get)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs)
                if on_host:
                    _move_to_host(copies[node])
                if _is_square(node):
                    square[copies[node]] = value.dtype, _CPU if on_host else value.device
            if isinstance(value, torch.SymInt):
                sizes[copies[node]] = symbols.as_sympy(value)
            steps.append(copies[node])
        if not all(size.free_symbols <= known for size in (*sizes.values(), *shape)):
            return None
        return cls(inputs, copies[mask], steps, square, sizes, shape)  # type: ignore[arg-type]

    def pattern(self, inputs: list[Any]) -> Pattern:
        values = dict(zip(self.steps, inputs, strict=False))
        numbers = {self.sizes[node]: value for node, value in values.items() if node in self.sizes}
        try:
            for node in self.steps[len(inputs) :]:
                if node in self.sizes:
                    values[node] = int(self.sizes[node].xreplace(numbers))
                elif node not in self.square:
                    values[node] = _run(node, values)
            rows, columns = (int(size.xreplace(numbers)) for size in self.shape)
            has_diagonal = rows == columns
            return mask_bounds.pattern_of(self._bounds(values, has_diagonal), rows, has_diagonal)
        except (RuntimeError, IndexError, ZeroDivisionError):  # The guards on sizes may come later.
            return Pattern.OTHER

    def _bounds(self, values: dict[fx.Node, Any], has_diagonal: bool) -> Bounds:
        known: dict[fx.Node, Bounds] = {}

        def bounds(argument: Any) -> Bounds:
            if not isinstance(argument, fx.Node):
                return Bounds(argument, argument)
            if argument not in known:
                known[argument] = mask_bounds.bounds_of(values[argument], has_diagonal)
            return known[argument]

        for node, (dtype, device) in self.square.items():
            if _name(node) in RULES:
                known[node] = RULES[_name(node)](*map(bounds, node.args))
            else:
                known[node] = mask_bounds.cast(bounds(node.args[0]), dtype, device)
        return bounds(self.mask)


def _move_to_host(step: fx.Node) -> None:
    if _name(step) == "to" and len(step.args) > 1 and isinstance(step.args[1], (torch.device, str, int)):
        step.update_arg(1, _CPU)
    if "device" in step.kwargs:
        step.update_kwarg("device", _CPU)


def _can_rerun(node: fx.Node, shape: tuple[Any, ...]) -> bool:
    value = example_of(node)
    if not isinstance(value, Tensor) or value.is_floating_point() or tensors.version(value):
        return False
    if not _is_square(node):
        return node.op == "placeholder" or (
            _name(node) in _HARMLESS and not any(map(_is_square, node.all_input_nodes))
        )
    if tuple(map(symbols.as_sympy, value.shape[-2:])) != shape:
        return False
    if _name(node) == "getitem":  # Slices that leave the shape as it is take nothing away.
        index, source = node.args[1], example_of(node.args[0])
        is_sliced = isinstance(index, tuple) and all(isinstance(part, slice) or part is ... for part in index)
        return is_sliced and [*map(symbols.expression, source.shape)] == [
            *map(symbols.expression, value.shape)
        ]
    if node.op == "placeholder":
        return True
    if _name(node) in _CASTS:
        return mask_bounds.can_cast(example_of(node.args[0]).dtype, value.dtype)
    return _name(node) in _KEEP_VALUES or (_name(node) in RULES and not node.kwargs)


def _is_square(node: object) -> bool:
    value = example_of(node)
    return (
        isinstance(value, Tensor) and value.dim() == 4 and 1 not in map(symbols.expression, value.shape[-2:])
    )


def _name(node: fx.Node) -> str:
    return ops.name_of(node.target).removeprefix("__").removesuffix("__")


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return (
        getattr(args[0], node.target)(*args[1:], **kwargs)
        if node.op == "call_method"
        else node.target(*args, **kwargs)
    )


def _argument(node: fx.Node, place: int, name: str) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name)


def _real(value: Any) -> Any:
    return symbols.traced_value(value) if isinstance(value, torch.SymInt) else value
