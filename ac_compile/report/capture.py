"""One call to a model, traced without running it or changing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from .. import second_order
from ..cost.hardware import Hardware
from ..integrations.huggingface import layers_in_sight
from ..integrations.masks import drop_needless_masks
from ..joint import ops
from ..segments.blocks import stacked_in
from . import _torch as tracing
from .layers import Layers, NotRepeated, repeated_layers, shortened
from .parts import Parts
from .stages import Part, Stage

T = TypeVar("T")
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Example:
    """`model(*args, **kwargs)`, and the backward of what it returns."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: object, args: object, kwargs: object = None) -> Example:
        if not callable(model):
            raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module, or a function.")
        if isinstance(args, Mapping) and kwargs is None:
            args, kwargs = (), args
        if isinstance(args, torch.Tensor):
            args = (args,)
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"args is a {type(args).__name__}. Pass the model's arguments as a tuple.")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs is a {type(kwargs).__name__}. Pass the model's keywords as a dict.")
        step = cls(model, tuple(args), dict(kwargs or {}))
        if any(map(nn.parameter.is_lazy, step.model_tensors())):
            raise ValueError(
                "The model has lazy parameters, whose sizes are not known yet. Call it once first."
            )
        return step

    @property
    def module(self) -> nn.Module | None:
        owner = getattr(self.model, "__self__", self.model)
        return owner if isinstance(owner, nn.Module) else None

    @property
    def name(self) -> str:
        return getattr(self.model, "__qualname__", type(self.model).__name__)

    def cast(self, dtype: torch.dtype) -> Example:
        """With its floating-point inputs in `dtype`. The model is converted in place."""
        if self.module is None:
            raise ValueError(
                f"{self.name} is no nn.Module, so it cannot be cast. Build it in {dtype} yourself."
            )
        self.module.to(dtype)
        inputs = ops.map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, (self.args, self.kwargs)
        )
        return Example(self.model, *inputs)

    def model_tensors(self) -> list[torch.Tensor]:
        return _distinct([table[name] for table, name in self.slots()])

    def input_tensors(self) -> list[torch.Tensor]:
        return _distinct(ops.leaves((self.args, self.kwargs)))

    def tokens(self) -> torch.Tensor | None:
        """The first input, if it is a batch of sequences of integers."""
        first = next(iter(self.input_tensors()), None)
        return (
            first
            if first is not None and first.dim() == 2 and first.dtype == torch.long and first.numel()
            else None
        )

    def modules(self) -> list[nn.Module]:
        """The model, and any module among its arguments."""
        return [
            each for each in (self.module, *self.args, *self.kwargs.values()) if isinstance(each, nn.Module)
        ]

    def slots(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Where the modules keep their tensors."""
        for module in (inner for outer in self.modules() for inner in outer.modules()):
            for table in (module._parameters, module._buffers, vars(module)):
                yield from ((table, key) for key in table if isinstance(table[key], torch.Tensor))

    def device(self) -> torch.device | None:
        devices = [tensor.device for tensor in (*self.model_tensors(), *self.input_tensors())]
        return max(devices, key=lambda device: device.type not in ("cpu", "meta"), default=None)


@dataclass(frozen=True)
class Captured:
    whole: Callable[[], Part | None]
    """None if the step is so deep that `compile` would run its sections."""
    cut: Callable[[], list[Stage]]
    """Empty if it has no blocks."""
    weights: list[torch.Tensor]
    """Parameters and buffers, used or not."""
    inputs: list[torch.Tensor]
    differentiated: list[torch.Tensor]
    blocks: list[nn.Module]
    notes: tuple[str, ...]


def capture(
    step: Example,
    hardware: Hardware,
    has_budget: bool,
    least_shared: int,
    use: Callable[[Captured], T],
    progress: Progress,
) -> T:
    """What `use` makes of the step. It is called inside the trace. `least_shared` is `is_deep`'s."""
    progress("tracing the forward")
    with ExitStack() as stack:
        for module in step.modules():
            stack.enter_context(tracing.uncompiled(module))
            stack.enter_context(layers_in_sight(module, has_budget))
        if second_order.usage_of(step.model, _all_modules(step)).takes_gradients:
            stack.enter_context(second_order.assuming_new_leaves())
        moved = stack.enter_context(_moved(step, hardware.traced_on))
        tracer = _Tracer(moved, hardware, least_shared, use, progress)
        if tracer.cpu_stands_in:
            stack.enter_context(tracing.autocasting_for_cuda(dtype := tracing.cuda_autocast()))
            tracer.notes = (f"the CPU's autocast to {dtype} stands in for CUDA's",) if dtype else ()
        stack.enter_context(tracing.without_dynamos_warnings())
        with suppress(NotRepeated):
            return tracer.trace_shortened()
        try:
            return tracer.trace(moved.model, moved.args, moved.kwargs)
        except tracing.GraphBreak as cause:
            return tracer.trace_through_breaks(str(cause))


def _all_modules(step: Example) -> list[nn.Module]:
    return [inner for outer in step.modules() for inner in outer.modules()]


class _Tracer:
    def __init__(
        self,
        step: Example,
        hardware: Hardware,
        least_shared: int,
        use: Callable[[Captured], Any],
        progress: Progress,
    ) -> None:
        self.step, self.hardware, self.use, self.progress = step, hardware, use, progress
        self._least_shared = least_shared
        self.notes: tuple[str, ...] = ()
        self._held = step.model_tensors()
        self._blocks = stacked_in(step.modules())
        self._shortened: list[Layers] = []
        self._is_traced = False

    @property
    def cpu_stands_in(self) -> bool:
        return self.hardware.profile.is_gpu and self.hardware.traced_on.type == "cpu"

    def trace(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return tracing.trace(model, args, kwargs, self._use_graph)

    def trace_through_breaks(self, cause: str) -> Any:
        step, remedy = self.step, "Remove that graph break, or explain the parts one at a time."
        if not isinstance(step.model, nn.Module):
            raise ValueError(f"The function cannot be traced as one graph: {cause}. {remedy}")
        self.notes += (f"the model has a graph break, and is planned here as if it had none: {cause}",)
        held, dropout = step.model_tensors(), not self.cpu_stands_in
        try:
            with tracing.as_one_op(step.model, held, step.args, step.kwargs, dropout) as (op, tensors):
                return self.trace(op, tensors, {})
        except tracing.GraphBreak as error:
            raise ValueError(f"The model cannot be traced without its data: {cause}. {remedy}") from error

    def trace_shortened(self) -> Any:
        step = self.step
        if step.module is None or not (lists := repeated_layers(step.module)):
            raise NotRepeated
        self._shortened = lists
        try:
            with shortened(lists):
                return self.trace(step.model, step.args, step.kwargs)
        except ValueError as error:
            if self._is_traced:
                raise
            raise NotRepeated from error  # The model may count on having all of its layers.
        finally:
            self._shortened = []

    def _use_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self._is_traced = True
        self.progress("tracing the backward")
        drop_needless_masks(module, inputs, will_run=False)
        if self.cpu_stands_in:
            tracing.drop_attention_dropout(module)
        used = _distinct(inputs)
        weights = _distinct([*self._held, *(t for t in used if isinstance(t, nn.Parameter))])
        data = _distinct([*weights, *self.step.input_tensors(), *used])[len(weights) :]
        unused = set(map(id, [*self.step.model_tensors(), *data])) - set(map(id, used))
        differentiated = [x for x in (*weights, *data) if x.requires_grad and id(x) not in unused]
        # A text's step does not call the encoder of images.
        called = [
            each for each in self._shortened if not unused.issuperset(map(id, each.modules.parameters()))
        ]
        parts = Parts(module, inputs, weights, self.hardware, called, self._least_shared)
        whole = (lambda: None) if parts.is_deep else parts.whole
        return self.use(Captured(whole, parts.cut, weights, data, differentiated, self._blocks, self.notes))


@contextmanager
def _moved(step: Example, device: torch.device) -> Iterator[Example]:
    """The step, with a fake tensor on `device` in place of each that is elsewhere, for a while."""
    make, fakes = tracing.fake_maker(device), {}
    # A model that is on the device already keeps its other tensors on the CPU by choice.
    is_there = step.device() == device

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == device or (is_there and not tensor.is_meta):
            return tensor
        if id(tensor) not in fakes:
            fakes[id(tensor)] = make(tensor)
        return fakes[id(tensor)]

    originals = [(table, name, table[name]) for table, name in step.slots()]
    try:
        for table, name, tensor in originals:
            table[name] = move(tensor)
        args, kwargs = ops.map_tensors(move, (step.args, step.kwargs))
        yield replace(step, args=args, kwargs=kwargs)
    finally:
        for table, name, tensor in originals:
            table[name] = tensor


def _distinct(values: Sequence[Any]) -> list[torch.Tensor]:
    return list({id(value): value for value in values if isinstance(value, torch.Tensor)}.values())
