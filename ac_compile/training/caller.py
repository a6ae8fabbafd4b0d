"""Stands between a module and its callers: enters its compiled code, and its blocks' apart."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..graph import with_own_cache
from ._torch import dynamo
from .huggingface import attribute_set, layers_in_sight
from .outputs import only_loss
from .run import TrainingRun
from .step import BLOCK_FRAME, MODEL_FRAME, current


def take_over_calls(
    run: TrainingRun, blocks: list[nn.Module], loss_only: bool, options: dict[str, Any]
) -> None:
    """`options` are torch.compile's."""
    dynamo.redirect_calls(run.model, _Caller(run, blocks, loss_only, options).__call__)


class _Caller:
    def __init__(
        self, run: TrainingRun, blocks: list[nn.Module], loss_only: bool, options: dict[str, Any]
    ) -> None:
        self.run, self.model, self.loss_only = run, run.model, loss_only
        entry = with_own_cache(_enter_model, MODEL_FRAME)
        self.entry = torch.compile(entry, **options | ({"fullgraph": False} if blocks else {}))
        entries = {type(block): with_own_cache(_enter_block, BLOCK_FRAME) for block in blocks}
        strict = options if options.get("fullgraph") else None
        self.originals: dict[nn.Module, Callable[..., Any]] = {}
        self.forwards = {block: self._apart(block, entries[type(block)], strict) for block in blocks}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return dynamo.call_with_hooks(self.model, args, kwargs)
        if current.get() is not None:  # Part of a larger model, whose budget covers it.
            return self._forward(args, kwargs)
        return self.run.step(self._forward, args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            # Blocks may each need a graph, say for their index into a cache, and share their code.
            stack.enter_context(dynamo.strict_limits(max(len(self.forwards), 1)))
            stack.enter_context(layers_in_sight(self.model, bool(self.run.budget)))
            for block, forward in self.forwards.items():
                if vars(block).get("forward") is forward:  # The model is calling itself.
                    continue
                self.originals[block] = block.forward
                stack.enter_context(attribute_set(block, "forward", forward))
            try:
                return self.entry(self.model, self.loss_only and self.model.training, args, kwargs)
            except dynamo.OutOfRecompiles as error:
                raise RuntimeError(
                    "Dynamo ran out of recompiles, and would now run part of the model eagerly, outside "
                    "the budget. Its log names the function and the cause. Remove the cause, pass "
                    "dynamic=True, or raise torch._dynamo.config.recompile_limit."
                ) from error

    def _apart(self, block: nn.Module, entry: Callable[..., Any], strict: dict[str, Any] | None) -> Any:
        """A `forward` that ends the caller's graph, and starts one that equal blocks share."""
        entry = entry if strict is None else torch.compile(entry, **strict)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return entry(self.originals[block], args, kwargs)

        return torch.compiler.disable(forward, recursive=strict is not None)


def _enter_model(model: nn.Module, loss_only: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = dynamo.call_with_hooks(model, args, kwargs)
    return only_loss(result) if loss_only else result


def _enter_block(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)
