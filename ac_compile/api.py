"""The torch.compile backend."""

from __future__ import annotations

import copy
import difflib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from .budget import Budget, BudgetLike, parse_budget
from .graph.compiled import Compiled, compile_graph
from .graph.describe import budget_error
from .graph.planning import Request
from .inductor._torch import calling as inductor
from .lift import Target
from .plan import Plan
from .recording import log, record
from .training.free_memory import allowance, main_device
from .training.overlap import OverlapWarning

OWN_OPTIONS = ("budget", "compiler", "on_miss", "tiling")
AUTO_BITS = 6
"""The leading bits of the free memory that "auto" keeps."""
_overlap = OverlapWarning()


def backend(
    budget: BudgetLike = None, *, compiler: str = "inductor", on_miss: str = "raise", tiling: bool = True
) -> Backend:
    """A `torch.compile` backend that runs the fastest schedule whose peak stays within `budget`.

    budget: bytes, a size ("6GiB"), a share of the usual peak ("50%"), "min" or "auto". With None,
        checkpoint tags alone decide what is recomputed. It holds for each graph; see `compile`.
    compiler: "inductor" or "aot_eager".
    on_miss: "raise" a BudgetError, or "warn" and run the lowest plan.
    tiling: whether large ops may run a slice at a time, which changes rounding.
    """
    _require_one_of("compiler", compiler, ("inductor", "aot_eager"))
    _require_one_of("on_miss", on_miss, ("raise", "warn"))
    _require_one_of("tiling", tiling, (True, False))
    return Backend(parse_budget(budget, allow_auto=True), compiler, on_miss, tiling)


@dataclass(frozen=True)
class Backend:
    """Equal settings compare equal, or Dynamo would compile again for each new object."""

    budget: Budget
    compiler: str
    on_miss: str
    tiling: bool

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        try:
            request, settings = self.request(mode, options)
        except ValueError as error:
            return raising(error)
        return self._compile(module, inputs, request, settings)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], request: Request, settings: dict[str, Any]
    ) -> Callable[..., Any]:
        if self.budget.auto:
            request = replace(request, budget=_what_is_free(inputs))
        return self.runnable(compile_graph(module, inputs, request, settings))

    def request(self, mode: str | None, options: dict[str, Any] | None) -> tuple[Request, dict[str, Any]]:
        """What to plan for, and Inductor's settings."""
        settings = _inductor_settings(mode, options or {})
        fused = self.compiler == "inductor"
        if settings and not fused:
            raise ValueError(
                f"mode={mode!r} and options={options!r} are for Inductor, but compiler='aot_eager'. Drop one."
            )
        target = Target(
            fused=fused, replays=not (fused and inductor.uses_cuda_graphs(settings)), is_exact=not fused
        )
        return Request(self.budget, target, self.tiling, runs_on_miss=self.on_miss == "warn"), settings

    def runnable(self, compiled: Compiled) -> Callable[..., Any]:
        if compiled.outcome is None:
            return compiled.run
        plan = compiled.outcome.plan
        log.info("%s", plan)
        if not compiled.fits:
            if self.on_miss == "raise":
                return raising(budget_error(plan))
            warnings.warn(f"{budget_error(plan)}\nRunning that plan, as on_miss='warn'.", stacklevel=2)
        return _recording(_overlap.watching(compiled.run) if self.budget else compiled.run, plan)

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        inductor.reset_cuda_graphs()
        _overlap.reset()


def registered(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """backend="ac_compile", with our arguments and Inductor's side by side in `options`."""
    rest = dict(options or {})
    try:
        chosen = backend(**{name: rest.pop(name) for name in OWN_OPTIONS if name in rest})
    except (TypeError, ValueError) as error:
        return raising(error)
    return chosen(module, inputs, mode, rest)


def _what_is_free(inputs: Sequence[Any]) -> Budget:
    """Read once, as the graph is compiled. Rounded down, so that the next run may find it in the cache."""
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    free = allowance(main_device(tensors), parameters, optimizer_has_stepped=False).aim
    dropped = max(free.bit_length() - AUTO_BITS, 0)
    return Budget(nbytes=free >> dropped << dropped)


def _recording(run: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    def step(*args: Any) -> Any:
        record(plan)
        return run(*args)

    return step


def raising(error: Exception) -> Callable[..., Any]:
    """Dynamo would wrap an error raised while compiling, or under suppress_errors, run eagerly."""

    def refuse(*_: Any) -> Any:
        raise copy.copy(error)

    return refuse


def _inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    known = inductor.option_names() if options else []
    for name in options:
        if name in OWN_OPTIONS:
            raise ValueError(
                f"options has {name!r}, which is an argument of ac_compile.backend(). Pass it there."
            )
        if name == "custom_partitioner_fn":
            raise ValueError(
                "options has 'custom_partitioner_fn', but ac_compile is the partitioner. Remove it."
            )
        if str(name).replace("-", "_") not in known:
            near = "".join(
                f" Did you mean {n!r}?"
                for n in difflib.get_close_matches(str(name), [*OWN_OPTIONS, *known], 1)
            )
            raise ValueError(
                f"Unknown option {name!r}: it is neither one of {OWN_OPTIONS} nor Inductor's.{near}"
            )
    if options.get("cpp_wrapper") or options.get("fx_wrapper"):
        raise ValueError(
            f"options={options!r} replaces the code that the peak is read from. Remove the wrapper option."
        )
    try:
        return inductor.config_for(mode, options)
    except RuntimeError as error:
        raise ValueError(f"Inductor refused mode={mode!r}, options={options!r}: {error}") from None


def _require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if not any(type(value) is type(each) and value == each for each in allowed):
        raise ValueError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, allowed))}.")
