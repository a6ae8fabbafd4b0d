"""Dynamo's side of `compile`: entering a module, and the settings that hold while it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import product
from types import CodeType
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._dynamo import config, convert_frame
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import InternalTorchDynamoError, RestartAnalysis, SkipFrame, Unsupported
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.autograd.graph import _engine_run_backward

from ...graph import faithful_tracing
from ...lasting import WhileNeeded

F = TypeVar("F", bound=Callable[..., Any])
TensorDim = tuple[torch.Tensor, int]
STEERING_ERRORS = (RestartAnalysis, SkipFrame)
"""By which a compiler tells Dynamo what to do. They are no failures."""
_left_uncompiled: set[CodeType] = {_engine_run_backward.__code__}
"""A backward may run inside the forward, and its hooks are no part of the model."""
_last_translator: list[Any] = []


def redirect_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """Sends `module(...)` to `call`, as `Module.compile` does. Copies and pickles do not inherit it."""
    set_redirection(module, torch.compiler.disable(call))


def redirection(module: nn.Module) -> Any:
    return module._compiled_call_impl


def set_redirection(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Dynamo ignores it where it traces the module as part of a caller."""
    module._compiled_call_impl = call


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def settings(
    frames_per_code: int, ignored: set[Callable[..., Any]], has_regions: bool
) -> AbstractContextManager[Any]:
    """Dynamo leaves out calls of `ignored`. Out of recompiles, it runs a frame and its blocks uncompiled."""
    changes: dict[str, Any] = {
        # Our own guards, on short sizes and on masks, may give each recompile a twin.
        "recompile_limit": 2 * config.recompile_limit * frames_per_code,
        "suppress_errors": False,
    }
    if has_regions:  # A layer may fill a cache. The plan repeats none of its Python.
        changes["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
    if ignored:
        changes["ignore_logging_functions"] = ignored | config.ignore_logging_functions
    stack = ExitStack()
    stack.enter_context(faithful_tracing(**changes))
    # An older Dynamo would write the functions to JSON, and log the failure for each frame.
    if ignored and torch.__version__ < "2.13":
        stack.enter_context(patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None))
    return stack


def with_counters() -> AbstractContextManager[Any]:
    """A module's int that changes becomes a symbol. That includes a layer's index, so it is a last resort."""
    return config.patch(allow_unspec_int_on_nn_module=True)


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def is_disabled(function: object) -> bool:
    """Whether it is under `torch.compiler.disable`, with all that it calls."""
    is_recursive = getattr(function, "_torchdynamo_disable_recursive", True)
    return getattr(function, "_torchdynamo_disable", False) is True and is_recursive


def is_compiled(function: object) -> bool:
    """Whether it is what `torch.compile` returned."""
    is_wrapper = hasattr(function, "_torchdynamo_orig_callable") and not hasattr(
        function, "_torchdynamo_disable"
    )
    return is_wrapper or hasattr(function, "_orig_mod")


def never_a_frame(function: F) -> F:
    """Dynamo may inline it. Where it does not, it compiles what this calls, and not this."""
    skip_code(function.__code__)
    return function


@contextmanager
def varying(dimensions: Sequence[TensorDim], fixed: Sequence[TensorDim] = ()) -> Iterator[None]:
    """Spares Dynamo a first trace with these sizes fixed. Its marks are attributes, so they are taken off."""
    marks = "_dynamo_weak_dynamic_indices", "_dynamo_static_indices", "_has_dynamo_dim_marking"
    asked = [(torch._dynamo.maybe_mark_dynamic, *each) for each in dimensions]
    asked += [(torch._dynamo.mark_static, *each) for each in fixed]
    unmarked = [each for each in asked if not any(name.startswith("_dynamo") for name in vars(each[1]))]
    for mark, tensor, dim in unmarked:
        mark(tensor, dim)
    try:
        yield
    finally:
        for (_, tensor, _), name in product(unmarked, marks):
            vars(tensor).pop(name, None)


def varying_values(values: Collection[int]) -> AbstractContextManager[Any]:
    """The same for frames after a graph break, whose tensors have no marks. An older Dynamo traces twice."""
    if not values or not hasattr(torch.compiler.config, "dynamic_values"):
        return nullcontext()
    listed = [torch.compiler.config.dynamic_values, *map(str, sorted(values))]
    return torch.compiler.config.patch(dynamic_values=",".join(filter(None, listed)))


def without_compiling(function: F) -> F:
    """It runs a graph that Dynamo has for the call, and else its Python."""
    return torch._dynamo.run(function)


@never_a_frame
def is_off() -> bool:
    return eval_frame.get_eval_frame_callback() is None


def leave_uncompiled(is_wanted: Callable[[CodeType], bool]) -> None:
    """Of the functions traced in this frame. It holds, now and later, inside `leaving_uncompiled`."""
    codes = set(filter(is_wanted, TracingContext.get().traced_code))
    _left_uncompiled.update(codes)
    _treat(codes, eval_frame._FrameAction.SKIP)


@WhileNeeded
@contextmanager
def leaving_uncompiled() -> Iterator[None]:
    """Dynamo marks the code itself, so the user's own `torch.compile` would skip it too."""
    _treat(_left_uncompiled, eval_frame._FrameAction.SKIP)
    try:
        yield
    finally:
        _treat(_left_uncompiled, eval_frame._FrameAction.DEFAULT)


def _treat(codes: set[CodeType], action: Any) -> None:
    for code in tuple(codes):
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(action, action))


def skip_frame(reason: str) -> NoReturn:
    """From a backend: the frame runs eagerly from now on, and those that it calls are compiled."""
    raise SkipFrame(reason)


def leave_custom_forward() -> None:
    """From a backend, if the frame is a custom Function's. One that loops would be traced for each length."""
    code = TracingContext.get().traced_code[0]
    if code.co_varnames[:1] == ("ctx",):
        leave_uncompiled(lambda each: each is code)
        skip_frame("it is the forward of a custom Function")


def traced_modules() -> list[nn.Module]:
    """From a backend: those that the frame has touched."""
    tracked = InstructionTranslator.current_tx().output.side_effects.keepalive
    return [value for value in tracked if isinstance(value, nn.Module)]


def _abandoned_calls() -> set[CodeType]:
    """Those that Dynamo was inlining when it made its last node, and that it never saw return."""
    translator, found = _last_translator.pop() if _last_translator else None, set()
    while translator is not None:
        if getattr(translator, "symbolic_result", True) is None:
            found.add(translator.f_code)
        translator = getattr(translator, "parent", None)
    return found


def id_in(call: str) -> int | None:
    """Of the module behind a key of `nn_module_stack`. Its later calls have a number after that."""
    digits = call.partition("@")[0]
    return int(digits) if digits.isdecimal() else None


@contextmanager
def counting_nodes(is_too_long: Callable[[Counter[str], list[str]], bool]) -> Iterator[None]:
    """Before each node it is given counts for this trace to add to, and the module calls that are open.

    If it says so, the graph breaks there. Tracing has no effects, so nothing is lost but time.
    """
    create = SubgraphTracer.create_node
    counts: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()

    def create_node(tracer: Any, op: str, *args: Any, **kwargs: Any) -> Any:
        output = tracer.output_graph
        own = counts.setdefault(output.root_tracer, Counter())
        if op.startswith("call"):
            _last_translator[:] = [output.current_tx]
            if is_too_long(own, list(output.current_tx.nn_module_stack)):
                raise Unsupported("ac_compile: this block's trace is too long")
        return create(tracer, op, *args, **kwargs)

    with patch.object(SubgraphTracer, "create_node", create_node):
        yield


@contextmanager
def around_frames(
    after: Callable[[set[CodeType]], None], goes_on: Callable[[CodeType, Exception], bool]
) -> Iterator[None]:
    """A frame on which Dynamo itself fails runs uncompiled, if `goes_on`. The user's own errors stand.

    After each frame, `after` is told which calls had a graph break inside them. That needs `counting_nodes`.
    """
    compile_frame = convert_frame._compile

    def compile_or_skip(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        try:
            return compile_frame(code, *args, **kwargs)
        except (InternalTorchDynamoError, AssertionError) as error:
            if not goes_on(code, error):
                raise
            raise Unsupported("ac_compile: Dynamo failed on this frame") from error
        finally:
            after(_abandoned_calls())

    with patch.object(convert_frame, "_compile", compile_or_skip):
        yield
