"""Has Dynamo trace `torch.autograd.grad(..., create_graph=True)`, with guards, wherever that is sound.

Its own `trace_autograd_ops` would trace `backward()` too, differentiates a custom Function only once, and
does not guard on which inputs have a history.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import utils
from torch._dynamo.exc import TorchRuntimeError, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import AutogradFunctionVariable, produce_trampoline_autograd_apply
from torch._guards import TracingContext

from ...lasting import WhileNeeded
from ..functions import guard_for
from .counts import read_ahead

_LEAK_CHECK = "_check_requires_grad_intermediate_outputs"
_IS_COMPILING = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling
_CONSEQUENCES = "requires_grad", "autograd.grad", "torch.autograd.grad"
"""In the reasons for graph breaks that only follow from another, or come before the gradient's input."""
_is_on: ContextVar[bool] = ContextVar("ac_compile_traces_gradients", default=False)


@contextmanager
def tracing_gradients() -> Iterator[None]:
    """For this thread."""
    token = _is_on.set(True)
    try:
        with _patched:
            yield
    finally:
        _is_on.reset(token)


@contextmanager
def assuming_new_leaves() -> Iterator[None]:
    """For a trace that will never run: `requires_grad_()` makes a new leaf, and leaves an input as it is."""

    def requires_grad_(variable: Any, tx: Any, requires_grad: Any = True) -> Any:
        is_wanted = requires_grad is True or requires_grad.as_python_constant()
        if is_wanted and not variable.requires_grad:
            variable.proxy = _as_one_node(tx, _new_leaf, [variable], {}).as_proxy()
            variable.requires_grad = True
        return variable

    with tracing_gradients(), patch.object(TensorVariable, "method_requires_grad_", requires_grad_):
        yield


def _new_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def breaks_so_far() -> int:
    return len(utils.graph_break_reasons)


def lines_of_breaks(since: int) -> list[str]:
    reasons = [each for each in utils.graph_break_reasons[since:] if each.user_stack]
    causes = [each for each in reasons if not any(word in each.reason for word in _CONSEQUENCES)]
    lines = (each.user_stack[-1] for each in causes or reasons)
    return list(dict.fromkeys(f"{line.filename}:{line.lineno}" for line in lines))


@WhileNeeded
@contextmanager
def _patched() -> Iterator[None]:
    call_function, call_apply = (
        TorchInGraphFunctionVariable.call_function,
        AutogradFunctionVariable.call_apply,
    )
    check_leaks, method_item = getattr(OutputGraph, _LEAK_CHECK, None), TensorVariable.method_item

    def call(variable: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if variable.value is torch.autograd.grad and _is_on.get():
            return _trace_grad(tx, args, kwargs)
        # Some code leaves `requires_grad_()` out when it is compiled, and then has no gradient to take.
        if variable.value in _IS_COMPILING and _is_on.get() and "requires_grad_" in tx.f_code.co_names:
            return ConstantVariable.create(False)
        return call_function(variable, tx, args, kwargs)

    def apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_differentiated = any(x.requires_grad for x in _examples((args, kwargs)))
        if _is_on.get() and is_differentiated and torch.is_grad_enabled():
            return _trace_apply(variable.fn_cls, tx, args, kwargs)
        return call_apply(variable, tx, args, kwargs)

    def item(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        number = read_ahead(tx, variable.as_proxy().node) if _is_on.get() else None
        return method_item(variable, tx, *args, **kwargs) if number is None else number

    def check(output: Any, returned: list[Any], tx: Any) -> None:
        if check_leaks and (not _is_on.get() or _returns_a_new_leaf(output, returned)):
            check_leaks(output, returned, tx)

    with ExitStack() as stack:
        stack.enter_context(patch.object(TorchInGraphFunctionVariable, "call_function", call))
        stack.enter_context(patch.object(AutogradFunctionVariable, "call_apply", apply))
        stack.enter_context(patch.object(TensorVariable, "method_item", item))
        if check_leaks:  # An older Dynamo breaks the graph at every `requires_grad_()`.
            stack.enter_context(patch.object(OutputGraph, _LEAK_CHECK, check))
        yield


def _trace_grad(tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(torch.autograd.grad).bind(*args, **kwargs).arguments
    creates_graph = given.get("create_graph")
    # A graph with no backward gets no plan. As a compiled graph's backward, this gradient has one.
    if not (creates_graph and creates_graph.is_python_constant() and creates_graph.as_python_constant()):
        _break("torch.autograd.grad does not create a graph")
    if tx.output.current_tracer is not tx.output.root_tracer:
        _break("torch.autograd.grad is called inside a region")
    _require_whole_history(tx, _examples(given["inputs"]))
    return _as_one_node(tx, torch.autograd.grad, args, kwargs)


def _require_whole_history(tx: Any, sources: list[torch.Tensor]) -> None:
    """The trace knows nothing of what leads to its inputs, or of their hooks."""
    given = {node: node.meta["example_value"] for node in tx.output.graph.find_nodes(op="placeholder")}
    wanted = {node for node, value in given.items() if any(value is source for source in sources)}
    for node, value in given.items():
        argument = node.meta.get("grapharg")
        if node in wanted:
            if argument.example._backward_hooks is not None:
                _break("torch.autograd.grad is taken with respect to a tensor that has hooks")
            _guard_attribute(argument.source, "_backward_hooks")
        is_differentiated = getattr(value, "requires_grad", False)
        if is_differentiated and wanted - {node} and not isinstance(argument.example, torch.nn.Parameter):
            if not argument.example.is_leaf:
                _break("torch.autograd.grad may lead back into an earlier graph")
            _guard_attribute(argument.source, "is_leaf")


def _trace_apply(function: type, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    holds = guard_for(function, TracingContext.get().traced_code)
    if holds is None:
        _break(f"{function.__name__} reads or changes more than its arguments and constants")

    def install(builder: Any, _: Any) -> None:
        reason = f"{function.__name__} reads what it read before"
        builder.guard_manager.root.add_epilogue_lambda_guard(lambda _: holds(), [reason], None)

    TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
    return _as_one_node(tx, produce_trampoline_autograd_apply(function), args, kwargs)


def _as_one_node(tx: Any, target: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        proxy = tx.output.create_proxy("call_function", target, *utils.proxy_args_kwargs(args, kwargs))
        return wrap_fx_proxy(tx=tx, proxy=proxy)
    except TorchRuntimeError:  # If the fault is the user's, eager will say so in plainer words.
        _break("it does not run on fake tensors")


def _returns_a_new_leaf(output: Any, returned: list[Any]) -> bool:
    """Otherwise nobody can read its `.grad`, or take another gradient with respect to it."""
    leaves = _examples([each for each in output.leaf_var_creation_order if not each.source])
    return any(value is leaf or value._base is leaf for value in _examples(returned) for leaf in leaves)


def _guard_attribute(source: Any, name: str) -> None:
    install_guard(AttrSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))


def _examples(variables: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    VariableTracker.visit(lambda variable: found.append(variable.realize()), variables)
    return [each.as_proxy().node.meta["example_value"] for each in found if isinstance(each, TensorVariable)]


def _break(reason: str) -> NoReturn:
    unimplemented(gb_type=f"ac_compile: {reason}", context="", explanation=reason, hints=[])
    raise AssertionError
