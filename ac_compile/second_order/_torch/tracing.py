"""Has Dynamo trace `torch.autograd.grad(..., create_graph=True)`, with guards, wherever that is sound.

Its own `trace_autograd_ops` would trace `backward()` too, differentiates a custom Function only once, and
does not guard on which inputs have a history.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import utils
from torch._dynamo.exc import ObservedException, RestartAnalysis, TorchRuntimeError, unimplemented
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

from ...eager import dispatch
from ...joint import leaves
from ...lasting import WhileNeeded
from ..functions import guard_for
from ..interior import interior_among
from .counts import read_ahead
from .nodes import require_not_interior

_LEAK_CHECK = "_check_requires_grad_intermediate_outputs"
_UNTRACED = "ac_compile_leaves_gradients_untraced"
"""Is set on the log that Dynamo keeps from one try at a frame to the next."""
_INPUTS = 4  # Among the arguments of the autograd engine.
_IS_COMPILING = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling
_CONSEQUENCES = "requires_grad", "autograd.grad"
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
    with tracing_gradients(), _intercepting(TensorVariable, "call_method", _assume_new_leaf):
        yield


def _assume_new_leaf(variable: Any, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name != "requires_grad_" or not all(each.as_python_constant() for each in (*args, *kwargs.values())):
        return None
    if not variable.requires_grad:
        variable.proxy = _as_one_node(tx, _new_leaf, [variable], {}).as_proxy()
        variable.requires_grad = True
    return variable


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
    with ExitStack() as stack:
        stack.enter_context(_intercepting(TorchInGraphFunctionVariable, "call_function", _call_function))
        stack.enter_context(_intercepting(AutogradFunctionVariable, "call_apply", _call_apply))
        stack.enter_context(_intercepting(TensorVariable, "call_method", _call_method))
        stack.enter_context(_intercepting(OutputGraph, "compile_and_call_fx_graph", _end_graph))
        stack.enter_context(_intercepting(torch.autograd, "_engine_run_backward", _run_backward))
        if hasattr(OutputGraph, _LEAK_CHECK):  # An older Dynamo breaks the graph at every `requires_grad_()`.
            stack.enter_context(_intercepting(OutputGraph, _LEAK_CHECK, _pass_unless_a_leaf_is_returned))
        yield


def _intercepting(owner: Any, name: str, handle: Callable[..., Any]) -> AbstractContextManager[Any]:
    """torch's own function runs if `handle` returns None, and in other threads."""
    usual = getattr(owner, name)

    @dispatch.runs_uncompiled
    def method(*args: Any, **kwargs: Any) -> Any:
        handled = handle(*args, **kwargs) if _is_on.get() else None
        return usual(*args, **kwargs) if handled is None else handled

    return patch.object(owner, name, method)


def _call_function(variable: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if variable.value is torch.autograd.grad:
        return _trace_grad(tx, args, kwargs)
    # Some code leaves `requires_grad_()` out when it is compiled, and then has no gradient to take.
    if variable.value in _IS_COMPILING and "requires_grad_" in tx.f_code.co_names:
        return ConstantVariable.create(False)
    return None


def _call_apply(variable: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in _examples((args, kwargs)))
    return _trace_apply(variable.fn_cls, tx, args, kwargs) if is_differentiated else None


def _call_method(variable: Any, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return read_ahead(tx, variable.as_proxy().node) if name == "item" else None


def _end_graph(output: Any, tx: Any, returned: list[Any], *_: Any, **__: Any) -> None:
    """A graph cannot be cut before a gradient. So it starts again without it, if another may follow."""
    gradients = output.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    if not gradients:
        return
    values, before = (
        _examples(returned),
        takewhile(lambda node: node is not gradients[-1], output.graph.nodes),
    )
    sources = [
        inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments["inputs"]
        for node in gradients
    ]
    at_risk = before if output.compile_subgraph_reason.graph_break else leaves(sources)
    made = {id(node.meta.get("example_value")) for node in at_risk if node.op != "placeholder"}
    if any(id(values[place]) in made for place in interior_among(values)):
        setattr(tx.speculation_log, _UNTRACED, True)
        raise RestartAnalysis(restart_reason="ac_compile: a later gradient may be taken across this one")


@dispatch.runs_uncompiled
def _run_backward(*args: Any, **kwargs: Any) -> None:
    require_not_interior(args[_INPUTS] if len(args) > _INPUTS else kwargs.get("inputs") or ())


def _pass_unless_a_leaf_is_returned(output: Any, returned: list[Any], tx: Any) -> bool | None:
    """Nobody can read a dropped leaf's `.grad`, or take another gradient with respect to it."""
    new = _examples([each for each in output.leaf_var_creation_order if not each.source])
    is_returned = any(x is leaf or x._base is leaf for x in _examples(returned) for leaf in new)
    return None if is_returned else True


def _trace_grad(tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = inspect.signature(torch.autograd.grad).bind(*args, **kwargs).arguments
    creates_graph = given.get("create_graph")
    # A graph with no backward gets no plan. As a compiled graph's backward, this gradient has one.
    if not (creates_graph and creates_graph.is_python_constant() and creates_graph.as_python_constant()):
        _break("torch.autograd.grad does not create a graph")
    if hasattr(tx.speculation_log, _UNTRACED):
        _break("torch.autograd.grad reads a tensor that outlives the graph")
    if tx.output.current_tracer is not tx.output.root_tracer:
        _break("torch.autograd.grad is called inside a region")
    _examples((args, kwargs))  # A variable becomes an input of the graph only once it is looked at.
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
    except (TorchRuntimeError, ObservedException):
        # If the fault is the user's, eager will say so in plainer words.
        _break("it does not run on fake tensors")


def _guard_attribute(source: Any, name: str) -> None:
    install_guard(AttrSource(source, name).make_guard(GuardBuilder.CONSTANT_MATCH))


def _examples(variables: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    VariableTracker.visit(lambda variable: found.append(variable.realize()), variables)
    return [each.as_proxy().node.meta["example_value"] for each in found if isinstance(each, TensorVariable)]


def _break(reason: str) -> NoReturn:
    unimplemented(gb_type=f"ac_compile: {reason}", context="", explanation=reason, hints=[])
    raise AssertionError
