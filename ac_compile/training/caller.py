"""Stands between a module or a function and its callers: enters its compiled code, and its blocks' apart."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..eager import dispatch, generators
from ..graph import handling_eager_checkpoints, with_own_cache
from ..inductor import calling
from ._torch import dynamo, logs, watching
from .frames import seeing_whole_graphs
from .huggingface import Layers, keep_switches_untraced
from .lookout import Lookout
from .outputs import only_loss
from .run import TrainingRun
from .sections import NeedsWholeGraph
from .stand_ins import MODEL_FRAME, ORIGINAL, Apart, Scope, block_frame, note_break, scope
from .step import current
from .survey import reachable
from .untraced import checkpoint_region, mark_untraced

FindBlocks = Callable[[list[nn.Module]], list[nn.Module]]


def take_over_calls(model: nn.Module, caller: Caller) -> None:
    dynamo.redirect_calls(model, caller.__call__)
    if caller.run.budget:
        caller.lookout = Lookout(model)


def wrap(function: Callable[..., Any], caller: Caller) -> Callable[..., Any]:
    """A plain function, so that it binds as a method and shows the signature that trainers inspect."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return caller(*args, **kwargs)

    wrapper = functools.wraps(function, updated=())(torch.compiler.disable(compiled))
    setattr(wrapper, ORIGINAL, (wrapper, function))
    return wrapper


def unwrapped(function: Any) -> Any:
    """Compiling again replaces the budget, as it does for a module."""
    wrapper, original = getattr(function, ORIGINAL, (None, None))
    return original if wrapper is function else function


class Caller:
    def __init__(
        self,
        target: Any,
        run: TrainingRun,
        find_blocks: FindBlocks | None,
        loss_only: bool,
        options: dict[str, Any],
    ) -> None:
        """`options` are torch.compile's."""
        self.run, self._target, self._find_blocks, self._loss_only = run, target, find_blocks, loss_only
        self._is_module, self._options = isinstance(target, nn.Module), options
        self._has_had_gradient = self._has_counter = False
        self._generation, self._numbers = 0, itertools.count(1)
        self.lookout: Lookout | None = None
        self._make_entries()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._without_gradients(args, kwargs)
        if self.lookout:
            self.lookout.dismiss()
        self.run.models.meet(args, kwargs)
        forward = functools.partial(self._forward, args, kwargs)
        is_repeat = dispatch.backward_id() is not None and watching.has_saved_tensor_hooks()
        if is_repeat or current.get() is not None:  # Part of a larger step, whose budget covers it.
            return forward()
        result = self.run.step(forward, args, kwargs)
        if not self._is_module and not self._has_had_gradient:
            self._require_gradient(result)
        return result

    def _make_entries(self) -> None:
        options = self._options | ({"fullgraph": False} if self._find_blocks else {})
        self._entry = torch.compile(with_own_cache(_enter, MODEL_FRAME), **options)
        self._whole_entry: Callable[..., Any] | None = None
        self._has_run = False
        self._block_entries: dict[type, Callable[..., Any]] = {}
        self._generation = 0

    def _without_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A reentrant checkpoint or a cached loss runs this call again with gradients, for the same draws."""
        backend = self._options["backend"]
        is_at_risk = backend.compiler == "inductor" and not backend.draws_as_eager
        is_at_risk = is_at_risk and getattr(self._target, "training", dispatch.inside_custom_function())
        states = generators.states_for([*reachable((args, kwargs))]) if is_at_risk else []
        result = _enter(self._target, False, args, kwargs)
        if generators.have_moved(states):
            self._options = self._options_with(draws_as_eager=True)
            self._make_entries()
        return result

    def _options_with(self, **fields: bool) -> dict[str, Any]:
        return self._options | {"backend": replace(self._options["backend"], **fields)}

    def _enter_compiled(self, *arguments: Any) -> Any:
        with suppress(NeedsWholeGraph):
            result = self._entry(*arguments)
            self._has_run = True
            return result
        if self._whole_entry is None:
            options = self._options_with(may_cut=False)
            self._whole_entry = torch.compile(with_own_cache(_enter, MODEL_FRAME), **options)
        if not self._has_run:  # No size has been served by sections, so none is lost with them.
            self._entry = self._whole_entry
        return self._whole_entry(*arguments)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        models, has_budget = self.run.models, bool(self.run.budget)
        if self._generation != models.generation:
            self._prepare(models.modules())
            self._generation = models.generation
        layers = self._layers
        ignored, has_regions = layers.bring_into_sight(has_budget)
        asked = Scope(
            has_budget,
            entries=self._block_entries,
            checkpointed=lambda: set(map(type, layers.checkpointed())),
            is_strict=self._is_module,
            number=next(self._numbers),
            on_break=self._mark,
            equal_blocks=self._equal,
            on_counter=self._note_counter,
            on_switch=functools.partial(layers.bring_into_sight, has_budget),
        )
        token = scope.set(asked)
        # Blocks may each need a graph, say for their index into a cache, and share their code.
        limit = max(self._block_count, 1)
        loss_only = self._loss_only and (not models.roots or any(root.training for root in models.roots))
        try:
            with ExitStack() as stack:
                stack.enter_context(dynamo.settings(limit, self._is_module, ignored, has_regions))
                stack.enter_context(dynamo.leaving_uncompiled)
                stack.enter_context(seeing_whole_graphs)
                stack.enter_context(handling_eager_checkpoints(checkpoint_region))
                if self._has_counter:
                    stack.enter_context(dynamo.with_counters())
                if not self._options.get("fullgraph"):
                    stack.enter_context(logs.unguarded_logs(even_empty=not self._is_module))
                if self._options["backend"].draws_as_eager:
                    stack.enter_context(calling.eager_draws())
                return self._enter_compiled(self._target, loss_only, args, kwargs)
        except dynamo.OutOfRecompiles as error:
            raise RuntimeError(
                "Dynamo ran out of recompiles, and would now run part of the model eagerly, outside "
                "the budget. Its log names the function and the cause. Remove the cause, pass "
                "dynamic=True, or raise torch._dynamo.config.recompile_limit."
            ) from error
        finally:
            scope.reset(token)

    def _prepare(self, modules: list[nn.Module]) -> None:
        inner = [module for module in modules if module is not self._target]
        blocks = self._find_blocks(inner) if self._find_blocks else []
        for block in blocks:
            Apart.install(block, "forward", kind=type(block))
            if type(block) not in self._block_entries:
                entry, is_strict = block_frame(), self._options.get("fullgraph")
                self._block_entries[type(block)] = (
                    torch.compile(entry, **self._options) if is_strict else entry
                )
        keep_switches_untraced(modules)
        self._layers, self._block_count = Layers(modules), len(blocks)
        kinds = Counter((type(block), *(p.shape for p in block.parameters())) for block in blocks)
        self._equal, self._is_marked = min(kinds.values(), default=0), False

    def _mark(self) -> None:
        """A model that is one graph is left as it is."""
        if self.run.budget and not self._is_marked:
            mark_untraced(self.run.models.roots)
            self._is_marked = True

    def _note_counter(self) -> None:
        self._has_counter = True

    def _require_gradient(self, result: Any) -> None:
        roots = self.run.models.roots
        self._has_had_gradient = any(tensor.requires_grad for tensor in reachable(result))
        if not self._has_had_gradient and (not roots or any(root.training for root in roots)):
            name = getattr(self._target, "__qualname__", type(self._target).__name__)
            raise TypeError(
                f"{name} returned a {type(result).__name__} with no gradient, so there is no backward for "
                "the budget to cover. Wrap the function that returns the loss, such as compute_loss or "
                "training_step, and call backward() outside it."
            )


def _enter(model: Any, loss_only: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo's module paths begin with this argument, and plans leave out one that is named `model`."""
    result = _call(model, args, kwargs)
    return only_loss(result) if loss_only else result


@dynamo.never_a_frame
def _call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        note_break()
    if isinstance(model, nn.Module):
        return dynamo.call_with_hooks(model, args, kwargs)
    return model(*args, **kwargs)
