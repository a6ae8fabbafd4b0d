"""Dynamo's side of `compile`: entering a module, and keeping a graph so that it can be lowered again."""

from __future__ import annotations

import copy
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import sympy
import torch
from torch import Tensor, fx, nn
from torch._dynamo import config
from torch._dynamo.convert_frame import compile_lock, preserve_global_state
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._dynamo.utils import to_fake_tensor
from torch._functorch import config as functorch_config
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from ...eager._torch.tensors import is_wrapper, unwrap
from ...joint._torch.aot import uncached
from ...joint._torch.ops import leaves

OutOfRecompiles = FailOnRecompileLimitHit
_serials = itertools.count()
_guards_known_to_dynamo: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def route_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """Sends `module(...)` to `call`, as `Module.compile` does. Copies and pickles do not inherit it."""
    module._compiled_call_impl = torch.compiler.disable(call)


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def with_own_cache(function: Any, name: str) -> Any:
    """A copy of a function. Dynamo counts recompiles, and learns which sizes vary, by code and name."""
    code = function.__code__.replace(co_name=f"{name}_{next(_serials)}")
    return types.FunctionType(code, function.__globals__, code.co_name, None, function.__closure__)


def strict_limits(frames_per_code: int) -> AbstractContextManager[Any]:
    """Out of recompiles, Dynamo would run a frame eagerly and only log it. This makes it raise."""
    return config.patch(
        recompile_limit=config.recompile_limit * frames_per_code,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
    )


@contextmanager
def ignoring_log_calls(function: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(
            config.patch(ignore_logging_functions={*config.ignore_logging_functions, function})
        )
        # An older Dynamo would write the function to JSON, and log the failure for each frame.
        if torch.__version__ < "2.13":
            stack.enter_context(
                patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None)
            )
        yield


def side_effects_in_regions() -> AbstractContextManager[Any]:
    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


@contextmanager
def without_forward_hooks(model: nn.Module, is_unwanted: Callable[[object], bool]) -> Iterator[None]:
    tables = [module._forward_hooks for module in model.modules()]
    changed = [(table, dict(table)) for table in tables if any(map(is_unwanted, table.values()))]
    for table, before in changed:
        table.clear()
        table.update({key: hook for key, hook in before.items() if not is_unwanted(hook)})
    try:
        yield
    finally:
        for table, before in changed:
            table.clear()
            table.update(before)


def is_tracing() -> bool:
    """DDP's graph splitting calls each compiled part once on fake tensors."""
    return TracingContext.try_get() is not None


def example_of(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a wrapper such as DTensor, real or fake, or else the tensor itself."""
    return (
        [part for inner in unwrap(tensor)[0] for part in parts_of(inner)] if is_wrapper(tensor) else [tensor]
    )


class Source:
    """A Dynamo graph with all that AOTAutograd needs to trace it again, and none of the real tensors."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self._context = module, TracingContext.get()
        self._compile_id = CompileContext.current_compile_id()
        self.code: types.CodeType = self._context.traced_code[0]
        """Of the frame that was compiled."""
        self.ends_frame = not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
        mode = self._context.fake_mode
        self._shape_env = mode.shape_env  # type: ignore[union-attr]
        self.inputs = [_as_fake(value, mode) for value in inputs]
        self._places = _places_of_symbols(self.inputs)
        self._attention = _cur_sdpa_kernel_backends(with_priority=True)
        kinds = {"cpu", *(value.device.type for value in inputs if isinstance(value, Tensor))}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in sorted(filter(torch.amp.is_autocast_available, kinds))
        ]
        self._grad_enabled = torch.is_grad_enabled()
        self._is_open = False

    @property
    def outputs(self) -> list[Any]:
        return leaves(self.module.graph.output_node().args)

    def values(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        """What each symbol stands for in a call."""
        return {symbol: _numbers(args[arg])[at] for symbol, (arg, at) in self._places.items()}

    def hints(self) -> dict[sympy.Symbol, int]:
        return {symbol: int(size.node.hint) for symbol, size in self.values(self.inputs).items()}  # type: ignore[attr-defined]

    def detaching(self, indices: frozenset[int]) -> fx.GraphModule:
        """A copy of the graph in which these outputs are not differentiable."""
        graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
        outputs = list(graph.graph_copy(self.module.graph, copies))  # type: ignore[arg-type]
        for node, twin in copies.items():
            twin.meta.pop("grapharg", None)  # It holds the real tensor.
            if hasattr(node, "_dynamo_source"):
                twin._dynamo_source = node._dynamo_source
        for index in sorted(indices):
            outputs[index] = graph.call_method("detach", (outputs[index],))
        graph.output(tuple(outputs))
        module = fx.GraphModule(self.module, graph)
        module.meta = dict(self.module.meta)
        for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
            if hasattr(self.module, name):
                setattr(module, name, getattr(self.module, name))
        for name, child in self.module.named_children():  # Saved-tensor hooks, which no node names.
            if not hasattr(module, name):
                module.add_module(name, child)
        return module

    @contextmanager
    def lowering(self) -> Iterator[None]:
        """The settings for each lowering. A hit in AOTAutograd's cache would hide the joint graph."""
        with (
            _disable_current_modes(),
            uncached(),
            functorch_config.patch(force_non_lazy_backward_lowering=True),
        ):
            yield

    def reopened(self, work: Callable[[], Any]) -> Any:
        """Runs `work` as if Dynamo were still compiling this graph, and leaves the generators alone."""
        if self._is_open:
            return work()
        context = copy.copy(self._context)
        context.fakify_first_call, context.ddp_optimizer_ctx = False, None
        _guards_known_to_dynamo.setdefault(self._shape_env, len(self._shape_env.guards))
        compiling = compile_context(CompileContext(self._compile_id))
        with compile_lock, self.lowering(), self._modes(), self._opened(), compiling, tracing(context):
            return preserve_global_state(work)()

    def guard_count(self) -> int:
        return len(self._shape_env.guards)

    def admits(self, args: Sequence[Any], guard_count: int, conditions: Sequence[Any]) -> bool:
        """Dynamo knows nothing of what a later lowering assumed of the sizes, so that is checked here."""
        known = _guards_known_to_dynamo.get(self._shape_env, guard_count)
        late = [guard.expr for guard in self._shape_env.guards[known:guard_count]]
        late += (condition.node.expr for condition in conditions if isinstance(condition, torch.SymBool))
        if not late:
            return True
        values = {symbol: sympy.Integer(value) for symbol, value in self.values(args).items()}
        return all(expr.xreplace(values) not in (sympy.false, False) for expr in late)

    @contextmanager
    def _opened(self) -> Iterator[None]:
        was_frozen, self._shape_env.frozen, self._is_open = self._shape_env.frozen, False, True
        try:
            yield
        finally:
            self._shape_env.frozen, self._is_open = was_frozen, False

    def _modes(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
        stack.enter_context(sdpa_kernel(self._attention, set_priority=True))
        for kind, dtype, enabled in self._autocast:
            stack.enter_context(torch.autocast(kind, dtype if enabled else None, enabled))
        return stack


def _as_fake(value: Any, mode: Any) -> Any:
    if not isinstance(value, Tensor) or all(map(mode.is_our_fake, parts_of(value))):
        return value
    with _disable_current_modes():
        return to_fake_tensor(value, mode)


def _numbers(value: Any) -> list[Any]:
    if not isinstance(value, Tensor):
        return [value]
    if is_wrapper(value):
        return [*value.shape, *(number for part in parts_of(value) for number in _numbers(part))]
    return [*value.shape, *value.stride()] if value.layout == torch.strided else [*value.shape]


def _places_of_symbols(inputs: Sequence[Any]) -> dict[sympy.Symbol, tuple[int, int]]:
    places: dict[sympy.Symbol, tuple[int, int]] = {}
    for arg, value in enumerate(inputs):
        for at, number in enumerate(_numbers(value)):
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and number.node.has_hint():
                places.setdefault(number.node.expr, (arg, at))
    return places
