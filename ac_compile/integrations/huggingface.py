"""What in Transformers and diffusers would break a model's graph, or hide its layers from the compiler."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from ..eager import dispatch
from ..joint.tags import permit_repeats
from ..segments import dynamo
from ..segments.stand_ins import StandIn

NAMESPACE = "transformers"
"""Of its custom ops, which have no state."""
_CHECKPOINT = "_gradient_checkpointing_func"
# Each with the name that older versions have for it.
_SWITCHES = (
    ("activation_checkpointing_enable", "gradient_checkpointing_enable"),
    ("activation_checkpointing_disable", "gradient_checkpointing_disable"),
)
_MASKING = os.path.join("transformers", "masking_utils.py")


class _Checkpoint(StandIn):
    """Under a budget the plan decides what is recomputed."""

    applies: Callable[[], bool]
    """Whether this thread is in such a call."""
    may_be_wrapped = False

    @dynamo.never_a_frame
    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _ask(self.applies):
            return function(*args, **kwargs)
        return self.original(function, *args, **kwargs)


@dispatch.runs_uncompiled
def _ask(question: Callable[[], bool]) -> bool:
    return question()


class _Switch(StandIn):
    """Turns a model's checkpointing on or off, as TRL's trainers do inside a step.

    It must not be traced: Dynamo misreads the library's test for an override, which then recurses.
    """

    on_switch: Callable[[], None]

    @dynamo.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _switch(self, args, kwargs)


@torch.compiler.disable
def _switch(switch: _Switch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = switch.original(*args, **kwargs)
    switch.on_switch()
    return result


class Layers:
    """Those of some models' layers that the library can checkpoint. It may be switched on at any time."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._able = [weakref.ref(module) for module in modules if hasattr(module, "gradient_checkpointing")]
        self._embeddings = [weakref.ref(module) for module in modules if isinstance(module, nn.Embedding)]
        self._switches = [(weakref.ref(module), name) for module in modules for name in _switches_of(module)]
        self._input_hook: Callable[..., Any] | None = None
        self.can_be_checkpointed = bool(self._able)
        self._configs = [
            module.config for module in modules if hasattr(getattr(module, "config", None), "use_cache")
        ]

    def fill_a_cache(self) -> bool:
        """Unless the call says otherwise. Checkpointing turns the cache off."""
        return (
            any(config.use_cache and not _is_encoder(config) for config in self._configs)
            and not self.checkpointed()
        )

    def forwards(self) -> set[CodeType | None]:
        """Of each model, and the decorators around it."""
        found = set()
        for reference, _ in self._switches:
            function = getattr(reference(), "forward", None)
            while function is not None:
                found.add(getattr(function, "__code__", None))
                function = getattr(function, "__wrapped__", None)
        return found

    def keep_switches_untraced(self, cleanup: ExitStack, on_switch: Callable[[], None]) -> None:
        for reference, name in self._switches:
            if (module := reference()) is not None:
                _Switch.install(module, name, cleanup, on_switch=on_switch)

    def checkpointed(self) -> list[nn.Module]:
        layers = (layer for reference in self._able if (layer := reference()) is not None)
        return [layer for layer in layers if layer.gradient_checkpointing and _CHECKPOINT in vars(layer)]

    def bring_into_sight(
        self, has_budget: bool, cleanup: ExitStack, applies: Callable[[], bool]
    ) -> tuple[set[Callable[..., Any]], bool]:
        """Returns the functions for Dynamo to leave out, and whether any layer is checkpointed."""
        layers = self.checkpointed()
        for layer in layers:
            if has_budget and "context_fn" not in _keywords(layer):  # A policy of the user's own stands.
                _Checkpoint.install(layer, _CHECKPOINT, cleanup, applies=applies)
        # Transformers' own method. GPT-2 calls it just before its loss, which would then be a graph apart.
        ignored = set(filter(None, [getattr(logging.Logger, "warning_once", None)]))
        tables = [table for reference in self._embeddings if (table := reference()) is not None]
        for table in tables:
            self._keep_one_input_hook(table)
        # Only a reentrant checkpoint needs the embeddings to require a gradient.
        if layers and all(
            _is_bypassed(x, has_budget) or _keywords(x).get("use_reentrant") is False for x in layers
        ):
            ignored.update(filter(None, [self._input_hook]))
        return ignored, bool(layers)

    def _keep_one_input_hook(self, table: nn.Module) -> None:
        """Each switch leaves one more, all alike, and Dynamo would compile the model again for each."""
        hooks = dynamo.forward_hooks(table)
        if keys := [key for key, hook in hooks.items() if _is_input_hook(hook)]:
            hooks[keys[0]] = self._input_hook = self._input_hook or hooks[keys[0]]
            for key in keys[1:]:
                del hooks[key]


@contextmanager
def layers_in_sight(model: nn.Module, has_budget: bool) -> Iterator[None]:
    """For one trace, after which the model is as it was."""
    layers = Layers(list(model.modules()))
    with (
        ExitStack() as cleanup,
        dynamo.settings(1, *layers.bring_into_sight(has_budget, cleanup, lambda: True)),
    ):
        yield


def is_checkpointed(layer: nn.Module | None = None) -> bool:
    """Whether the budget has replaced a checkpoint around the running code, or in `layer`'s forward."""
    if layer is not None and getattr(layer, "gradient_checkpointing", False) and layer.training:
        return isinstance(vars(layer).get(_CHECKPOINT), _Checkpoint)
    return dispatch.frame_running(_Checkpoint.__call__.__code__) is not None


def permit_custom_repeats(module: fx.GraphModule, checkpointed: set[type]) -> None:
    """A checkpointed layer would run its custom ops twice, so a plan may."""
    is_inside = is_checkpointed()
    for node in module.graph.nodes:
        owners = (kind for _, kind in node.meta.get("nn_module_stack", {}).values())
        if is_inside or not checkpointed.isdisjoint(owners) or str(node.target).startswith(f"{NAMESPACE}."):
            permit_repeats(node)


def leave_masks_to_eager_code(module: fx.GraphModule) -> None:
    """If this graph does nothing but build one. Run eagerly, that code sees when no mask is needed."""
    traces = [
        node.stack_trace for node in module.graph.nodes if node.op.startswith("call") and node.stack_trace
    ]
    if traces and all(_MASKING in trace for trace in traces):
        dynamo.leave_uncompiled(lambda code: code.co_filename.endswith(_MASKING))
        dynamo.skip_frame("it only builds an attention mask")


def _is_encoder(config: Any) -> bool:
    """BERT's config has `use_cache` too, for when it is made a decoder."""
    return getattr(config, "is_decoder", None) is False and not getattr(config, "is_encoder_decoder", False)


def _switches_of(module: nn.Module) -> list[str]:
    present = ([name for name in names if hasattr(type(module), name)] for names in _SWITCHES)
    return [names[0] for names in present if names]


def _is_bypassed(layer: nn.Module, has_budget: bool) -> bool:
    return has_budget and isinstance(vars(layer)[_CHECKPOINT], _Checkpoint)


def _keywords(layer: nn.Module) -> dict[str, Any]:
    return getattr(vars(layer)[_CHECKPOINT], "keywords", {})


def _is_input_hook(hook: object) -> bool:
    """Transformers and peft each have one."""
    return getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
