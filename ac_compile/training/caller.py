"""Stands between a model and its callers: makes each call part of a step, and enters Dynamo."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import second_order
from ..eager import dispatch, generators
from ..graph import handling_eager_checkpoints, with_own_cache
from ..inductor import calling
from ..integrations import engines, huggingface, unguarded_logs
from ..segments import dynamo
from ..segments.blocks import ORIGINAL, find_blocks
from ..segments.outputs import only_loss
from ..step import Tracing
from ..watch import reachable, watching
from .backend import seeing_whole_graphs
from .batches import FixedBatchMayFit
from .forward import Blocks, Forward, note_break, note_switch, tracing_within_bounds
from .frames import MODEL_FRAME, BlockFrames
from .inputs import dimensions_at, sizes_that_follow
from .lookout import Lookout
from .regions import checkpoint_region
from .run import Run
from .step import current
from .summaries import Summary
from .traced import WithoutDynamo

FindNamed = Callable[[list[nn.Module]], list[nn.Module]]
RUN = "ac_compile_run"
"""The attribute that leads from a compiled function to its run."""


def take_over_calls(model: nn.Module, caller: Caller) -> None:
    dynamo.redirect_calls(model, caller.__call__)
    setattr(dynamo.redirection(model), RUN, caller.run)
    if caller.run.budget:
        caller.lookout = Lookout(model)


def wrap(function: Callable[..., Any], caller: Caller) -> Callable[..., Any]:
    """A plain function, so that it binds as a method and shows the signature that trainers inspect."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return caller(*args, **kwargs)

    wrapper = functools.wraps(function, updated=())(torch.compiler.disable(compiled))
    setattr(wrapper, ORIGINAL, (wrapper, function))
    setattr(wrapper, RUN, caller.run)
    return wrapper


def summary(compiled: Callable[..., Any]) -> Summary | None:
    """What a run has come to so far.

    Args:
        compiled: A function or a module that `compile` returned.

    Returns:
        A `Summary`, or `None` before a step has ended and with no budget.

    Raises:
        TypeError: If `compiled` is not from `compile`.

    Example:
        >>> model = ac_compile.compile(torch.nn.Linear(8, 8), "1MiB", compiler="eager")
        >>> model(torch.randn(4, 8)).sum().backward()
        >>> ac_compile.summary(model).steps
        1
    """
    run = getattr(dynamo.redirection(compiled) if isinstance(compiled, nn.Module) else compiled, RUN, None)
    if run is None:
        name = getattr(compiled, "__qualname__", f"This {type(compiled).__name__}")
        raise TypeError(
            f"{name} is not compiled, so it has no summary. Pass what ac_compile.compile returned."
        )
    return run.summary()


def unwrapped(function: Any) -> Any:
    """Compiling again replaces the budget, as it does for a module."""
    wrapper, original = getattr(function, ORIGINAL, (None, None))
    return original if wrapper is function else function


class Caller:
    """One for each `compile` call. It owns the frames that Dynamo keeps this model's graphs on."""

    def __init__(
        self, target: Any, run: Run, find_named: FindNamed | None, loss_only: bool, options: dict[str, Any]
    ) -> None:
        """`options` are torch.compile's."""
        self.run, self._target, self._find_named, self._loss_only = run, target, find_named, loss_only
        self._is_module, self._options = isinstance(target, nn.Module), options
        self._has_had_gradient = self._has_counter = False
        self._numbers = itertools.count(1)
        self._usage: second_order.Usage | None = None
        self.lookout: Lookout | None = None
        run.outside.is_ruled_out = bool(find_named or options.get("fullgraph"))
        self._forget_frames()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engines.refuse_replicas()
        if self._usage is None or self.run.derivatives.were_met:
            self._expect_gradients(args, kwargs)
        assert self._usage is not None
        may_enable = self._usage.enables_gradients and not torch.is_inference_mode_enabled()
        if not (torch.is_grad_enabled() or may_enable):
            return self._without_gradients(args, kwargs)
        if self.lookout:
            self.lookout.dismiss()
        self.run.models.meet(args, kwargs)
        forward = functools.partial(self._forward, args, kwargs)
        if current.get() is not None:  # Part of a larger step, whose budget covers it.
            return forward()
        if dispatch.backward_id() is not None and watching.has_saved_tensor_hooks():
            return self.run.unwatched(forward)
        result = self.run.step(forward, args, kwargs)
        if not self._is_module and not (self._has_had_gradient or self._usage.takes_gradients):
            self._require_gradient(result)
        return result

    def _forget_frames(self) -> None:
        self._entries: dict[bool, Callable[..., Any]] = {}
        """By whether the batch size is fixed."""
        self._blocks = Blocks([], BlockFrames(self._options))
        self._generation = 0
        self.run.derivatives.options = self._options

    def _expect_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Such a step's graphs may run again from the same generator state, so they draw as eager does."""
        derivatives, backend = self.run.derivatives, self._options["backend"]
        if self._usage is None:
            self.run.models.meet(args, kwargs)
            self._usage = second_order.usage_of(self._target, self.run.models.modules())
        if (self._usage.takes_gradients or derivatives.were_met) and not backend.takes_gradients:
            backend = replace(backend, takes_gradients=True, has_eagers_random=True)
            self._options = self._options | {"backend": backend}
            self._forget_frames()

    def _without_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A reentrant checkpoint or a cached loss runs this call again with gradients, and the same seed."""
        backend = self._options["backend"]
        is_at_risk = backend.compiler == "inductor" and not backend.has_eagers_random
        is_at_risk = is_at_risk and getattr(self._target, "training", dispatch.inside_custom_function())
        states = generators.states_for([*reachable((args, kwargs))]) if is_at_risk else []
        result = _enter(self._target, False, args, kwargs)
        if generators.have_moved(states):
            self._options = self._options | {"backend": replace(backend, has_eagers_random=True)}
            self._forget_frames()
        return result

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, models = current.get(), self.run.models
        assert step is not None
        if self._generation != models.generation:
            self._find_blocks()
        loss_only = self._loss_only and (not models.roots or any(root.training for root in models.roots))
        is_uncompiled = Tracing.OFF in (step.tracing, self.run.tracing) or step.is_in_block
        with ExitStack() as cleanup:
            forward = Forward(step, self._blocks, self._layers, self._is_module, cleanup)
            forward.number = next(self._numbers)
            cleanup.callback(setattr, step, "forward", step.forward)
            step.forward = forward
            self._layers.keep_switches_untraced(cleanup, note_switch)
            ignored, has_regions = forward.bring_layers_into_sight()
            cleanup.enter_context(handling_eager_checkpoints(checkpoint_region))
            if not is_uncompiled and forward.traces_only_blocks:
                with self._dynamo_set_up(forward, ignored, has_regions):
                    return _enter(self._target, loss_only, args, kwargs)
            while not is_uncompiled:
                state = random.getstate()  # Dynamo's code draws Python's random numbers before its graph.
                try:
                    with self._dynamo_set_up(forward, ignored, has_regions):
                        return self._enter_dynamo(forward, loss_only, args, kwargs)
                except FixedBatchMayFit:
                    pass
                except WithoutDynamo:
                    is_uncompiled = True
                    self.run.go_on_without_dynamo(step)
                random.setstate(state)
            return _enter(self._target, loss_only, args, kwargs)

    def _enter_dynamo(
        self, forward: Forward, loss_only: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        step, may_mark = forward.step, self._options.get("dynamic") is None
        places = self.run.batches.places_to_fix_in(args, kwargs)
        is_fixed, varying = bool(places), frozenset[int]()
        if is_fixed not in self._entries:
            self._entries[is_fixed] = self._new_entry(is_fixed)
            # Dynamo has not seen what earlier steps showed to vary.
            if may_mark and forward.is_outermost and not step.forwards:
                varying = step.history.varying - places
        dimensions, fixed = (dimensions_at(each, args, kwargs) for each in (varying, places))
        with dynamo.varying(dimensions, fixed), dynamo.varying_values(sizes_that_follow(dimensions)):
            return self._entries[is_fixed](self._target, loss_only, args, kwargs)

    def _new_entry(self, has_fixed_batch: bool) -> Callable[..., Any]:
        backend = replace(self._options["backend"], has_fixed_batch=has_fixed_batch)
        options = self._options | {"backend": backend}
        if self._find_named:
            options["fullgraph"] = False
        return torch.compile(with_own_cache(_enter, MODEL_FRAME), **options)

    @contextmanager
    def _dynamo_set_up(
        self, forward: Forward, ignored: set[Callable[..., Any]], has_regions: bool
    ) -> Iterator[None]:
        if self._find_named:
            forward.stand_in()
        with ExitStack() as cleanup:
            may_be_apart = forward.has_blocks_apart or forward.step.may_cut_blocks_out
            frames = len(self._blocks.by_site) if may_be_apart else self._blocks.named
            self._patch_dynamo(cleanup, frames, ignored, has_regions)
            yield
        self._has_counter |= forward.has_counter

    def _patch_dynamo(
        self, cleanup: ExitStack, frames: int, ignored: set[Callable[..., Any]], has_regions: bool
    ) -> None:
        # Blocks may each need a graph, say for their index into a cache, and share their code.
        cleanup.enter_context(dynamo.settings(max(frames, 1), ignored, has_regions))
        cleanup.enter_context(dynamo.leaving_uncompiled)
        cleanup.enter_context(seeing_whole_graphs)
        if self._has_counter:
            cleanup.enter_context(dynamo.with_counters())
        if not self._options.get("fullgraph"):
            cleanup.enter_context(tracing_within_bounds)
            cleanup.enter_context(unguarded_logs(even_empty=not self._is_module))
        if self._options["backend"].has_eagers_random:
            cleanup.enter_context(calling.eager_draws())
        if self._options["backend"].takes_gradients:
            cleanup.enter_context(second_order.tracing_gradients())
            cleanup.callback(self._note_breaks, second_order.breaks_so_far())

    def _note_breaks(self, since: int) -> None:
        self.run.derivatives.breaks = second_order.lines_of_breaks(since) or self.run.derivatives.breaks

    def _find_blocks(self) -> None:
        models = self.run.models
        modules = models.modules()
        named = (
            self._find_named([each for each in modules if each is not self._target])
            if self._find_named
            else []
        )
        self._blocks = self._blocks.renewed(find_blocks(models.roots, named))
        self._layers, self._generation = huggingface.Layers(modules), models.generation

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
