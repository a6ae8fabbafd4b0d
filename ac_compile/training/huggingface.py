"""What in Transformers would break a model's graph, or hide its layers from the compiler."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ._torch import dynamo

_CHECKPOINT = "_gradient_checkpointing_func"


@contextmanager
def layers_in_sight(model: nn.Module, has_budget: bool) -> Iterator[None]:
    """For one call. Under a budget the plan decides what is recomputed, unless a layer has a policy."""
    layers = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    layers = [layer for layer in layers if _CHECKPOINT in vars(layer)]
    with ExitStack() as stack:
        # Transformers' own method. GPT-2 calls it just before its loss, which would then be a graph apart.
        if notice := getattr(logging.Logger, "warning_once", None):
            stack.enter_context(dynamo.ignoring_log_calls(notice))
        if layers:
            stack.enter_context(dynamo.side_effects_in_regions())
        for layer in layers:
            if has_budget and "context_fn" not in _keywords(layer):
                stack.enter_context(attribute_set(layer, _CHECKPOINT, _call))
        # Only a reentrant checkpoint needs the embeddings to require a gradient.
        if layers and all(
            vars(x)[_CHECKPOINT] is _call or _keywords(x).get("use_reentrant") is False for x in layers
        ):
            stack.enter_context(dynamo.without_forward_hooks(model, _is_input_hook))
        yield


@contextmanager
def attribute_set(module: nn.Module, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _keywords(layer: nn.Module) -> dict[str, Any]:
    return getattr(vars(layer)[_CHECKPOINT], "keywords", {})


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_input_hook(hook: object) -> bool:
    """Transformers and peft each have one."""
    return getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
