"""A loop under Inductor. Its body is compiled once, and the caller's graph gets an op that repeats it.

The body's generated source is an argument of that op. So it is part of the caller's cache key and of its
cache entry, and no other store has to agree with them.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from ..joint import turns
from ._torch import calling

MOST_LOADED = 64
"""Bodies whose functions are at hand. Looking one up in Inductor's cache hashes its source, and writes it."""


def _packed(source: str) -> str:
    """As one line. On a GPU, Inductor copies an op's arguments into a comment, newlines and all."""
    return base64.b64encode(zlib.compress(source.encode())).decode()


def _unpacked(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode()


@lru_cache(MOST_LOADED)
def _loaded(text: str) -> Callable[[list[Any]], Any]:
    return calling.load(_unpacked(text))


@torch.library.custom_op("ac_compile::repeat", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _repeat(
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    lengths: Sequence[int],
    kinds: str,
    count: int,
    source: str,
) -> list[Tensor]:
    body = _loaded(source)
    return turns.repeat(lambda *inputs: body(list(inputs)), count, kinds, lengths, sizes, tensors)


@_repeat.register_fake
def _totals(_: object, __: object, lengths: Sequence[int], kinds: str, *___: object) -> list[Tensor]:
    return turns.zeros_of(kinds, lengths)


def call_compiled_bodies(module: fx.GraphModule, compile_body: Callable[[fx.GraphModule], str]) -> None:
    for node in [node for node in module.graph.nodes if node.target is turns.repeat]:
        callee, count, kinds, lengths, sizes, tensors = node.args
        source = _packed(compile_body(getattr(module, callee.target)))
        node.target = torch.ops.ac_compile.repeat.default
        node.args = tensors, sizes, lengths, kinds, count, source
        # The body assumes these strides, and Inductor then sees to them.
        node.meta["eager_input_vals"] = fx.map_arg(node.args, lambda each: each.meta["val"]), {}
        module.graph.erase_node(callee)
        delattr(module, callee.target)
        module.recompile()


def body_of(node: fx.Node) -> str | None:
    return _unpacked(node.args[-1]) if node.target is torch.ops.ac_compile.repeat.default else None
