"""`backend`, a budget for each graph, and `compile`, one for a whole step."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import fx, nn

from . import training
from .arguments import (
    OWN_OPTIONS,
    Blocks,
    find_named,
    is_budget,
    require_callable,
    require_known,
    require_one_of,
    setup_for,
    usable_offload,
    wanted_blocks,
)
from .budget import Budget, BudgetLike, fits, parse_budget, parse_offload
from .errors import budget_error
from .graph import (
    LOWEST,
    Code,
    CompiledGraph,
    Limits,
    Reach,
    Setup,
    Source,
    borders_eager_checkpoint,
    faithful_tracing,
    handling_eager_checkpoints,
    is_last_recompile,
    lend_call_context,
    recompile_limit,
)
from .inductor import calling
from .joint import fix_batch_size
from .recording import log, record
from .segments import dynamo

Model = TypeVar("Model", bound=Callable[..., Any])
Run = Callable[..., Any]
EAGER_REGION = (
    "A torch.utils.checkpoint region has a graph break, so it runs under torch's eager checkpointing, "
    "outside the plan. That runs its Python twice: gradients are wrong if it updates state or draws from "
    "a generator of its own. Pass backend=ac_compile.backend() or use ac_compile.compile, which run it once."
)
UNPLANNED_REGION = (
    "A torch.utils.checkpoint region cannot be traced whole, so it runs uncompiled, outside the budget. "
    "Remove its graph break, or use ac_compile.compile, whose budget covers it."
)
OUT_OF_RECOMPILES = (
    "Dynamo is out of recompiles for this function, and would now run it eagerly, outside the budget. "
    "TORCH_LOGS=recompiles shows the cause. Use ac_compile.compile, which has no limit on sizes, or raise "
    "torch._dynamo.config.recompile_limit."
)
_overlap = training.OverlapWarning()


def backend(
    budget: BudgetLike = None, *, compiler: str = "inductor", on_miss: str = "raise", tiling: bool = True
) -> Backend:
    """A `torch.compile` backend that keeps each graph within `budget`.

    It is also registered as `backend="ac_compile"`, with these arguments in `options`.

    Args:
        budget: As for `compile`, but for each graph. With `None`, checkpoint regions alone decide.
        compiler: `"inductor"`, or `"aot_eager"` to run op by op.
        on_miss: `"raise"` a `BudgetError`, or `"warn"` and run the plan with the lowest peak.
        tiling: Whether large ops may run a slice at a time, which changes rounding.

    Raises:
        BudgetError: From the first call of a graph that cannot fit.
        ValueError: For a budget or an option that is not known.

    Example:
        >>> backend = ac_compile.backend("1MiB", compiler="aot_eager")
        >>> torch.compile(torch.nn.Linear(8, 8), backend=backend)(torch.randn(4, 8)).sum().backward()
    """
    if compiler == "eager":
        raise ValueError(
            "compiler='eager' runs no torch.compile, so it has no backend. Use "
            "ac_compile.compile(function, budget, compiler='eager'), or compiler='aot_eager' here."
        )
    return _checked(budget, ("inductor", "aot_eager"), compiler, on_miss, tiling)


def _checked(
    budget: BudgetLike,
    compilers: tuple[str, ...],
    compiler: str = "inductor",
    on_miss: str = "raise",
    tiling: bool = True,
) -> Backend:
    require_one_of("compiler", compiler, compilers)
    require_one_of("on_miss", on_miss, ("raise", "warn"))
    require_one_of("tiling", tiling, (True, False))
    return Backend(compiler, tiling, parse_budget(budget, allow_auto=True), on_miss)


def registered(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Run:
    """backend="ac_compile", with our arguments and Inductor's side by side in `options`."""
    rest = dict(options or {})
    try:
        chosen = backend(**{name: rest.pop(name) for name in OWN_OPTIONS if name in rest})
    except (TypeError, ValueError) as error:
        return _raising(error)
    # A backend that is given by name sees nothing but graphs.
    if borders_eager_checkpoint(module, inputs):
        warnings.warn(EAGER_REGION, stacklevel=2)
    return chosen(module, inputs, mode, rest)


@overload
def compile(
    model: Model,
    budget: BudgetLike = None,
    *,
    blocks: Blocks = None,
    loss_only: bool = False,
    largest: Any = None,
    offload: int | str | None = None,
    **kwargs: Any,
) -> Model: ...
@overload
def compile(
    model: str = ...,
    *,
    budget: BudgetLike = None,
    blocks: Blocks = None,
    loss_only: bool = False,
    largest: Any = None,
    offload: int | str | None = None,
    **kwargs: Any,
) -> Callable[[Model], Model]: ...
def compile(
    model: Any = ...,
    budget: BudgetLike = None,
    *,
    blocks: Blocks = None,
    loss_only: bool = False,
    largest: Any = None,
    offload: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """Keeps a call of `model`, and the backward of what it returns, within `budget`.

    Args:
        model: A function or method that returns the loss, or an `nn.Module`. Leave it out for a decorator,
            as in `@compile("6GiB")`.
        budget: Bytes, a size such as `"6GiB"`, a share of the usual peak such as `"50%"`, `"min"`, `"auto"`
            for what is free, or `None`.
        blocks: A class, or a list of classes or submodules, to compile apart. Equal ones are traced once.
        loss_only: In training mode, return only the loss, so that logits need never exist whole. A mapping
            keeps `"loss"`, and a tuple its first item.
        largest: The largest batch that will come, or the shape of its first tensor. If that cannot fit, one
            of the first three steps raises `BudgetError`.
        offload: The host memory that each process may use for saved tensors, such as `"64GiB"`.
        **kwargs: `compiler`, `on_miss` and `tiling` as for `backend`, and `torch.compile`'s keywords.
            `compiler="eager"` compiles nothing. With `blocks`, `fullgraph` applies to each block.

    Returns:
        A function with the same signature, or the module, changed in place with the same `state_dict`.

    Raises:
        BudgetError: From a step that cannot fit.
        TypeError: For an argument of the wrong kind, or if the first call returns nothing with a gradient.
        ValueError: For a budget or an option that is not known.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
        >>> loss_of = ac_compile.compile(lambda x: model(x).sum(), "1MiB", compiler="aot_eager")
        >>> loss_of(torch.randn(4, 8)).backward()
    """
    if budget is None and isinstance(model, str) and is_budget(model):
        model, budget = ..., model
    if model is not ...:
        require_callable(model)
    if dynamo.is_compiled(model):
        raise TypeError("This is what torch.compile returned. Pass the original module or function instead.")
    if not isinstance(loss_only, bool):
        raise TypeError(f"loss_only={loss_only!r} is not known. Use True or False.")
    options = {name: value for name, value in kwargs.items() if name not in OWN_OPTIONS}
    own = {name: kwargs[name] for name in OWN_OPTIONS if name in kwargs}
    chosen = _checked(budget, ("inductor", "aot_eager", "eager"), **own)
    require_known(options)
    setup = setup_for(chosen.compiler, chosen.tiling, options.get("mode"), options.get("options"))
    host_bytes = parse_offload(offload)
    wanted, largest = wanted_blocks(blocks), training.Largest.of(largest)
    if model is ...:
        kwargs |= {"blocks": wanted, "loss_only": loss_only, "largest": largest, "offload": offload}
        return partial(compile, budget=budget, **kwargs)
    if (is_module := isinstance(model, nn.Module)) and wanted:
        find_named(wanted, [module for module in model.modules() if module is not model])
    if options.get("disable"):
        return model
    model = training.unwrapped(model)
    compiles = chosen.compiler != "eager"
    models, host_bytes = training.Models(model), usable_offload(host_bytes, chosen.budget, setup)
    run = training.Run(models, chosen.budget, chosen.on_miss, is_module, compiles, largest, host_bytes)
    options["backend"] = _StepBackend(chosen.compiler, chosen.tiling, bool(chosen.budget))
    caller = training.Caller(model, run, partial(find_named, wanted) if wanted else None, loss_only, options)
    if not is_module:
        return training.wrap(model, caller)
    training.take_over_calls(model, caller)
    return model


@dataclass(frozen=True)
class _AnyBackend:
    """Equal settings compare equal, or Dynamo would compile again for each new object."""

    compiler: str
    tiling: bool

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
    ) -> Run:
        try:
            setup = setup_for(self.compiler, self.tiling, mode, options)
        except ValueError as error:
            return _raising(error)
        return self._compile(module, inputs, setup)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], setup: Setup) -> Run:
        raise NotImplementedError

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        calling.reset_cuda_graphs()
        _overlap.reset()


@dataclass(frozen=True)
class Backend(_AnyBackend):
    """Takes each graph for a whole step."""

    budget: Budget
    on_miss: str

    @property
    def __name__(self) -> str:
        lend_call_context(self.backend_ctx_ctor)
        return "ac_compile"

    @contextmanager
    def backend_ctx_ctor(self) -> Iterator[None]:
        """Dynamo enters it around each call. The recompile that it adds is spent on an error."""
        limit = recompile_limit() + bool(self.budget)
        with faithful_tracing(recompile_limit=limit), handling_eager_checkpoints(self._eager_region):
            yield

    def _eager_region(self, context_fn: Callable[[], Any]) -> AbstractContextManager[None]:
        if self.budget:
            warnings.warn(UNPLANNED_REGION, stacklevel=2)
        return training.checkpoint_region(context_fn)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], setup: Setup) -> Run:
        if self.budget and is_last_recompile():
            if self.on_miss == "raise" and _is_training(inputs):
                return _raising(RuntimeError(OUT_OF_RECOMPILES))
            warnings.warn(OUT_OF_RECOMPILES, stacklevel=2)
        code, limit = self._within_budget(module, inputs, setup)
        # Only a batch of fixed size can run as a loop. A run that warns on would use up its recompiles.
        may_loop = self.tiling and self.on_miss == "raise" and code.has_backward
        if may_loop and not fits(code.plan.peak, limit) and fix_batch_size():
            code, limit = self._within_budget(module, inputs, setup)
        if not code.has_backward:
            return code.run
        plan = replace(code.plan, budget=limit)
        log.info("%s", plan)
        if not fits(plan.peak, limit):
            if self.on_miss == "raise":
                return _raising(budget_error(plan))
            warnings.warn(f"{budget_error(plan)}\nRunning that plan, as on_miss='warn'.", stacklevel=2)
        code = code if code.has_kernels else code.complete()  # Dynamo's graph cannot be lowered later.
        run = _overlap.watching(code.run) if self.budget else code.run

        def recording(*args: Any) -> Any:
            record(plan)
            return run(*args)

        return recording

    def _within_budget(
        self, module: fx.GraphModule, inputs: Sequence[Any], setup: Setup
    ) -> tuple[Code, int | None]:
        """The code, or else the lowest that there is, and the budget in bytes."""
        graph = CompiledGraph(Source(module, inputs), setup)
        reach = Reach.of(self.budget, runs_on_miss=self.on_miss == "warn")
        limit = self.budget.in_bytes(
            usual=lambda: graph.unbudgeted(reach).peak,
            lowest=lambda: graph.within(LOWEST, reach).cost.peak,
            free=training.free_for_one_graph(inputs) if self.budget.auto else 0,
        )
        return graph.within(Limits.of(limit), reach), limit


@dataclass(frozen=True)
class _StepBackend(_AnyBackend):
    """Its graphs get their limits from the step that calls them, so models with equal settings share them."""

    has_budget: bool
    has_eagers_random: bool = False
    """Set by the caller, which sees to it. As a field, it keeps such graphs apart from the others."""
    takes_gradients: bool = False
    """The same, for a step that takes a gradient in its forward."""
    has_fixed_batch: bool = False
    """The same, for a rare batch size."""

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], setup: Setup) -> Run:
        return training.compile_for_steps(module, inputs, setup, self.has_budget)


def _is_training(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)


def _raising(error: Exception) -> Run:
    """Dynamo would wrap an error raised while compiling, or under suppress_errors, run eagerly."""

    def refuse(*_: Any) -> Any:
        raise copy.copy(error)

    return refuse
